"""Compiling a user's function in float64 without disturbing the float32 program around it.

JAX remembers the converted copy of a NumPy array by the array's identity alone, for as long as any
trace holds that copy. A function that closes over the array then fails in the other precision.
So a float64 program is compiled ahead of time, and no trace of it is left alive.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np


def compile_program(function: Callable[..., Any], *args: Any, wide: bool) -> jax.stages.Compiled:
    """`function` compiled for `args`: in float64 if `wide`, or else in the caller's precision."""
    if not wide or jax.enable_x64.value:
        return _compile(function, args)[0]
    with jax.enable_x64(True):
        result = None
        with contextlib.suppress(TypeError, ValueError):  # a real fault is raised again below
            result = _compile(function, args)
        if result is None:
            _forget_traces()
            result = _compile(function, args)
    program, constants = result
    if constants:
        gc.collect()
    if any(constant() is not None for constant in constants):
        _forget_traces()
    return program


def _compile(
    function: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[jax.stages.Compiled, list[weakref.ref]]:
    traced = jax.jit(lambda *args: function(*args)).trace(*args)  # the lambda owns JAX's caches
    return traced.lower().compile(), [*map(weakref.ref, _numpy_constants(traced.jaxpr))]


def _numpy_constants(program: Any) -> Iterator[np.ndarray]:
    for constant in getattr(program, "consts", ()):
        if isinstance(constant, np.ndarray):
            yield constant
    for equation in getattr(program, "eqns", ()):
        for inner in jax.tree.leaves(equation.params):
            yield from _numpy_constants(inner)


def _forget_traces() -> None:
    jax.clear_caches()
    gc.collect()
