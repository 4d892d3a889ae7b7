"""Time series and a model, with every choice made."""

import contextlib
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from neuralode.data import Dataset
from neuralode.fitting import preparing, split
from neuralode.fitting.defaults import hidden_states_are_free, settle
from neuralode.fitting.model.mechanism import UserFunction
from neuralode.fitting.model.network import Wiring
from neuralode.fitting.model.noise import ErrorModel
from neuralode.fitting.model.ode import Model, Weights, choose_scaling
from neuralode.fitting.model.parameters import Parameters
from neuralode.fitting.model.scaling import (
    Scale,
    Scaling,
    Values,
    column_scale,
    pace,
    standard_scale,
)
from neuralode.fitting.model.states import States
from neuralode.fitting.windows import segments
from neuralode.models.mlp import MLPField
from neuralode.settings.fitting import FitSettings
from neuralode.settings.validation import SettingsError


class Study:
    """Holds the data, its split, the model and the settings.

    The parameters are a dict: the `network`; the `mechanism`, with the field's `module` and the
    `named` parameters; each fitted series' `own` named ones, and its `offsets` from the guess of
    its start; the states at the `joins` between segments; and the `noise` levels.
    """

    def __init__(
        self,
        data: Dataset,
        field: Any,
        settings: FitSettings,
        test: Dataset | None = None,
        observation: Any = None,
        scaling: Scaling | None = None,
    ) -> None:
        _check_data(data, test, settings)
        self.data, self.test = data, test and preparing.aligned(test, data)
        self.filled = preparing.with_inputs_filled(data, settings.interpolation)
        self.fitted_lengths = split.fitted_lengths(data, settings, settings.seed)
        fitted = split.truncated(self.filled, self.fitted_lengths)
        self.fitted = fitted = preparing.with_doses_last(
            preparing.starting_at(fitted, settings.start)
        )
        _check_measurements(fitted)
        self.means = column_scale(fitted).shift

        self.own_network = field if isinstance(field, MLPField) else None
        bare = field is None or self.own_network is not None
        wired = settings.neural_into is not None or settings.neural_sees is not None
        if wired and (self.own_network is not None or settings.neural is False):
            raise SettingsError("neural_into and neural_sees are for the built-in network")
        hidden = settings.hidden
        if hidden is None:  # one state alone can only rise or only fall
            hidden = int(field is None and len(settings.states or data.names) == 1)
        known = None if bare else UserFunction(field, "field", settings.arguments, settings.seed)
        seen = None if observation is None else UserFunction(observation, "observation")
        _check_names(data, settings, known, seen)
        neural = bare or wired or bool(settings.neural)
        settings = settings.model_copy(update={"neural": neural, "hidden": hidden})

        parameters, self.errors = Parameters(settings), ErrorModel.describe(fitted, settings)
        self._module = known and eqx.filter(known.function, eqx.is_inexact_array)
        own = sum(parameters.guesses[name].size for name in parameters.per_series)
        shared = sum(map(np.size, jax.tree.leaves((self._module, parameters.guesses)))) - own
        states = States.describe(fitted, settings, direct=seen is None)
        self.settings = settle(settings, fitted, states, shared, own, self.errors is not None, bare)
        scaling = scaling or choose_scaling(fitted, states, settings, bare)
        columns = Scale(*(values[states.observed] for values in scaling.state))
        if seen:
            columns = Scale(np.zeros(len(data.names)), column_scale(fitted).unit)
        wiring = Wiring.describe(data, states.names, settings)
        measured = data.input_names + data.covariate_names
        self.model = Model(
            states, scaling, columns, parameters, known, seen, wiring, settings, measured
        )
        self.guesses = self.scaled_guess(fitted)
        self.segments = segments(fitted, self.settings.segment or int(fitted.lengths.max()))
        self.continues = self.segments.first > fitted.starts[self.segments.series]
        # A start touches one window among many. L-BFGS has no scale for each parameter, so starts
        # are stored in units that curve the loss as much as a shared parameter does.
        many = len(self.segments.series) if self.settings.optimiser == "lbfgs" else 1
        self.start_unit = many**0.5

    def precision(self) -> contextlib.AbstractContextManager:
        """The context in which this study is trained and evaluated."""
        return jax.enable_x64(self.settings.precision == "float64")

    def scaled_guess(self, data: Dataset) -> np.ndarray:
        return self.model.scaling.state.apply(self.model.states.first_guess(data, self.means))

    def first_params(self) -> PyTree:
        model, network, parameters = self.model, self.own_network, self.model.parameters
        if network is None and self.settings.neural:
            network = model.wiring.new_network(self.settings, self.settings.seed)  # type: ignore[assignment]
        zeros = {name: np.zeros_like(guess) for name, guess in parameters.guesses.items()}
        own = {
            name: np.stack([zeros.pop(name)] * len(self.fitted)) for name in parameters.per_series
        }
        states = self._guess_states()
        params = {
            "network": network,
            "mechanism": {"module": self._module, "named": zeros},
            "own": own,
            "offsets": (states[self.fitted.starts] - self.guesses)[:, model.states.learned]
            * ~np.isin(model.states.learned, model.states.observed)
            / self.start_unit,
            "joins": states[self.segments.first[self.continues]] / self.start_unit,
            "noise": self.errors and np.zeros((2, len(self.data.names))),
        }
        dtype = self.settings.precision
        return jax.tree.map(
            lambda x: np.asarray(x, dtype) if eqx.is_inexact_array(x) else x, params
        )

    def weights(self, params: PyTree, own: Mapping[str, Values]) -> Weights:
        """The equations of a series that has these parameters of its `own`."""
        mechanism = params["mechanism"]
        return Weights(params["network"], mechanism["module"], mechanism["named"] | dict(own))

    def field_sample(self, params: PyTree) -> np.ndarray:
        """The user's functions at an arbitrary point, by which an edit to their code is noticed."""
        model, aside = self.model, 0.37
        if not (model.field or model.observation):
            return np.zeros(0)
        z = self.guesses[0] + aside * np.sqrt(1 + np.arange(self.guesses.shape[1]))
        weights = self.weights(params, {name: own[0] for name, own in params["own"].items()})
        with self.precision():
            return model.sample(weights, self.fitted.row_ts[0] + aside, z, self.data.names, aside)

    def _guess_states(self) -> np.ndarray:
        """(rows, states), scaled. Measured states follow the data; the rest keep their start."""
        data, scale, states = self.fitted, self.model.scaling.state, self.model.states
        rows, guess = np.arange(len(data.row_ts)), scale.undo(self.guesses[data.row_series])
        for column, state in zip(np.fmin(data.row_ys, data.row_limits).T, states.observed):
            measured = np.flatnonzero(~np.isnan(column))
            guess[:, state] = np.interp(rows, measured, column[measured])
        guess = scale.apply(guess)
        free = self.settings.segment and hidden_states_are_free(self.settings, data)
        if free and len(states.observed):
            # A column and its changes over some lags tell the state (Takens 1981).
            first = data.starts[data.row_series]
            last, lag = first + data.lengths[data.row_series] - 1, pace(data)[1]
            for number in range(hidden := self.settings.hidden or 0):
                lags, column = divmod(number, len(states.observed))
                ends = np.clip(rows + np.array([[-lag], [lag]]) * (1 + lags), first, last)
                change = np.diff(guess[ends, states.observed[column]], axis=0).T
                change /= np.maximum(np.diff(ends, axis=0).T, 1)
                guess[:, [number - hidden]] = standard_scale(change).apply(change)
        return guess


def _check_data(data: Dataset, test: Dataset | None, settings: FitSettings) -> None:
    for given in (data, data if test is None else test):
        if not isinstance(given, Dataset):
            raise SettingsError(
                f"fit needs a Dataset, not {type(given).__name__}; make one with read_csv, "
                "from_frame or from_arrays"
            )
        if not (len(given) and given.names):
            raise SettingsError("the data has no series of measurements")
    if test is not None and settings.holdout:
        raise SettingsError("give either test data or a holdout, not both")


def _check_measurements(data: Dataset) -> None:
    for name, column in zip(data.names, np.fmin(data.row_ys, data.row_limits).T):
        if np.isnan(column).all():
            raise SettingsError(f"there is no measurement of {name!r} to fit")
    if (data.row_ts[data.starts] == data.row_ts[data.starts + data.lengths - 1]).all():
        raise SettingsError("there are no dynamics to fit: no series has two different times")


def _check_names(
    data: Dataset, settings: FitSettings, field: UserFunction | None, seen: UserFunction | None
) -> None:
    for_functions = {*settings.params, *settings.constants} - set(settings.initial.values())
    if field is None and (settings.neural is False or (for_functions and seen is None)):
        raise SettingsError("params, constants and neural=False need a field of your own")
    if for_functions and not any(f and f.takes_names for f in (field, seen)):
        raise SettingsError("a field with params or constants must take (t, y, p)")
    for name in settings.params.keys() & {
        *settings.constants,
        *data.input_names,
        *data.covariate_names,
    }:
        raise SettingsError(f"{name!r} is in params, and also a constant or a column")
