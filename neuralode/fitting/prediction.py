"""Runs a fitted model, for the series that it was fitted to and for others."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.data import Dataset
from neuralode.fitting import simulation, split
from neuralode.fitting.study import Study
from neuralode.settings.validation import SettingsError, find_name
from neuralode.training.compiling import fresh


class Predictor:
    def __init__(self, study: Study, params: PyTree) -> None:
        self.study = study
        self.params = params
        self.data = study.data
        self.settings = study.settings
        self.states = study.model.states.names
        self._offsets = study.start_unit * params["offsets"]

    @property
    def initial_states(self) -> np.ndarray:
        """(series, states): where each series starts."""
        return self.study.model.scaling.state.undo(self._starts)

    @property
    def field(self) -> Callable[..., Array]:
        """`field(t, y, measured=None)` for `solve`; `measured` names inputs and covariates."""
        model = self.study.model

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
            state, scale = find_name(name, self.states, "a state"), self.study.model.scaling.state
            z0[:, state] = (value - scale.shift[state]) / scale.unit[state]
        times = data.ts if ts is None else np.atleast_1d(split.as_times(data, ts))
        if times.shape[:-1] not in ((), (len(data),)):
            raise SettingsError(f"ts has shape {times.shape}; give (n,) or ({len(data)}, n)")
        ys = simulation.at_times(self.study, self.params, data, z0, times)
        ys = ys if hidden else ys[..., self.study.model.states.observed]
        return ys[0] if len(data) == 1 else ys

    @cached_property
    def _starts(self) -> np.ndarray:
        study = self.study
        fitted = study.guesses.copy()
        fitted[:, study.model.states.learned] += self._offsets
        starts = self._new_starts(self.data)
        starts[study.fitted_lengths > 0] = fitted
        return starts

    def _new_starts(self, data: Dataset) -> np.ndarray:
        states, starts = self.study.model.states, self.study.scaled_guess(data)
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
        states = simulation.at_rows(self.study, self.params, data, z0)
        return states[:, self.study.model.states.observed]
