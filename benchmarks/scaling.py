"""Memory, time and error against steps, saves, batch size and parameter count."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from benchmarks import measure
from benchmarks.contenders import DIFFRAX, LEAN, OUR_BACKPROP, OUR_BACKSOLVE, OURS, Contender
from benchmarks.workloads import Workload, long_span, network

PEERS = [DIFFRAX[0], LEAN]
RTOL, TIGHT = 1e-4, 1e-10  # of the contenders, and of the reference
MOST_STEPS = 200_000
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
        for axis, size, work, mode, contenders in series(quick):
            for row in _at_equal_tolerance(contenders, work.astype(np.float64), mode):
                yield {"axis": axis, "size": size} | row


def _at_equal_tolerance(
    contenders: list[Contender], work: Workload, mode: str
) -> Iterator[dict[str, Any]]:
    """Step limits are cut to the steps that a forward solve has counted."""

    def program(contender: Contender, quantity: str, rtol: float = RTOL) -> measure.Compiled:
        run = measure.runner(contender, work, mode, quantity)
        return measure.compiled(run, work.params, work.y0, rtol)

    right = measure.flat(program(replace(LEAN, limit=MOST_STEPS), "gradient", TIGHT).call()[0])
    steps: dict[str, int] = {}  # the members of a family take the same
    for x in contenders:
        if x.family not in steps:
            steps[x.family] = int(program(replace(x, limit=MOST_STEPS), "solution").call()[1])
    programs = [program(x.fit_to(steps[x.family]), "gradient") for x in contenders]
    seconds = measure.interleaved_seconds([x.call for x in programs], rounds=3)
    for contender, timed, took in zip(contenders, programs, seconds):
        yield {
            "contender": contender.name,
            "steps": steps[contender.family],
            "error": measure.relative_error(timed.call()[0], right),
            "seconds": took,
            "memory_bytes": timed.memory_bytes,
        }
    jax.clear_caches()
