"""The user's own vector field, in the units of the data."""

import inspect
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.settings.fitting import ModelSettings
from neuralode.settings.importing import import_named, path_of
from neuralode.settings.validation import SettingsError, find_name
from neuralode.training.compiling import fresh


class Named(dict[str, Any]):
    """The third argument of a field: parameters, constants, covariates and inputs."""

    def __missing__(self, name: str) -> Any:
        what = "among the params, constants, covariates and inputs that the field is given"
        return list(self.values())[find_name(name, self, what)]


class Mechanism:
    """A function with named `params`, or an Equinox module whose arrays are learned.

    Named parameters are learned relative to their guesses, so that one learning rate suits all.
    """

    def __init__(self, field: Any, settings: ModelSettings, seed: int) -> None:
        self.path = field if isinstance(field, str) else path_of(field)
        if isinstance(field, str):
            field = import_named(field)
        if inspect.isclass(field):
            field = _construct(field, settings.arguments, seed)
        elif settings.arguments:
            raise SettingsError("arguments are for a class; give a function params or constants")
        if not callable(field):
            raise SettingsError(f"field must be callable or an import path, not {field!r:.60}")
        self.field = _with_learnable_floats(field)
        self.constants = settings.constants
        self.guesses = {name: np.asarray(value) for name, value in settings.params.items()}
        self.positive = _positive_names(settings)
        third = list(inspect.signature(field).parameters.values())[2:3]
        self._takes_names = bool(third) and third[0].kind is not third[0].KEYWORD_ONLY
        self._names_optional = bool(third) and third[0].default is not third[0].empty
        if (self.guesses or self.constants) and not self._takes_names:
            raise SettingsError("a field with params or constants must take (t, y, p)")

    def first_params(self) -> PyTree:
        named = {name: np.zeros_like(guess) for name, guess in self.guesses.items()}
        return {"module": eqx.filter(self.field, eqx.is_inexact_array), "named": named}

    def module(self, params: PyTree) -> Any:
        return eqx.combine(params["module"], self.field)

    def named(self, params: PyTree) -> dict[str, Array]:
        return {
            name: fresh(guess) * jnp.exp(params["named"][name])
            if name in self.positive
            else fresh(guess) + np.where(guess == 0, 1, np.abs(guess)) * params["named"][name]
            for name, guess in self.guesses.items()
        }

    def bind(self, params: PyTree) -> Any:
        """`rate(t, y, measured)`, with the parameters worked out once and not at every call."""
        field = self.module(params)
        known = self.named(params) | {name: jnp.array(x) for name, x in self.constants.items()}

        def rate(t: Array, y: Array, measured: Mapping[str, Array]) -> Array:
            names = Named(known, **measured)
            wanted = self._takes_names and (names or not self._names_optional)
            return jnp.asarray(field(t, y, names) if wanted else field(t, y))

        return rate

    def sample(
        self,
        params: PyTree,
        t: float,
        y: np.ndarray,
        measured: Mapping[str, Any],
        states: tuple[str, ...],
    ) -> np.ndarray:
        """Calls the field once, so that a mistake in it is reported before training."""
        if twice := [n for n in self.guesses if n in self.constants or n in measured]:
            raise SettingsError(f"{twice[0]!r} is in params, and also a constant or a column")
        try:
            rate = jax.jit(lambda p, t, y: self.bind(p)(t, y, measured))(params, t, y)
        except SettingsError:
            raise
        except Exception as error:
            raise SettingsError(
                f"the field failed on the states {list(states)}: {type(error).__name__}: "
                + str(error).partition("\n")[0]
            ) from error
        if rate.size != y.size or rate.ndim > 1:
            raise SettingsError(
                f"the field returns shape {rate.shape}, but the state {list(states)} has shape "
                f"{y.shape}; list every state, measured or not, in states"
            )
        return np.ravel(rate)


def _construct(cls: Any, arguments: Mapping[str, Any], seed: int) -> Any:
    if not issubclass(cls, eqx.Module):  # a saved model names its class, and must not run others
        raise SettingsError(f"a field's class must be an equinox.Module, and {cls.__name__} is not")
    needs_key = "key" in inspect.signature(cls).parameters
    try:
        return cls(**({"key": jax.random.key(seed)} if needs_key else {}) | dict(arguments))
    except TypeError as error:
        raise SettingsError(f"cannot make {cls.__name__} from its arguments: {error}") from error


def _with_learnable_floats(field: Any) -> Any:
    """A module with no arrays at all was surely given its guesses as plain floats."""
    if any(eqx.is_inexact_array(leaf) for leaf in jax.tree.leaves(field)):
        return field
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, float) else leaf, field)


def _positive_names(settings: ModelSettings) -> list[str]:
    names = list(settings.params)
    if isinstance(settings.positive, list):
        names = [names[find_name(name, names, "one of the params")] for name in settings.positive]
    elif not settings.positive:
        names = []
    elif not names:
        raise SettingsError("positive applies to params, and there are none")
    for name in names:
        if np.min(settings.params[name]) <= 0:
            raise SettingsError(f"{name} is kept positive, so its guess must be above 0")
    return names
