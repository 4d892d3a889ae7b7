"""A fitted model: it predicts, scores itself, plots itself and saves itself."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpy.typing import ArrayLike

from neuralode.data import Dataset
from neuralode.training import saving, simulation, split
from neuralode.training.compiling import fresh
from neuralode.training.defaults import SMALL_MODEL
from neuralode.training.problem import Problem
from neuralode.training.scores import Score, score_rows
from neuralode.training.storage import pack
from neuralode.training.validation import SettingsError, find_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Fit:
    """What `fit` returns. Everything that it takes or gives is in the units of the data."""

    def __init__(self, problem: Problem, params: PyTree, losses: ArrayLike = ()) -> None:
        self.problem = problem
        self.params = params
        self.losses = np.asarray(losses)
        self.data = problem.data
        self.settings = problem.settings
        self.states = problem.model.states.names
        self._offsets = problem.start_unit * params["offsets"]

    @cached_property
    def parameters(self) -> Any:
        """Your field's fitted `params` by name, or your module with its fitted arrays."""
        mechanism = self.problem.model.mechanism
        if mechanism is None:
            return {}
        if not mechanism.guesses:
            return mechanism.module(self.params["mechanism"])
        with self.problem.precision():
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

    @property
    def initial_states(self) -> np.ndarray:
        """(series, states): where each series starts."""
        return self.problem.model.scaling.state.undo(self._starts)

    @property
    def field(self) -> Callable[..., Array]:
        """`field(t, y, measured=None)` for `solve`; `measured` names inputs and covariates."""
        model = self.problem.model

        def field(t: Any, y: Any, measured: Mapping[str, Any] | None = None) -> Array:
            inputs, covariates = (
                jnp.array([(measured or {})[name] for name in names])
                for names in (model.input_names, model.covariate_names)
            )
            z = model.scaling.state.apply(jnp.asarray(y))
            rate = model.rate(jax.tree.map(fresh, self.params))(t, z, inputs, covariates)
            return rate * fresh(model.scaling.state.unit)

        return field

    def predict(
        self,
        ts: Any = None,
        *,
        series: Any = None,
        data: Dataset | None = None,
        initial: Mapping[str, float] | None = None,
        hidden: bool = False,
    ) -> np.ndarray:
        """Runs the model freely from the start of each series.

        Args:
            ts: numbers or dates, in any order; (n,), or (series, n). By default the data's own.
            series: the id of one series. By default, all.
            data: other series, whose first measurements, covariates and inputs are used.
            initial: starting values by state name, in place of the fitted ones.
            hidden: give every state, in the order of `states`, and not only the measured columns.

        Returns:
            (series, n, columns), or (n, columns) if there is only one series.
        """
        data, z0 = self._series(data, series)
        for name, value in (initial or {}).items():
            state, scale = find_name(name, self.states, "a state"), self.problem.model.scaling.state
            z0[:, state] = (value - scale.shift[state]) / scale.unit[state]
        times = data.ts if ts is None else np.atleast_1d(split.as_times(data, ts))
        if times.shape[:-1] not in ((), (len(data),)):
            raise SettingsError(f"ts has shape {times.shape}; give (n,) or ({len(data)}, n)")
        ys = simulation.at_times(self.problem, self.params, data, z0, times)
        ys = ys if hidden else ys[..., self.problem.model.states.observed]
        return ys[0] if len(data) == 1 else ys

    def score(self, data: Dataset | None = None) -> Score:
        """The error on `data`; by default on what was held out, or else on what was fitted."""
        if data is None:
            return self.test_score or self.train_score
        data, z0 = self._series(data)
        rows = np.ones(len(data.row_ts), bool)
        found = score_rows(data, self._at_rows(data, z0), rows, ~rows, self.problem.means)
        if found is None:
            raise SettingsError("the data has no measurements to score")
        return found

    @cached_property
    def train_score(self) -> Score:
        rows, problem = self._fitted_rows, self.problem
        # Fitted rows alone: a model that fails beyond them still has a training score.
        data = split.truncated(self.data, problem.fitted_lengths)
        predicted = self._at_rows(data, self._starts[problem.fitted_lengths > 0])
        found = score_rows(data, predicted, rows[rows], ~rows[rows], problem.means)
        assert found is not None
        return found

    @cached_property
    def test_score(self) -> Score | None:
        if self.problem.test is not None:
            return self.score(self.problem.test)
        rows = self._fitted_rows
        if rows.all():
            return None
        predicted = self._at_rows(self.data, self._starts)
        return score_rows(self.data, predicted, ~rows, rows, self.problem.means)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """The fit against the measurements, for the first few series; saved if `path` is given."""
        from neuralode import plotting  # Matplotlib is slow to import

        figure = plotting.plot_fits({"fit": self})
        if path is not None:
            figure.savefig(path)
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model and its data to one file, for `neuralode.load`."""
        saving.save_fit(Path(path).expanduser(), self.problem, self.params, self.losses)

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
        return split.leading_rows(self.data, self.problem.fitted_lengths)

    @cached_property
    def _starts(self) -> np.ndarray:
        problem = self.problem
        fitted = problem.guesses.copy()
        fitted[:, problem.model.states.learned] += self._offsets
        starts = self._new_starts(self.data)
        starts[problem.fitted_lengths > 0] = fitted
        return starts

    def _new_starts(self, data: Dataset) -> np.ndarray:
        states, starts = self.problem.model.states, self.problem.scaled_guess(data)
        starts[:, states.learned] += states.offset_for_new_series(self._offsets)
        return starts

    def _series(self, data: Dataset | None, series: Any = None) -> tuple[Dataset, np.ndarray]:
        if data is None or data is self.data:
            data, starts = self.data, self._starts.copy()
        else:
            data = split.aligned(data, self.data)
            starts = self._new_starts(data)
        if series is None:
            return data, starts
        position = find_name(str(series), map(str, data.ids), "the id of a series")
        return data[position], starts[[position]]

    def _at_rows(self, data: Dataset, z0: np.ndarray) -> np.ndarray:
        states = simulation.at_rows(self.problem, self.params, data, z0)
        return states[:, self.problem.model.states.observed]


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """The model in a file that `Fit.save` wrote, or in the folder of a run.

    A field given by import path, or defined at the top of a module, is imported again. For any
    other, pass it as `like`. The parameters of a custom task are loaded into the pytree `like`.
    """
    header, arrays = saving.read_model(Path(path).expanduser())
    if header["kind"] == "parameter file":
        return saving.restore_params(arrays, like)
    return Fit(*saving.restore_fit(header, arrays, like))
