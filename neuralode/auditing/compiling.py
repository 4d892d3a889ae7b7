"""Compiling a user's function in float64 beside the float32 program around it.

JAX remembers the converted copy of a NumPy array by the array's identity alone, for as long as any
trace holds that copy. A function that closes over the array then fails in the other precision.
"""

import contextlib
import gc
from collections.abc import Callable

import jax
from jaxtyping import PyTree


def compile_program(
    function: Callable[..., PyTree], *args: PyTree, wide: bool
) -> jax.stages.Compiled:
    """`function` compiled for `args`: in float64 if `wide`, or else in the caller's precision."""

    def compiled() -> jax.stages.Compiled:
        with jax.enable_x64(wide or jax.enable_x64.value):
            program = jax.jit(lambda *args: function(*args)).lower(*args).compile()
        gc.collect()  # the lambda owned our trace
        return program

    with contextlib.suppress(TypeError, ValueError):  # a real fault is raised again below
        return compiled()
    jax.clear_caches()  # the only way to make the user's own traces let go of the array
    gc.collect()
    return compiled()
