"""Calling a user's loss with our solve options, and hearing back from its solves."""

import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from neuralode.core.choices import unknown_choice
from neuralode.core.solution import Work
from neuralode.internals.randomness import uses_random_keys
from neuralode.solving.entry import solve

Loss = Callable[..., Array]

CONTRACT = "write it as loss(params, **options) and hand the options on: solve(..., **options)"
# A loss that sets one of these itself can still be solved tightly.
_MAY_BE_FIXED = ("solver", "dtmax", "max_steps")


class LossError(TypeError):
    """The loss is not written in a way that can be audited."""


def call(loss: Loss, params: PyTree, args: tuple[Any, ...], options: dict[str, Any]) -> Array:
    try:
        value = loss(params, *args, **options)
    except TypeError as error:
        clash = re.search(r"(multiple values for|unexpected) keyword argument '(\w+)'", str(error))
        if clash is None or clash[2] not in options:
            raise
        name = clash[2]
        if clash[1] == "unexpected":
            raise LossError(f"the loss does not accept {name}=; {CONTRACT}") from None
        if name not in _MAY_BE_FIXED:
            raise LossError(
                f"the loss sets {name}= itself, so it cannot be varied. Take it out of the loss "
                f"and pass it here instead, as in audit(loss, params, {name}=...)"
            ) from None
        return call(loss, params, args, {k: v for k, v in options.items() if k != name})
    if not isinstance(value, jax.Array) or value.shape or jnp.iscomplexobj(value):
        raise LossError(f"the loss must return one real number, not {value!r:.80}")
    return value


def check_options(loss: Loss, options: dict[str, Any]) -> None:
    keywords = inspect.signature(solve).parameters.values()
    known = [keyword.name for keyword in keywords if keyword.kind == keyword.KEYWORD_ONLY]
    for name in options.keys() - {*known, *inspect.signature(loss).parameters}:
        raise LossError(unknown_choice("option", name, [*known, "methods", "tolerance"]))


def draws_random_numbers(
    loss: Loss, params: PyTree, args: tuple[Any, ...], options: dict[str, Any]
) -> bool:
    arrays, rest = eqx.partition(params, eqx.is_inexact_array)
    program = jax.make_jaxpr(lambda arrays: call(loss, eqx.combine(arrays, rest), args, options))
    return uses_random_keys(program(arrays).jaxpr)


def engines(passes: list[Work]) -> str | None:
    """The engine that ran these passes, or both if they differ."""
    return "+".join(sorted({work.backend for work in passes})) or None


class _Listener:
    """One monitor for all calls: a new one each time would be compiled each time."""

    def __init__(self) -> None:
        self._passes: list[Work] = []
        self._lock = threading.Lock()

    def __call__(self, work: Work) -> None:
        self._passes.append(work)

    @contextmanager
    def listening(self) -> Iterator[list[Work]]:
        """A list that holds, after the block, every pass made in it."""
        with self._lock:
            self._passes = []
            yield self._passes
            jax.effects_barrier()


MONITOR = _Listener()
