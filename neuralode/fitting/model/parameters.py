"""The named parameters of a model, in the user's units and in those of the optimiser."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from neuralode.fitting.model.scaling import Values
from neuralode.settings.fitting import ModelSettings
from neuralode.settings.validation import SettingsError, find_name
from neuralode.training.compiling import fresh

Coordinates = dict[str, Values]

# Further starts are drawn this near to the guess: within a factor of 30, or three times its size.
START_REACH = 3.4


class Named(dict[str, Any]):
    """The third argument of a field: parameters, constants, covariates and inputs."""

    def __missing__(self, name: str) -> Any:
        what = "among the params, constants, covariates and inputs that the field is given"
        return list(self.values())[find_name(name, self, what)]


class Parameters:
    """Each is learned as a coordinate that is zero at its guess, so that one step size suits all.

    That is the log of its ratio to the guess if it is kept positive, and else its relative change.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self.guesses = {name: np.asarray(value) for name, value in settings.params.items()}
        self.constants = settings.constants
        self.per_series = [self._find(name) for name in settings.per_series or ()]
        self.bounds = {
            self._find(name): (-np.inf if low is None else low, np.inf if high is None else high)
            for name, (low, high) in settings.bounds.items()
        }
        if settings.positive is True and not self.guesses:
            raise SettingsError("positive applies to params, and there are none")
        listed = settings.positive if isinstance(settings.positive, list) else ()
        self.positive = set(self.guesses if settings.positive is True else map(self._find, listed))
        for name, (low, high) in self.bounds.items():
            if not low < high:
                raise SettingsError(
                    f"the bounds of {name} must be (low, high), not ({low}, {high})"
                )
            if self.guesses[name].min() < low or self.guesses[name].max() > high:
                raise SettingsError(f"the guess of {name} lies outside its bounds ({low}, {high})")
            self.positive |= {name} if low > 0 else set()
        for name in sorted(self.positive):
            if self.guesses[name].min() <= 0:
                raise SettingsError(f"{name} is kept positive, so its guess must be above 0")

    def unit(self, name: str) -> np.ndarray:
        """The size of a parameter, or NaN if neither its guess nor its bounds show it."""
        low, high = self.bounds.get(name, (0, np.inf))
        width = high - low if high - low < np.inf else np.nan
        return np.where(self.guesses[name] == 0, width, np.abs(self.guesses[name]))

    def value(self, name: str, coordinate: Values) -> Values:
        guess = fresh(self.guesses[name])
        if name in self.positive:
            return guess * coordinate.__array_namespace__().exp(coordinate)
        return guess + np.nan_to_num(self.unit(name), nan=1) * coordinate

    def slope(self, name: str, coordinate: np.ndarray) -> Values:
        """The derivative of `value`."""
        positive = name in self.positive
        return self.value(name, coordinate) if positive else np.nan_to_num(self.unit(name), nan=1)

    def values(self, coordinates: Mapping[str, Values]) -> Coordinates:
        return {name: self.value(name, coordinates[name]) for name in self.guesses}

    def limits(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of a parameter's coordinate."""
        guess, unit = self.guesses[name], np.nan_to_num(self.unit(name), nan=1)
        with np.errstate(divide="ignore"):
            low, high = (
                np.log(max(limit, 0) / guess) if name in self.positive else (limit - guess) / unit
                for limit in self.bounds.get(name, (-np.inf, np.inf))
            )
        return low, high

    def draw(self, name: str, count: int, random: np.random.Generator) -> np.ndarray:
        """Coordinates to start from, in a Latin hypercube: every other one near the guess, and the
        rest anywhere within the bounds.
        """
        limits, shape = np.array(self.limits(name)), self.guesses[name].shape
        near = np.clip(limits, -START_REACH, START_REACH)
        drawn = np.empty((count, *shape))
        for part, (low, high) in zip(
            (drawn[::2], drawn[1::2]), (near, np.where(np.isfinite(limits), limits, near))
        ):
            strata = random.random(part.shape).argsort(axis=0) + random.random(part.shape)
            part[:] = low + (high - low) * strata / max(len(part), 1)
        return drawn

    def _find(self, name: str) -> str:
        return list(self.guesses)[find_name(name, self.guesses, "one of the params")]
