"""The method: find each contender's loosest accurate tolerance, then time them all in turns."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from benchmarks.contenders import Contender
from benchmarks.workloads import WORKLOADS, Workload

LADDER = [10 ** (-rung / 2) for rung in range(2, 21)]  # half decades from 0.1 to 1e-10
TARGETS = {"float32": 1e-3, "float64": 1e-6}


@dataclass
class Compiled:
    function: Callable[..., Any]
    arguments: tuple = ()
    compile_seconds: float | None = None
    memory_bytes: int | None = None

    def call(self) -> Any:
        return jax.block_until_ready(self.function(*self.arguments))


def compiled(function: Callable[..., Any], *arguments: Any) -> Compiled:
    """Compile time counts tracing and lowering too. Memory is XLA's, beyond inputs and outputs."""
    arguments = jax.tree.map(jax.numpy.asarray, arguments)
    start = time.perf_counter()
    jitted = jax.jit(function)
    executable = jitted.lower(*arguments).compile()
    seconds = time.perf_counter() - start
    analysis: Any = executable.memory_analysis()
    # Called as users do. An executable that holds a callback has a slower way in.
    return Compiled(jitted, arguments, seconds, analysis.temp_size_in_bytes)


def interleaved_seconds(calls: list[Callable[[], Any]], rounds: int = 7) -> list[float]:
    """Median seconds a call. Contenders take turns, so that drift in the machine hits all alike."""

    def seconds(call: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    first = [seconds(call, 1) for call in calls]
    rough = [took if took > 1 else seconds(call, 1) for call, took in zip(calls, first)]
    samples: list[list[float]] = [[] for _ in calls]
    for turn in range(rounds):
        for call, took, own in zip(calls, rough, samples):
            if took * turn < 1.5:  # a slow contender needs fewer turns to be known slow
                own.append(seconds(call, max(1, int(0.03 / took))))
    return [statistics.median(own) for own in samples]


@functools.cache
def peak_gflops(precision: str, size: int = 2048) -> float:
    """Of one large matrix product."""
    with jax.enable_x64(precision == "float64"):
        product = compiled(lambda x: x @ x, np.ones((size, size), precision))
        return 2e-9 * size**3 / interleaved_seconds([product.call], rounds=3)[0]


def flat(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)


def relative_error(values: PyTree, reference: np.ndarray) -> float:
    return float(np.linalg.norm(flat(values) - reference) / np.linalg.norm(reference))


@functools.cache
def workload(name: str) -> Workload:
    with jax.enable_x64(False):
        return WORKLOADS[name]()


@dataclass
class Rung:
    rtol: float
    error: float
    steps: int


def climb(program_at: Callable[[float], Compiled], right: np.ndarray, target: float) -> list[Rung]:
    """Try each tolerance from the loosest, until the error is within the target.

    A solve may fail at any rung. A program that cannot be built is our mistake, and must not pass
    for a peer that missed the accuracy.
    """
    rungs = []
    for rtol in LADDER:
        if not target * 1e-4 <= rtol <= target * 1e3:
            continue
        program = program_at(rtol)
        try:
            values, steps, *_ = program.call()
        except (RuntimeError, ValueError):  # out of steps, or drifted; JAX raises either
            continue
        rungs.append(Rung(rtol, relative_error(values, right), int(steps)))
        if rungs[-1].error <= target:
            break
    return rungs


def runner(contender: Contender, work: Workload, mode: str, quantity: str) -> Callable[..., tuple]:
    """`(params, y0, rtol) -> (the gradient or the solution, steps, loss)`."""

    def run(params: PyTree, y0: PyTree, rtol: Any) -> tuple:
        if quantity == "solution":
            return *contender.forward(work, mode)(params, y0, rtol)[1], None
        (value, (_, steps)), gradient = contender.gradient(work, mode)(params, y0, rtol)
        return gradient, steps, value

    return run
