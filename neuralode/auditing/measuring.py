"""One gradient method as the user would run it: its result, work, time and memory."""

import contextlib
import math
import time
import timeit
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from neuralode.auditing.calling import MONITOR, Loss, call, engines
from neuralode.auditing.compiling import compile_program
from neuralode.auditing.leaves import widened
from neuralode.auditing.results import MethodResult
from neuralode.auditing.sizes import nearby_points
from neuralode.core.failures import failure_reason

TIMED_RUNS = 3


def measure(
    loss: Loss, params: PyTree, args: tuple[Any, ...], options: dict[str, Any], wide: bool
) -> tuple[MethodResult, list[float]]:
    """The result, not yet judged, and the loss at `params` and the nearby points, if it ran."""
    params, args = widened((params, args)) if wide else (params, args)
    arrays, rest = eqx.partition(params, eqx.is_inexact_array)
    precision = wide or jax.enable_x64.value
    with jax.enable_x64(precision):
        arrays, *nearby = jax.device_put([arrays, *nearby_points(arrays)])

    def differentiated(**extra: Any) -> jax.stages.Compiled:
        def value(arrays: PyTree) -> Array:
            return call(loss, eqx.combine(arrays, rest), args, options | extra)

        return compile_program(jax.value_and_grad(value), arrays, wide=wide)

    def run(program: jax.stages.Compiled, point: PyTree = arrays) -> tuple[Array, PyTree]:
        with jax.enable_x64(precision):
            return jax.block_until_ready(program(point))

    try:
        start = time.perf_counter()
        program = differentiated()
        compile_seconds = time.perf_counter() - start
        value, gradient = jax.device_get(run(program))
        # The monitor is slow, so the counts come from a program of their own.
        with MONITOR.listening() as passes:
            run(differentiated(monitor=MONITOR))
    except (RuntimeError, ValueError, TypeError) as error:
        return MethodResult("failed", failure_reason(error)), []

    losses = [float(value)]
    for point in nearby:
        losses.append(math.nan)
        with contextlib.suppress(RuntimeError):
            losses[-1] = float(run(program, point)[0])

    runs = timeit.repeat(lambda: run(program), number=1, repeat=TIMED_RUNS)
    counts = {work.phase: 0 for work in passes}
    for work in passes:
        counts[work.phase] += work.evaluations
    memory = program.memory_analysis()  # not every backend has one
    result = MethodResult(
        "unchecked",
        loss=float(value),
        gradient=gradient,
        forward_evaluations=counts.get("forward"),
        backward_evaluations=counts.get("backward"),
        backend=engines(passes),
        seconds=min(runs),
        compile_seconds=compile_seconds,
        memory_bytes=memory and memory.temp_size_in_bytes,
    )
    return result, losses
