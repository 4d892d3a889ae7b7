"""A residual network is Euler's method, so its gradient tends to the adjoint's at first order."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from pydantic import Field, field_validator

from experiments.configuration.schema import Config, read_arguments
from experiments.papers.common import (
    network_settings,
)
from experiments.tasks import Task
from neuralode.auditing import relative_error
from neuralode.models.block import ODEBlock, ResidualBlock
from neuralode.models.mlp import MLPField
from neuralode.settings.validation import Integer, Section, SettingsError
from neuralode.training.compiling import jit_for_one_use
from neuralode.training.objective import Objective, Stage, minibatches

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINTS = 64
TIGHT = {"gradient": "adjoint", "rtol": 1e-10, "atol": 1e-12}
DEPTHS_DRAWN = (4, 16)
PATHS_DRAWN = 8


class Arguments(Section):
    depths: list[Annotated[Integer, Field(ge=1, le=65_536)]] = Field(default=[16, 64, 256, 1024])

    @field_validator("depths")
    @classmethod
    def _give_a_slope(cls, depths: list[int]) -> list[int]:
        if len(set(depths)) < 2:
            raise ValueError("needs at least two different depths")
        return sorted(set(depths))


def twisted_points(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points of the plane, and the same points turned by more the further out they are."""
    points = random.uniform(-1, 1, (POINTS, 2))
    turned = (points @ [1, 1j]) * np.exp(1j * (1 + np.sum(points**2, axis=1)))
    return points, np.stack([turned.real, turned.imag], axis=1)


def squared_miss(block: Any, example: Any, key: Any = None, **options: Any) -> Array:
    start, target = example
    return jnp.sum((block(start, **options) - target) ** 2)


@jit_for_one_use
@eqx.filter_grad
def _gradient(block: Any, batch: Any, **options: Any) -> Array:
    return jnp.mean(jax.vmap(lambda example: squared_miss(block, example, **options))(batch))


class EulerLimit(Task):
    """Trains an ODE block, then runs its field as residual networks of growing depth."""

    def __init__(self, config: Config) -> None:
        if not jax.enable_x64.value:
            raise SettingsError(
                "euler_limit needs precision=float64: rounding would hide the order"
            )
        self.depths = read_arguments(Arguments, config).depths
        random = np.random.default_rng(config.seed)
        field = MLPField(2, time_dependent=config.model.time_dependent, **network_settings(config))
        self.train = twisted_points(random)
        batches = minibatches(self.train, config.train.batch_size, config.seed)
        objective = Objective(ODEBlock(field), squared_miss, [Stage(batches)])
        super().__init__(objective, twisted_points(random))

    def gradient_errors(self, block: ODEBlock) -> list[float]:
        adjoint = _gradient(block, self.train, **TIGHT).field
        residual = (_gradient(ResidualBlock(block.field, n), self.train) for n in self.depths)
        return [relative_error(gradient.fields[0], adjoint) for gradient in residual]

    def evaluate(self, params: PyTree, options: Mapping[str, Any]) -> dict[str, Any]:
        errors = self.gradient_errors(params)
        orders = -np.diff(np.log(errors)) / np.diff(np.log(self.depths))
        return super().evaluate(params, options) | {
            "depths": self.depths,
            "gradient_error_by_depth": errors,
            "findings": {"order of convergence, between the deepest two": float(orders[-1])},
        }

    def figures(self, params: Mapping[str, PyTree]) -> dict[str, "Figure"]:
        from neuralode.fitting.results.plotting import plot_curves

        blocks = {**params, "untrained": self.objective.params}
        curves = {
            name: (self.depths, self.gradient_errors(block)) for name, block in blocks.items()
        }
        curves["1 / depth"] = self.depths, [1 / depth for depth in self.depths]
        convergence = plot_curves(curves, "depth", "relative distance from the adjoint's gradient")
        convergence.axes[0].set_xscale("log")
        return {"convergence": convergence, "paths": self.plot_paths(next(iter(params.values())))}

    def plot_paths(self, block: ODEBlock) -> "Figure":
        """The layers of residual networks over the ODE's paths, after the paper's Figure 1."""
        from matplotlib.figure import Figure

        def paths(points: int, **options: Any) -> Array:
            ts = np.linspace(0, block.span, points)
            solve_all = jax.vmap(lambda start: block.solve(start, ts, **options).ys, out_axes=-1)
            return jit_for_one_use(solve_all)(self.train[0][:PATHS_DRAWN]).swapaxes(0, 1)

        figure, smooth = Figure(figsize=(9, 4.5), layout="constrained"), paths(100)
        for axes, depth in zip(figure.subplots(1, 2, sharex=True, sharey=True), DEPTHS_DRAWN):
            layers = paths(depth + 1, solver="euler", dt=block.span / depth)
            axes.plot(*smooth, color="0.75", linewidth=3)[0].set_label("ODE")
            axes.plot(*layers, "o-", color="C0", markersize=3, linewidth=1)[0].set_label("layers")
            axes.set(title=f"residual network of depth {depth}", aspect="equal")
            axes.legend()
        return figure
