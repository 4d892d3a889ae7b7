"""A pendulum's energy under learned plain, second-order and Hamiltonian fields."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from pydantic import Field
from scipy.integrate import solve_ivp

import neuralode
from experiments.configuration.schema import Config, read_arguments
from experiments.papers import common
from experiments.papers.side_by_side import Scores, SideBySide
from neuralode.models.mlp import MLPField
from neuralode.models.structured import HamiltonianField, SecondOrderField
from neuralode.settings.validation import Integer, Number, OneOrMany

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TIMES = np.linspace(0, 2, 11)  # of each observed series
ENERGIES = (0.2, 1.5)  # the pendulum goes over the top at 2
LONG_TIMES = np.linspace(0, 200, 2001)
EARLY = 20  # drift up to this time is reported too, to show how it grows
# Tight, so that the drift is the model's and not the solver's. A field that runs away, as an
# untrained one may, has no drift to report but keeps its other scores.
LONG_OPTIONS: dict[str, Any] = {"rtol": 1e-6, "atol": 1e-7, "throw": False}

FIELDS: dict[str, Callable[..., Any]] = {
    "plain": lambda **network: MLPField(2, **network),
    "second_order": lambda **network: SecondOrderField(MLPField(1, extra_inputs=1, **network)),
    "hamiltonian": lambda width, **network: HamiltonianField(
        eqx.nn.MLP(2, "scalar", width, **network)
    ),
}


class Arguments(common.ScoredOn):
    models: Annotated[list[Literal["plain", "second_order", "hamiltonian"]], OneOrMany] = Field(
        default=["plain", "second_order", "hamiltonian"]
    )
    series: Annotated[Integer, Field(ge=1, le=100_000)] = 64
    noise: Annotated[Number, Field(ge=0)] = 0.05


def energy(ys: np.ndarray) -> np.ndarray:
    return ys[..., 1] ** 2 / 2 + 1 - np.cos(ys[..., 0])


def swings(count: int, noise: float, random: np.random.Generator) -> np.ndarray:
    """Angles and momenta at `TIMES`. The start is exact: a noisy one would look like friction."""
    size, phase = np.sqrt(2 * random.uniform(*ENERGIES, count)), random.uniform(0, 2 * np.pi, count)
    start = np.r_[2 * np.arcsin(size * np.cos(phase) / 2), size * np.sin(phase)]

    def field(t: float, y: np.ndarray) -> np.ndarray:
        return np.r_[y[count:], -np.sin(y[:count])]

    solved = solve_ivp(field, TIMES[[0, -1]], start, t_eval=TIMES, rtol=1e-10, atol=1e-12)
    ys = solved.y.reshape(2, count, -1).transpose(1, 2, 0)
    ys[:, 1:] += random.normal(0, noise, ys[:, 1:].shape)
    return ys


def long_swing(field: Any, start: Array, **options: Any) -> Array:
    return neuralode.solve(field, start, LONG_TIMES, **options | LONG_OPTIONS).ys


class Pendulum(SideBySide):
    def __init__(self, config: Config) -> None:
        arguments = read_arguments(Arguments, config)
        network = common.network_settings(config)
        train, test = (
            swings(arguments.series, arguments.noise, common.generator(config, part))
            for part in ("train", arguments.score_on)
        )
        models: dict[str, Any] = {name: FIELDS[name](**network) for name in arguments.models}
        super().__init__(config, models, train, test)

    def loss(self, name: str, model: Any, example: Array, key: Array, **options: Any) -> Array:
        ys = neuralode.solve(model, example[0], TIMES, **options).ys
        return jnp.mean((ys[1:] - example[1:]) ** 2)

    def score(self, model: Any) -> Scores:
        series = np.concatenate([self.train, self.test])
        paths = self.each(long_swing, model, series[:, 0]).astype(float)
        observed = np.searchsorted(LONG_TIMES, TIMES[1:] - 1e-9)
        train, test = np.split((paths[:, observed] - series[:, 1:]) ** 2, [len(self.train)])
        energies = energy(paths[len(self.train) :])
        drift = np.abs(energies - energies[:, :1])
        return {
            "train_loss": float(train.mean()),
            "test_loss": float(test.mean()),
            "energy_drift": float(drift.mean()),
            # One series that goes over the top and runs away can dominate the mean.
            "median_energy_drift": float(np.median(np.nan_to_num(drift.mean(axis=1), nan=np.inf))),
            "early_energy_drift": float(drift[:, LONG_TIMES <= EARLY].mean()),
        }

    def findings(self, scores: Mapping[str, Scores]) -> Scores:
        return {
            f"{what}, plain over {name}".replace("_", " "): scores["plain"][what] / found[what]
            for name, found in scores.items()
            for what in ("energy_drift", "median_energy_drift")
            if "plain" in scores and name != "plain"
        }

    def figures(self, params: Mapping[str, PyTree]) -> dict[str, "Figure"]:
        energies = self.panels(params, self._draw_energy)
        for axes in energies.axes[1:]:
            axes.sharey(energies.axes[0])
        energies.axes[0].autoscale()
        return {"phase_portrait": self.panels(params, self._draw_phase), "energy": energies}

    def _paths(self, model: Any) -> np.ndarray:
        """From held-out starts of low, middling and high energy."""
        starts = self.test[np.argsort(energy(self.test[:, 0])), 0]
        return self.each(long_swing, model, starts[len(starts) * np.array([1, 4, 7]) // 8])

    def _draw_phase(self, axes: "Axes", model: Any) -> None:
        for path in self._paths(model):
            axes.plot(*path.T, linewidth=0.6)
        axes.set(xlabel="angle", ylabel="momentum", xlim=(-3, 3), ylim=(-2.5, 2.5))

    def _draw_energy(self, axes: "Axes", model: Any) -> None:
        for values in energy(self._paths(model)):
            axes.plot(LONG_TIMES, values, linewidth=0.8)
            axes.axhline(values[0], color="k", linestyle=":", linewidth=0.8)
        axes.set(xlabel="time", ylabel="the pendulum's energy (dotted: true)")
