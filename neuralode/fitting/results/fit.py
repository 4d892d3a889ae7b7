"""A fitted model: it predicts, scores itself, plots itself and saves itself."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from neuralode.data import Dataset
from neuralode.fitting import split
from neuralode.fitting.model.scaling import pace
from neuralode.fitting.results import saving, simulation
from neuralode.fitting.results.estimates import Estimates
from neuralode.fitting.results.scores import Score, score_rows
from neuralode.fitting.results.simulation import Subjects
from neuralode.fitting.study import Study
from neuralode.fitting.windows import segments
from neuralode.settings.validation import SettingsError, find_name
from neuralode.training.objective import Objective, take

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_VALUES_PRINTED = 12
SWEEPS = 4  # in which hidden states catch up with the measured ones, in a short-horizon score


class Fit(Estimates):
    """What `fit` returns. Everything that it takes or gives is in the units of the data."""

    def __init__(
        self,
        study: Study,
        params: PyTree,
        losses: ArrayLike = (),
        objective: Objective | None = None,
    ) -> None:
        super().__init__(study, params, objective)
        self.losses = np.asarray(losses)

    def score(self, data: Dataset | None = None) -> Score:
        """The error on `data`; by default on what was held out, or else on what was fitted."""
        if data is None:
            return self.test_score or self.train_score
        if (found := self._score(self.subjects_of(data))) is None:
            raise SettingsError("the data has no measurements to score")
        return found

    @cached_property
    def train_score(self) -> Score:
        # Fitted rows alone: a model that fails beyond them still has a training score.
        if (found := self._score(self.fitted_subjects)) is None:
            raise SettingsError("the data has only values below a limit, so there is no score")
        return found

    @cached_property
    def test_score(self) -> Score | None:
        if self.study.test is not None:
            return self.score(self.study.test)
        return None if self.fitted_rows.all() else self._score(self.subjects, self.fitted_rows)

    def short_score(self, data: Dataset | None = None, horizon: int | None = None) -> Score:
        """As `score`, but the model restarts from the measurements after every `horizon` rows.

        No model follows a chaotic series for long, and this tells a good one from a poor one.
        """
        study, observed = self.study, self.study.model.states.observed
        if not len(observed):
            raise SettingsError("a model cannot restart from columns that are not its states")
        if horizon is not None and horizon < 1:
            raise SettingsError(f"horizon must be at least one row, not {horizon}")
        data = study.test if data is None else data
        subjects, scale = self.subjects_of(data), study.model.scaling.state
        whole, scored = subjects.data, np.ones(len(subjects.data.row_ts), bool)
        if data is None and not self.fitted_rows.all():
            scored = ~self.fitted_rows
        windows = segments(whole, horizon or self.short_horizon)
        width = int(windows.lengths.max())
        rows = windows.rows(width)[np.arange(width) < windows.lengths[:, None]]
        cut = whole.with_rows(
            rows,
            lengths=windows.lengths,
            covariates=whole.covariates[windows.series],
            ids=tuple(whole.ids[series] for series in windows.series),
        )
        continues = np.flatnonzero(windows.first > whole.starts[windows.series])
        z0, own = take((subjects.z0, subjects.own), windows.series)
        measured = study.model.columns.apply(cut.row_ys[cut.starts])
        for _ in range(
            SWEEPS if len(observed) < len(self.states) or np.isnan(measured).any() else 1
        ):
            z0[:, observed] = np.where(np.isnan(measured), z0[:, observed], measured)
            course = simulation.at_rows(study, self.params, Subjects(cut, z0, own))
            z0[continues] = scale.apply(course.states[cut.starts[continues] - 1])
        known = split.leading_rows(cut, np.ones_like(cut.lengths))
        found = score_rows(cut, course.columns, scored[rows] & ~known, known, study.fitted)
        if found is None:
            raise SettingsError("the data has no measurements to score")
        return found

    @cached_property
    def short_horizon(self) -> int:
        """About a third of a cycle, in rows."""
        return 2 * pace(self.study.fitted)[1]

    @property
    def loses_track(self) -> bool:
        """Whether the free run does little better than a naive guess, over many short horizons."""
        long = self.data.lengths.max() > 10 * self.short_horizon
        direct = self.study.model.observation is None
        return bool(long and direct and self.score().rmse > self.score().baseline_rmse / 2)

    @cached_property
    def fitted_rows(self) -> np.ndarray:
        """Which rows of `subjects` were fitted."""
        lengths = self.study.fitted_lengths + (self.settings.start is not None)
        return split.leading_rows(self.subjects.data, lengths)

    @property
    def remarks(self) -> list[str]:
        """What a reader of the parameters should know."""
        found = {
            "not determined by the data": self.undetermined if self.has_uncertainty else [],
            "on a bound": self.at_bounds,
        }
        return [f"{what}: {', '.join(names)}" for what, names in found.items() if names]

    def plot(self, path: str | os.PathLike[str] | None = None, kind: str = "fit") -> "Figure":
        """A figure, which is saved if `path` is given.

        `kind` is "fit", "residuals", "predicted" (against measured), "field" or "learned_term".
        """
        from neuralode.fitting.results.plotting import PLOTS  # Matplotlib is slow to import

        draw = list(PLOTS.values())[find_name(kind, PLOTS, "a kind of plot")]
        figure = draw({"fit": self})
        if path is not None:
            figure.savefig(path)
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model and its data to one file, for `neuralode.load`."""
        saving.save_fit(Path(path).expanduser(), self.study, self.params, self.losses)

    def __repr__(self) -> str:
        lines, errors = [], self.standard_errors if self.has_uncertainty else {}
        for name, value in self.named_parameters.items():
            shown = [f"{x:.5g}" for x in np.ravel(value)]
            if errors:
                shown = [f"{x} ± {error:.3g}" for x, error in zip(shown, np.ravel(errors[name]))]
            shown[MOST_VALUES_PRINTED:] = ["..."] * (len(shown) > MOST_VALUES_PRINTED)
            lines.append(f"{name} = {', '.join(shown)}")
        lines += self.remarks
        if self.study.errors and errors:
            for (name, level), kind in zip(self.noise.items(), self.study.errors.kinds):
                shown = [f"{x:.3g}" for x in np.ravel(level)]
                lines.append(f"noise in {name}: {', '.join(shown)} ({kind})")
        lines.append(f"fitted:   {self.train_score}")
        if self.test_score:
            lines.append(f"held out: {self.test_score}")
        if self.loses_track:
            lines.append(f"up to {self.short_horizon} rows ahead: {self.short_score()}")
        return "\n  ".join(
            [f"Fit of {', '.join(self.states)} to {len(self.data):,} series", *lines]
        )

    def _score(self, subjects: Subjects, known: np.ndarray | None = None) -> Score | None:
        known = np.zeros(len(subjects.data.row_ts), bool) if known is None else known
        predicted = simulation.at_rows(self.study, self.params, subjects).columns
        return score_rows(subjects.data, predicted, ~known, known, self.study.fitted)


def load(path: str | os.PathLike[str], like: Any = None, observation: Any = None) -> Any:
    """The model in a file that `Fit.save` wrote, or in the folder of a run.

    A field or observation given by import path, or defined at the top of a module, is imported
    again. Pass any other field as `like`, and any other `observation`. The parameters of a custom
    task are loaded into the pytree `like`.
    """
    header, arrays = saving.read_model(Path(path).expanduser())
    if header["kind"] == "parameter file":
        return saving.restore_params(arrays, like)
    return Fit(*saving.restore_fit(header, arrays, like, observation))
