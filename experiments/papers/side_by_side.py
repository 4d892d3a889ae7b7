"""Trains rival models in one run, on the same batches, so that one summary compares them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array, PyTree

from experiments.configuration.schema import Config
from experiments.papers.common import each, scoring_options
from experiments.tasks import Task
from neuralode.settings.validation import SettingsError
from neuralode.training.objective import Objective, Stage, minibatches

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Scores = dict[str, float]


class SideBySide(Task):
    """Minimises the sum of the models' losses.

    They share no parameter and Adam scales each one separately, so with `train.clip = 0` each model
    trains as it would alone.
    """

    def __init__(
        self, config: Config, models: Mapping[str, PyTree], train: PyTree, test: PyTree
    ) -> None:
        if not models:
            raise SettingsError("arguments.models must name at least one model")

        def total(models: Mapping[str, PyTree], example: Any, key: Array, **options: Any) -> Any:
            return sum(self.loss(*named, example, key, **options) for named in models.items())

        batches = minibatches(train, config.train.batch_size, config.seed)
        super().__init__(Objective(dict(models), total, [Stage(batches)]), test)
        self.train, self.names = train, list(models)
        self.each = partial(each, options=scoring_options(config))

    def loss(self, name: str, model: PyTree, example: Any, key: Array, **options: Any) -> Array:
        raise NotImplementedError

    def score(self, model: PyTree) -> Scores:
        """One model's scores, with at least `train_loss` and `test_loss`."""
        raise NotImplementedError

    def findings(self, scores: Mapping[str, Scores]) -> Scores:
        """The numbers that decide the paper's claims, for the models that were trained."""
        raise NotImplementedError

    def evaluate(self, params: PyTree, options: Mapping[str, Any]) -> dict[str, Any]:
        scores = {name: self.score(params[name]) for name in self.names}
        means = {
            part: float(np.mean([found[part] for found in scores.values()]))
            for part in ("train_loss", "test_loss")
        }
        return means | {"models": scores, "findings": self.findings(scores)}

    def panels(self, params: Mapping[str, PyTree], draw: Callable[[Any, PyTree], None]) -> "Figure":
        """`draw(axes, model)`, in a row for each gradient method and a column for each model."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4.4 * len(self.names), 3.8 * len(params)), layout="constrained")
        grid = figure.subplots(len(params), len(self.names), squeeze=False)
        for row, (method, models) in zip(grid, params.items()):
            for axes, name in zip(row, self.names):
                axes.set_title(f"{name.replace('_', ' ')} ({method})")
                draw(axes, models[name])
        return figure


def square_grid(reach: float, points: int) -> tuple[np.ndarray, np.ndarray]:
    """The ticks from `-reach` to `reach`, and the points of their grid, row by row."""
    ticks = np.linspace(-reach, reach, points)
    return ticks, np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
