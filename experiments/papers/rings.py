"""A disc inside a ring (Dupont et al. 2019): a flow of the plane parts them only by tearing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree
from pydantic import Field

from experiments.configuration.schema import Config, read_arguments
from experiments.papers import common
from experiments.papers.side_by_side import Scores, SideBySide, square_grid
from neuralode.models.mlp import MLPField
from neuralode.models.structured import AugmentedODE
from neuralode.settings.validation import Integer, OneOrMany

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DISC, RING = (0.0, 0.5), (1.0, 1.5)  # radii
PATH_TIMES = np.linspace(0, 1, 25)
PATHS_DRAWN = 200


class Arguments(common.ScoredOn):
    models: Annotated[list[Literal["plain", "augmented"]], OneOrMany] = Field(
        default=["plain", "augmented"]
    )
    extra: Annotated[Integer, Field(ge=1, le=1000)] = 5
    points: Annotated[Integer, Field(ge=3, le=1_000_000)] = 3000


class Regressor(eqx.Module):
    flow: AugmentedODE
    readout: eqx.nn.Linear

    def __init__(self, extra: int, *, key: Array, **network: Any) -> None:
        field_key, readout_key = jax.random.split(key)
        field = MLPField(2 + extra, time_dependent=True, key=field_key, **network)
        self.flow = AugmentedODE(field, extra)
        self.readout = eqx.nn.Linear(2 + extra, "scalar", key=readout_key)


def nested_rings(count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points, and their targets: -1 for the third that lie in the disc, and 1 for the ring."""
    inside = np.arange(count) % 3 == 0
    radius = np.where(inside, random.uniform(*DISC, count), random.uniform(*RING, count))
    angle = random.uniform(0, 2 * np.pi, count)
    return (radius * [np.cos(angle), np.sin(angle)]).T, np.where(inside, -1.0, 1.0)


def follow(model: Regressor, x: Array, **options: Any) -> dict[str, Array]:
    solution = model.flow(x, PATH_TIMES, **options)
    prediction, evaluations = model.readout(solution.ys[-1]), solution.stats.evaluations
    return {"path": solution.ys, "prediction": prediction, "evaluations": evaluations}


class Rings(SideBySide):
    def __init__(self, config: Config) -> None:
        arguments = read_arguments(Arguments, config)
        extra = {"plain": 0, "augmented": arguments.extra}
        network = common.network_settings(config)
        models: dict[str, Regressor] = {
            name: Regressor(extra[name], **network) for name in arguments.models
        }
        train, test = (
            nested_rings(arguments.points, common.generator(config, part))
            for part in ("train", arguments.score_on)
        )
        super().__init__(config, models, train, test)

    def loss(self, name: str, model: Regressor, example: Any, key: Array, **options: Any) -> Array:
        x, target = example
        return (model.readout(model.flow(x, **options).ys[-1]) - target) ** 2

    def score(self, model: Regressor) -> Scores:
        train, test = (self.each(follow, model, xs) for xs, _ in (self.train, self.test))
        return {
            "train_loss": float(np.mean((train["prediction"] - self.train[1]) ** 2)),
            "test_loss": float(np.mean((test["prediction"] - self.test[1]) ** 2)),
            "test_accuracy": float(np.mean(np.sign(test["prediction"]) == self.test[1])),
            "evaluations": float(np.mean(test["evaluations"])),
            "most_evaluations": int(np.max(test["evaluations"])),
        }

    def findings(self, scores: Mapping[str, Scores]) -> Scores:
        return {
            f"{what.replace('_', ' ')}, augmented over plain": (
                scores["augmented"][what] / scores["plain"][what]
            )
            for what in ("evaluations", "test_loss")
            if len(scores) == 2
        }

    def figures(self, params: Mapping[str, PyTree]) -> dict[str, "Figure"]:
        return {
            "paths_of_the_points": self.panels(params, self._draw_paths),
            "prediction_over_the_plane": self.panels(params, self._draw_prediction),
        }

    def _draw_paths(self, axes: "Axes", model: Regressor) -> None:
        xs, targets = (part[:PATHS_DRAWN] for part in self.test)
        paths = self.each(follow, model, xs)["path"]
        weight = np.asarray(model.readout.weight)[0]
        along = weight / np.linalg.norm(weight)
        rest = paths[:, -1] - np.outer(paths[:, -1] @ along, along)
        across = np.linalg.svd(rest - rest.mean(axis=0), full_matrices=False)[2][0]
        for target, colour, label in [(1, "C0", "ring"), (-1, "C3", "disc")]:
            x, y = paths[targets == target] @ along, paths[targets == target] @ across
            axes.plot(x.T, y.T, color=colour, linewidth=0.5, alpha=0.3)
            axes.plot(x[:, -1], y[:, -1], ".", color=colour, label=f"{label} at t = 1")
        axes.set(xlabel="state along the readout", ylabel="widest direction across it")
        axes.legend()

    def _draw_prediction(self, axes: "Axes", model: Regressor) -> None:
        ticks, points = square_grid(2.0, 64)
        values = self.each(follow, model, points)["prediction"].reshape(len(ticks), -1)
        mesh = axes.pcolormesh(ticks, ticks, values, cmap="RdBu", vmin=-1.5, vmax=1.5)
        axes.figure.colorbar(mesh, label="prediction")
        axes.plot(*self.test[0][:600].T, "k.", markersize=1.5)
        axes.set(aspect="equal", xlabel="x", ylabel="y")
