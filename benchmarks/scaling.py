"""Memory and time against steps, saves, batch size and parameter count."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from benchmarks import measure
from benchmarks.contenders import DIFFRAX, LEAN, OUR_BACKPROP, OUR_BACKSOLVE, OURS, Contender
from benchmarks.workloads import Workload, long_span, network

PEERS = [DIFFRAX[0], LEAN]
RTOL = 1e-4
SPAN_OF_500_STEPS = 150


def series(quick: bool) -> Iterator[tuple[str, int, Workload, str, list[Contender]]]:
    every, main = [OURS, OUR_BACKSOLVE, OUR_BACKPROP, *PEERS], [OURS, *PEERS]
    for steps in (50, 500) if quick else (50, 500, 5000):
        yield "steps", steps, long_span(SPAN_OF_500_STEPS * steps / 500, 20, 64), "shared", every
    if quick:
        return
    for saves in (100, 1000, 10_000):
        yield "saves", saves, network(32, (2, 64, 64, 2), saves, 4), "shared", main
    for samples in (32, 320, 3200):
        yield "batch", samples, network(samples, (2, 64, 64, 2), 40, 4), "per-sample", main
    for width in (32, 100, 320):
        work = network(32, (2, width, width, 2), 40, 4)
        yield "parameters", len(measure.flat(work.params)), work, "per-sample", main


def scaling_rows(quick: bool) -> Iterator[dict[str, Any]]:
    """In float64, because the longest span has no accurate gradient in float32."""
    with jax.enable_x64(True):
        yield from _at_equal_tolerance(quick)


def _steps(contender: Contender, work: Workload, mode: str) -> int:
    run = measure.runner(replace(contender, limit=100_000), work, mode, "solution")
    return int(measure.compiled(run, work.params, work.y0, RTOL).call()[1])


def _at_equal_tolerance(quick: bool) -> Iterator[dict[str, Any]]:
    """Step limits are cut to the steps that a forward solve has counted."""
    for axis, size, work, mode, contenders in series(quick):
        work = work.astype(np.float64)
        # One of each family. Only the adjoint's count is that of a tighter repeat.
        steps = {
            x.family: _steps(x, work, mode) for x in {x.family: x for x in contenders}.values()
        }
        counts = [steps[x.family] for x in contenders]
        runs = (
            measure.runner(x.fit_to(n), work, mode, "gradient") for x, n in zip(contenders, counts)
        )
        programs = [measure.compiled(run, work.params, work.y0, RTOL) for run in runs]
        seconds = measure.interleaved_seconds([x.call for x in programs], rounds=3)
        jax.clear_caches()
        for contender, program, count, took in zip(contenders, programs, counts, seconds):
            row = {"axis": axis, "size": size, "contender": contender.name, "steps": count}
            yield row | {"seconds": took, "memory_bytes": program.memory_bytes}
