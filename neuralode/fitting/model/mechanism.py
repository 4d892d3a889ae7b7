"""The user's own functions, in the units of the data: the field, and what is observed."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.fitting.model.parameters import Named
from neuralode.settings.importing import import_named, path_of
from neuralode.settings.validation import SettingsError


class UserFunction:
    """`f(t, y)` or `f(t, y, p)`: a function, or an Equinox module whose arrays can be learned."""

    def __init__(
        self, given: Any, role: str, arguments: Mapping[str, Any] | None = None, seed: int = 0
    ) -> None:
        self.role, self.path = role, given if isinstance(given, str) else path_of(given)
        function = import_named(given) if isinstance(given, str) else given
        if inspect.isclass(function):
            function = _construct(function, arguments or {}, seed)
        elif arguments:
            raise SettingsError("arguments are for a class; give a function params or constants")
        if not callable(function):
            raise SettingsError(f"{role} must be callable or an import path, not {function!r:.60}")
        self.function = _with_learnable_floats(function)
        third = list(inspect.signature(function).parameters.values())[2:3]
        self.takes_names = bool(third) and third[0].kind is not third[0].KEYWORD_ONLY
        self._names_optional = bool(third) and third[0].default is not third[0].empty

    def __call__(self, t: Array, y: Array, names: Named, arrays: PyTree = None) -> Array:
        function = self.function if arrays is None else eqx.combine(arrays, self.function)
        wanted = self.takes_names and (names or not self._names_optional)
        return jnp.asarray(function(t, y, names) if wanted else function(t, y))

    def check(
        self, call: Callable[[], Array], states: tuple[str, ...], gives: tuple[str, ...]
    ) -> Array:
        """Traces one call, so that a mistake in the function is reported before training."""
        try:
            value = call()
        except SettingsError:
            raise
        except Exception as error:
            raise SettingsError(
                f"the {self.role} failed on the states {list(states)}: {type(error).__name__}: "
                + str(error).partition("\n")[0]
            ) from error
        if value.size != len(gives) or value.ndim > 1:
            advice = "list every state, measured or not, in states"
            raise SettingsError(
                f"the {self.role} returns shape {value.shape}, but {list(gives)} has shape "
                f"({len(gives)},); {advice if self.role == 'field' else 'give one value a column'}"
            )
        return value.ravel()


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
