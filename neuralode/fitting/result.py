"""A fitted model: it predicts, scores itself, plots itself and saves itself."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from neuralode.data import Dataset
from neuralode.fitting import saving, split
from neuralode.fitting.defaults import SMALL_MODEL
from neuralode.fitting.prediction import Predictor
from neuralode.fitting.scores import Score, score_rows
from neuralode.fitting.study import Study
from neuralode.settings.validation import SettingsError
from neuralode.storage.archive import pack

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Fit(Predictor):
    """What `fit` returns. Everything that it takes or gives is in the units of the data."""

    def __init__(self, study: Study, params: PyTree, losses: ArrayLike = ()) -> None:
        super().__init__(study, params)
        self.losses = np.asarray(losses)

    @cached_property
    def parameters(self) -> Any:
        """Your field's fitted `params` by name, or your module with its fitted arrays."""
        mechanism = self.study.model.mechanism
        if mechanism is None:
            return {}
        if not mechanism.guesses:
            return mechanism.module(self.params["mechanism"])
        with self.study.precision():
            named = mechanism.named(self.params["mechanism"])
        return {name: np.asarray(value).tolist() for name, value in named.items()}

    @property
    def named_parameters(self) -> dict[str, Any]:
        """`parameters` as plain numbers by name; empty for a module too large to read."""
        if isinstance(self.parameters, dict):
            return self.parameters
        arrays = pack("", self.parameters)
        if sum(array.size for array in arrays.values()) > SMALL_MODEL:
            return {}
        return {name.lstrip("."): array.tolist() for name, array in arrays.items()}

    def score(self, data: Dataset | None = None) -> Score:
        """The error on `data`; by default on what was held out, or else on what was fitted."""
        if data is None:
            return self.test_score or self.train_score
        data, z0 = self._series(data)
        rows = np.ones(len(data.row_ts), bool)
        found = score_rows(data, self._at_rows(data, z0), rows, ~rows, self.study.means)
        if found is None:
            raise SettingsError("the data has no measurements to score")
        return found

    @cached_property
    def train_score(self) -> Score:
        rows, study = self._fitted_rows, self.study
        # Fitted rows alone: a model that fails beyond them still has a training score.
        data = split.truncated(self.data, study.fitted_lengths)
        predicted = self._at_rows(data, self._starts[study.fitted_lengths > 0])
        found = score_rows(data, predicted, rows[rows], ~rows[rows], study.means)
        assert found is not None
        return found

    @cached_property
    def test_score(self) -> Score | None:
        if self.study.test is not None:
            return self.score(self.study.test)
        rows = self._fitted_rows
        if rows.all():
            return None
        predicted = self._at_rows(self.data, self._starts)
        return score_rows(self.data, predicted, ~rows, rows, self.study.means)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """The fit against the measurements, for the first few series; saved if `path` is given."""
        from neuralode.fitting import plotting  # Matplotlib is slow to import

        figure = plotting.plot_fits({"fit": self})
        if path is not None:
            figure.savefig(path)
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model and its data to one file, for `neuralode.load`."""
        saving.save_fit(Path(path).expanduser(), self.study, self.params, self.losses)

    def __repr__(self) -> str:
        lines = [f"Fit of {', '.join(self.states)} to {len(self.data):,} series"]
        lines.append(f"  fitted:   {self.train_score}")
        if self.test_score:
            lines.append(f"  held out: {self.test_score}")
        for name, value in self.named_parameters.items():
            lines.append(f"  {name} = " + ", ".join(f"{x:.5g}" for x in np.ravel(value)))
        return "\n".join(lines)

    @cached_property
    def _fitted_rows(self) -> np.ndarray:
        return split.leading_rows(self.data, self.study.fitted_lengths)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """The model in a file that `Fit.save` wrote, or in the folder of a run.

    A field given by import path, or defined at the top of a module, is imported again. For any
    other, pass it as `like`. The parameters of a custom task are loaded into the pytree `like`.
    """
    header, arrays = saving.read_model(Path(path).expanduser())
    if header["kind"] == "parameter file":
        return saving.restore_params(arrays, like)
    return Fit(*saving.restore_fit(header, arrays, like))
