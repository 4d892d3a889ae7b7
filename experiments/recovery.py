"""Recover the constants of a stiff system and of a bouncing ball from independently made data."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy.integrate import solve_ivp

import neuralode
from experiments.configuration.schema import Config
from experiments.tasks import Task
from neuralode.training import Objective

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Recovery(Task):
    """Fit positive constants, from `config.model.params`, so that `simulate` meets `data`."""

    def __init__(
        self, config: Config, simulate: Callable[..., Array], ts: np.ndarray, data: dict[str, Any]
    ) -> None:
        self.simulate, self.ts, self.names = simulate, ts, list(data)
        measured = np.stack(list(data.values()), axis=1)
        self.measured, self.scale = measured.tolist(), np.abs(measured).max(axis=0).tolist()
        guesses = {name: np.log(value) for name, value in config.model.params.items()}
        super().__init__(Objective({name: np.array(x) for name, x in guesses.items()}, self.loss))

    def predict(self, logs: PyTree, ts: np.ndarray, **options: Any) -> Array:
        constants = {name: jnp.exp(value) for name, value in logs.items()}
        return self.simulate(ts, options, **constants) / jnp.array(self.scale)

    def loss(self, logs: PyTree, example: Any, key: Any, **options: Any) -> Array:
        wanted = jnp.array(self.measured) / jnp.array(self.scale)
        return jnp.mean((self.predict(logs, self.ts, **options) - wanted) ** 2)

    def evaluate(self, params: PyTree, options: Mapping[str, Any]) -> dict[str, Any]:
        self.options = dict(options, gradient="adjoint")
        found = {name: float(np.exp(value)) for name, value in params.items()}
        return super().evaluate(params, options) | {"parameters": found}

    def figures(self, params: Mapping[str, PyTree]) -> dict[str, "Figure"]:
        from matplotlib.figure import Figure

        logarithmic = self.ts[-1] > 1e3 * self.ts[1]
        span = self.ts[1], self.ts[-1]
        ts = np.insert(np.geomspace(*span, 400) if logarithmic else np.linspace(*span, 400), 0, 0)
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        for name, column, scale in zip(self.names, np.transpose(self.measured), self.scale):
            axes.plot(self.ts[1:], column[1:] / scale, "o", markersize=4, label=name)
        for (method, logs), dashes in zip(params.items(), ["-", "--", ":", "-.", "-"]):
            curves = self.predict(logs, ts, **self.options)[1:]
            axes.plot(ts[1:], curves, "k" + dashes, linewidth=1)[0].set_label(method)
        axes.set(
            xlabel="time",
            ylabel="share of largest value",
            xscale="log" if logarithmic else "linear",
        )
        axes.legend()
        return {"fit": figure}


def _kinetics(t: Any, y: Any, k1: Any, k2: Any, k3: Any) -> list[Any]:
    slow, fast, back = k1 * y[0], k2 * y[1] ** 2, k3 * y[1] * y[2]
    return [back - slow, slow - back - fast, fast]


def robertson(config: Config) -> Task:
    """Robertson's 1966 kinetics. The data come from SciPy's Radau at the published rates."""

    def simulate(ts: np.ndarray, options: dict[str, Any], **rates: Array) -> Array:
        def field(t: Array, y: Array) -> Array:
            return jnp.array(_kinetics(t, y, **rates))

        return neuralode.solve(field, jnp.array([1.0, 0, 0]), ts, **options).ys

    ts, rates = np.r_[0, np.geomspace(1e-4, 1e5, 28)], (0.04, 3e7, 1e4)
    ys = solve_ivp(
        _kinetics, ts[[0, -1]], [1, 0, 0], "Radau", ts, args=rates, rtol=1e-10, atol=1e-14
    ).y
    return Recovery(config, simulate, ts, dict(zip("ABC", ys)))


def bouncing_ball(config: Config) -> Task:
    """A ball dropped from 10 m, with gravity 9.81 and restitution 0.8, measured in closed form."""

    def simulate(
        ts: np.ndarray, options: dict[str, Any], gravity: Array, restitution: Array
    ) -> Array:
        def falling(t: Array, y: Array) -> Array:
            return jnp.array([y[1], -gravity])

        bounce = neuralode.Event(lambda t, y: y[0], lambda t, y: y * jnp.array([1, -restitution]))
        return neuralode.solve(falling, jnp.array([10.0, 0]), ts, event=bounce, **options).ys[:, :1]

    ts, speeds = np.linspace(0, 6, 61), np.sqrt(2 * 9.81 * 10) * 0.8 ** np.arange(8)
    since = ts[:, None] - (2 * (np.cumsum(speeds) - speeds) - speeds[0]) / 9.81
    heights = (speeds * since - 9.81 * since**2 / 2).max(axis=1)  # other arcs lie below ground
    return Recovery(config, simulate, ts, {"height": heights})
