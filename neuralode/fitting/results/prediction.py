"""Runs a fitted model, for the series that it was fitted to and for others."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.data import Dataset
from neuralode.fitting import preparing
from neuralode.fitting.model.states import first_measurements
from neuralode.fitting.results import new_series, simulation
from neuralode.fitting.results.simulation import Subjects
from neuralode.fitting.study import Study
from neuralode.settings.validation import SettingsError, find_name
from neuralode.training.compiling import fresh
from neuralode.training.objective import take


class Predictor:
    """`typical` is what a new series gets of `individuals`; by default the fitted ones' mean."""

    def __init__(self, study: Study, params: PyTree, typical: PyTree = None) -> None:
        self.study = study
        self.params = params
        self.data = study.data
        self.settings = study.settings
        self.states = study.model.states.names
        offsets = study.start_unit * params["offsets"] * study.model.states.freedom(study.fitted)
        starts = study.guesses[:, study.model.states.learned] + offsets
        self.individuals = {"offsets": offsets, "starts": starts, "own": params["own"]}
        mean = jax.tree.map(lambda x: np.asarray(x.mean(axis=0)), self.individuals)
        self.typical = typical or mean

    @property
    def initial_states(self) -> np.ndarray:
        """(series, states): where each series starts."""
        return self.study.model.scaling.state.undo(self.subjects.z0)

    @property
    def field(self) -> Callable[..., Array]:
        """`field(t, y, measured=None)` for `solve`; `measured` names inputs and covariates."""
        weights = self.study.weights(self.params, self.typical["own"])
        return self._in_data_units(
            lambda *point: self.study.model.rate(jax.tree.map(fresh, weights))(*point)
        )

    @property
    def learned_term(self) -> Callable[..., Array]:
        """What the network adds to each state's rate. It is called as `field` is."""
        if (network := self.params["network"]) is None:
            raise SettingsError("this model has no network; fit it with neural=True")
        return self._in_data_units(
            lambda *point: self.study.model.learned_term(jax.tree.map(fresh, network), *point)
        )

    def predict(
        self,
        ts: Any = None,
        *,
        series: Any = None,
        data: Dataset | None = None,
        initial: Mapping[str, float] | None = None,
        covariates: Mapping[str, Any] | None = None,
        doses: Any = None,
        inputs: Mapping[str, Any] | None = None,
        hidden: bool = False,
    ) -> np.ndarray:
        """Runs the model freely from the start of each series.

        Args:
            ts: numbers or dates, in any order; (n,), or (series, n). By default the data's own.
            series: the id of one series. By default, all.
            data: other series, whose first measurements, covariates, doses and inputs are used.
            initial: starting values by state name, in place of the fitted ones.
            covariates, doses, inputs: those of a new series or, with `series`, in place of its own.
                Doses are `{time: amount}`, and an input is a number or `{time: value}`.
            hidden: give every state, in the order of `states`, and not the measured columns.

        Returns:
            (series, n, columns), or (n, columns) if there is only one series.
        """
        subjects, changes = self.subjects_of(data, series), (covariates, doses, inputs)
        if any(change is not None for change in changes):
            if ts is None or (data is not None and series is None):
                raise SettingsError("covariates, doses and inputs need ts, and describe one series")
            like = None if series is None else subjects.data
            made = self._ready(new_series.design(self.study, like, *changes))
            subjects = self._changed(subjects, made) if like else self._new(made)
        z0, scale = subjects.z0.copy(), self.study.model.scaling.state
        for name, value in (initial or {}).items():
            state = find_name(name, self.states, "a state")
            z0[:, state] = (value - scale.shift[state]) / scale.unit[state]
        if ts is None:
            times = subjects.data.ts[:, int(self.settings.start is not None) :]
        else:
            times = np.atleast_1d(preparing.as_times(self.data, ts))
        if times.shape[:-1] not in ((), (len(z0),)):
            raise SettingsError(f"ts has shape {times.shape}; give (n,) or ({len(z0)}, n)")
        course = simulation.at_times(self.study, self.params, subjects._replace(z0=z0), times)
        ys = course.states if hidden else course.columns
        return ys[0] if len(z0) == 1 else ys

    @cached_property
    def fitted_subjects(self) -> Subjects:
        study, own = self.study, self.params["own"]
        named = study.weights(self.params, own).named
        z0 = study.model.start(study.guesses, self.individuals["offsets"], named)
        return Subjects(study.fitted, np.asarray(z0), own)

    @cached_property
    def subjects(self) -> Subjects:
        """Every series of the data, fitted or held out."""
        data, is_fitted = self._ready(self.study.filled), self.study.fitted_lengths > 0
        groups = [self.fitted_subjects]
        if not is_fitted.all():
            groups.append(self._new(data[np.flatnonzero(~is_fitted)]))
        joined = jax.tree.map(lambda *x: np.concatenate(x), *(group[1:] for group in groups))
        return Subjects(data, *take(joined, np.argsort(np.argsort(~is_fitted, kind="stable"))))

    def subjects_of(self, data: Dataset | None, series: Any = None) -> Subjects:
        if data is None or data is self.data:
            subjects = self.subjects
        else:
            subjects = self._new(self._ready(preparing.aligned(data, self.data)))
        if series is None:
            return subjects
        ids = map(str, subjects.data.ids)
        return subjects.at([find_name(str(series), ids, "the id of a series")])

    def _ready(self, data: Dataset) -> Dataset:
        data = preparing.with_inputs_filled(data, self.settings.interpolation)
        return preparing.with_doses_last(preparing.starting_at(data, self.settings.start))

    def _new(self, data: Dataset) -> Subjects:
        study, states = self.study, self.study.model.states
        typical = jax.tree.map(lambda x: np.stack([x] * len(data)), self.typical)
        guess, offsets = study.scaled_guess(data), typical["offsets"]
        if len(states.observed):  # a measured state starts from the series' own measurement
            measured = np.zeros(guess.shape, bool)
            measured[:, states.observed] = ~np.isnan(first_measurements(data)[1])
            usual = typical["starts"] - guess[:, states.learned]
            own_start = np.where(measured[:, states.learned], 0, usual)
            offsets = np.where(np.isin(states.learned, states.from_data), own_start, offsets)
        z0 = study.model.start(guess, offsets, study.weights(self.params, typical["own"]).named)
        subjects = Subjects(data, np.asarray(z0), typical["own"])
        return new_series.through_first_measurements(study, self.params, subjects)

    def _changed(self, subject: Subjects, data: Dataset) -> Subjects:
        """The same individual under another design; a start that is a covariate follows it."""
        given = np.isin(np.arange(len(self.states)), list(self.study.model.states.given))
        change = self.study.scaled_guess(data) - self.study.scaled_guess(subject.data)
        return Subjects(data, subject.z0 + given * change, subject.own)

    def _in_data_units(self, rate: Callable[..., Array]) -> Callable[..., Array]:
        scale, data = self.study.model.scaling.state, self.data

        def field(t: Any, y: Any, measured: Mapping[str, Any] | None = None) -> Array:
            inputs, covariates = (
                jnp.array([(measured or {})[name] for name in names])
                for names in (data.input_names, data.covariate_names)
            )
            return rate(t, scale.apply(jnp.asarray(y)), inputs, covariates) * fresh(scale.unit)

        return field
