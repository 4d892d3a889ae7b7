"""Compiling quickly, and safely across precisions."""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

# For programs that run only once or twice: about half the compile time, for twice the run time.
jit_for_one_use: Any = functools.partial(
    eqx.filter_jit, compiler_options={"xla_backend_optimization_level": 0}
)


def fresh(constant: Any) -> Any:
    """A copy of a NumPy constant, to close over.

    JAX remembers the dtype that it gave an array even after x64 is switched, as it is between a
    float64 fit and the float32 code around it.
    """
    return np.array(constant) if isinstance(constant, np.ndarray) else constant


def compile_timed(
    function: Callable[..., PyTree], *arguments: PyTree
) -> tuple[jax.stages.Compiled, float]:
    """Tracing makes many lasting objects, and collecting among them takes a sixth of its time."""
    began, collecting = time.perf_counter(), gc.isenabled()
    gc.disable()
    try:
        return jax.jit(function).lower(*arguments).compile(), time.perf_counter() - began
    finally:
        if collecting:
            gc.enable()
