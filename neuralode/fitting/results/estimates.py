"""The user's parameters as fitted: values, standard errors, intervals and bands."""

from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import PyTree

from neuralode.fitting.defaults import SMALL_MODEL
from neuralode.fitting.objective import pose
from neuralode.fitting.results import uncertainty
from neuralode.fitting.results.prediction import Predictor
from neuralode.fitting.study import Study
from neuralode.settings.validation import SettingsError
from neuralode.storage.archive import pack
from neuralode.training.jacobian import unflatten
from neuralode.training.objective import Objective

AT_BOUND = 1e-4  # in the optimiser's units


class _Estimate(NamedTuple):
    value: np.ndarray
    error: np.ndarray
    logarithmic: bool  # whether it was fitted on a log scale
    size: np.ndarray  # an error above this says that the data do not determine it


class Estimates(Predictor):
    """Given the `objective` that was trained, this needs no compilation of its own."""

    def __init__(self, study: Study, params: PyTree, objective: Objective | None = None) -> None:
        super().__init__(study, params)
        self._objective = objective

    @cached_property
    def parameters(self) -> Any:
        """Your fitted `params` by name, or your module with its fitted arrays."""
        model = self.study.model
        if model.field and not model.parameters.guesses:
            return eqx.combine(self.params["mechanism"]["module"], model.field.function)
        values = model.parameters.values(self._coordinates)
        return {name: np.asarray(value).tolist() for name, value in values.items()}

    @property
    def named_parameters(self) -> dict[str, Any]:
        """`parameters` as plain numbers by name; empty for a module too large to read."""
        named = self.parameters if isinstance(self.parameters, dict) else {}
        return named | {name: x.tolist() for name, x in self._module(self.params).items()}

    @property
    def standard_errors(self) -> dict[str, Any]:
        """By name, in the units of `parameters`. Infinite where the data say nothing."""
        return {name: found.error.tolist() for name, found in self._estimates.items()}

    def intervals(self, level: float = 0.95) -> dict[str, tuple[Any, Any]]:
        """`(low, high)` by name, from Student's t; on a log scale for what is kept positive."""
        found, bounds = {}, self.study.model.parameters.bounds
        for name, (value, error, logarithmic, _) in self._estimates.items():
            reach = np.multiply.outer([-1, 1], self._uncertainty.quantile(level) * error)
            with np.errstate(over="ignore"):
                ends = value * np.exp(reach / value) if logarithmic else value + reach
            low, high = ends.clip(*bounds.get(name, (-np.inf, np.inf))).tolist()
            found[name] = low, high
        return found

    @property
    def undetermined(self) -> list[str]:
        """The parameters whose standard error exceeds their size."""
        return [name for name, x in self._estimates.items() if (x.error > x.size).any()]

    @property
    def at_bounds(self) -> list[str]:
        parameters = self.study.model.parameters
        return [
            name
            for name in parameters.bounds
            if any(
                (abs(self._coordinates[name] - x) < AT_BOUND).any() for x in parameters.limits(name)
            )
        ]

    @property
    def noise(self) -> dict[str, Any]:
        """Each column's noise level: a standard deviation, a share, or for "combined" both."""
        errors, levels = self.study.errors, self._uncertainty.levels
        used = errors.used if errors else np.broadcast_to([[True], [False]], levels.shape)
        return {
            n: x[kept].squeeze().tolist() for n, x, kept in zip(self.data.names, levels.T, used.T)
        }

    @property
    def has_uncertainty(self) -> bool:
        return uncertainty.why_no_uncertainty(self.study, self.params) is None

    def band(
        self, ts: Any = None, level: float = 0.95, *, noise: bool = True, **which: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(low, high)` about `predict(ts, **which)`, for a new measurement.

        With `noise=False` it is for the model's curve alone, as it always is for hidden states.
        """
        found, middle = self._uncertainty, self.predict(ts, **which)
        variance = np.zeros_like(middle)
        for ahead, behind, factor in uncertainty.neighbours(self, found):
            variance += (factor * (ahead.predict(ts, **which) - behind.predict(ts, **which))) ** 2
        columns, errors = not which.get("hidden"), self.study.errors
        logarithmic = (middle > 0) & (errors.logarithmic if errors and columns else False)
        variance /= np.where(logarithmic, middle, 1) ** 2
        if noise and columns:
            scattered = ~errors.logarithmic | logarithmic if errors else True
            variance += scattered * found.spread(middle) ** 2
        reach = np.multiply.outer([-1, 1], found.quantile(level) * np.sqrt(variance))
        with np.errstate(over="ignore"):
            low, high = np.where(logarithmic, middle * np.exp(reach * logarithmic), middle + reach)
        return low, high

    @cached_property
    def _uncertainty(self) -> uncertainty.Uncertainty:
        if reason := uncertainty.why_no_uncertainty(self.study, self.params):
            raise SettingsError(f"this fit has no standard errors or bands: {reason}")
        with self.study.precision():
            objective = self._objective or pose(self.study)
        return uncertainty.estimate(self.study, objective, self.params)

    @cached_property
    def _coordinates(self) -> dict[str, Any]:
        own = self.subjects.own if self.params["own"] else {}
        return self.study.weights(self.params, own).named

    @cached_property
    def _estimates(self) -> dict[str, _Estimate]:
        errors = unflatten(self._uncertainty.errors, self.params)
        parameters, found = self.study.model.parameters, {}
        for name, coordinate in self._coordinates.items():
            error = self.study.weights(errors, errors["own"]).named[name]
            if name in parameters.per_series:  # a held-out series has only the typical value
                fitted, error = error, np.full_like(coordinate, np.nan)
                error[self.study.fitted_lengths > 0] = fitted
            value, positive = (
                np.asarray(parameters.value(name, coordinate)),
                name in parameters.positive,
            )
            size = value if positive else np.fmax(np.abs(value), parameters.unit(name))
            error = np.asarray(error * parameters.slope(name, coordinate))
            found[name] = _Estimate(value, error, positive, size)
        for (name, value), error in zip(
            self._module(self.params).items(), self._module(errors).values()
        ):
            found[name] = _Estimate(value, error, False, np.abs(value))
        return {name: found[name] for name in self.named_parameters}

    def _module(self, params: PyTree) -> dict[str, np.ndarray]:
        arrays = pack("", params["mechanism"]["module"])
        readable = sum(array.size for array in arrays.values()) <= SMALL_MODEL
        return {name.lstrip("."): array for name, array in arrays.items() if readable}
