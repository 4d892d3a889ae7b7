"""Time at equal accuracy: of value and gradient, and of the forward solve alone."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from benchmarks import measure
from benchmarks.contenders import (
    DIFFRAX,
    LEAN,
    ODEINT,
    OUR_BACKPROP,
    OUR_BACKSOLVE,
    OURS,
    SPLIT,
    Contender,
)
from benchmarks.measure import Compiled
from benchmarks.race import Entrant, Referee
from benchmarks.workloads import Workload

RATIOS = ["speed", "unsplit", "our backprop", "over adjoints", "backsolve", "compile", "memory"]
KEYS = ["workload", "mode", "precision"]
REFERENCE_STEPS = 99_999
PARTS = min(os.cpu_count() or 1, 4)
THREADS = ThreadPoolExecutor(PARTS)


def reference(
    referee: Referee,
    name: str,
    solver: Contender,
    work: Workload,
    mode: str,
    quantity: str,
    rtol: float = 1e-10,
) -> np.ndarray:
    """In float64. The peers' own errors confirm it.

    It has a step limit of its own, so that no contender finds its code already traced.
    """
    solver = replace(solver, limit=REFERENCE_STEPS)
    with jax.enable_x64(True):
        work = work.astype(np.float64)
        run = jax.jit(measure.runner(solver, work, mode, quantity))
        inputs = work.params, work.y0, work.ts, work.data
        title = f"{name} {mode} {quantity}"
        return referee.reference(title, inputs, lambda: run(work.params, work.y0, rtol)[0])


def entrants(
    contenders: list[Contender], work: Workload, mode: str, quantity: str
) -> list[Entrant]:
    """The settings of one solver share a search: a step limit does not change the result."""
    at = functools.cache(lambda contender: _at_tolerance(contender, work, mode, quantity))

    def program(contender: Contender, rtol: float, steps: int | None) -> Compiled:
        plain = replace(contender, name="", fitted=False)
        return at(contender.fit_to(steps) if steps and contender.fitted else plain)(rtol)

    first = {x.solver: x.name for x in reversed(contenders)}
    return [
        Entrant(x.name, x.family, functools.partial(program, x), x.like or first[x.solver])
        for x in contenders
    ]


def at_equal_accuracy(
    referee: Referee, key: tuple[str, str, str], quantity: str, contenders: list[Contender]
) -> list[dict[str, Any]]:
    name, mode, precision = key
    right = reference(referee, name, OURS, measure.workload(name), mode, quantity)
    with jax.enable_x64(precision == "float64"):
        work = measure.workload(name).astype(precision)
        field = entrants(contenders, work, mode, quantity)
        if quantity == "gradient" and importlib.util.find_spec("torchdiffeq"):
            from benchmarks.torch_peers import torch_entrants

            field += torch_entrants(work, mode)
        rows = referee.race(" ".join([*key, quantity]), field, right, measure.TARGETS[precision])
    if quantity == "gradient" and work.flops and "seconds" in (ours := rows[0]):
        # Six stages a step, evaluated twice; and seven pulled back, at double cost.
        ours["gflops"] = 26e-9 * ours["steps"] * work.flops * work.samples / ours["seconds"]
        ours["of_peak"] = ours["gflops"] / measure.peak_gflops(precision)
    return [dict(zip(KEYS, key)) | row for row in rows]


def _at_tolerance(
    contender: Contender, work: Workload, mode: str, quantity: str
) -> Callable[[float], Compiled]:
    """The tolerance is an argument of the compiled program, unless it has to be fixed."""
    if contender.split:
        return _split(contender, work)
    run = measure.runner(contender, work, mode, quantity)
    if contender.fixed_rtol:
        return functools.cache(
            lambda rtol: measure.compiled(lambda *x: run(*x, rtol), work.params, work.y0)
        )
    program = measure.compiled(run, work.params, work.y0, 1e-3)
    return lambda rtol: replace(program, arguments=(work.params, work.y0, jax.numpy.asarray(rtol)))


def _split(contender: Contender, work: Workload) -> Callable[[float], Compiled]:
    """Equal parts of the batch, each on a thread. diffrax has no gradient under `shard_map`."""

    def run(params: Any, y0: Any, ts: Any, data: tuple, rtol: Any) -> tuple:
        own = replace(work, ts=ts, data=data)
        return measure.runner(contender, own, "per-sample", "gradient")(params, y0, rtol)

    def part(i: int) -> tuple:
        y0, data = jax.tree.map(lambda x: x[i::PARTS], (work.y0, work.data))
        return work.params, y0, work.ts[i::PARTS] if work.ts.ndim == 2 else work.ts, data

    parts = [part(i) for i in range(PARTS)]
    program = measure.compiled(run, *parts[0], 1e-3)

    def on_thread(own: tuple, rtol: Any) -> tuple:
        with jax.enable_x64(work.ts.dtype == np.float64):  # each thread has its own setting
            return jax.device_get(program.function(*own, rtol))

    def together(rtol: Any) -> tuple:
        results = THREADS.map(lambda own: on_thread(own, rtol), parts)
        gradients, steps, _ = zip(*results)
        return jax.tree.map(lambda *x: sum(x) / PARTS, *gradients), max(steps)

    return lambda rtol: replace(program, function=together, arguments=(jax.numpy.asarray(rtol),))


def work_precision_rows(referee: Referee, key: tuple[str, str, str]) -> Iterator[dict[str, Any]]:
    name, mode, precision = key
    right = reference(referee, name, OURS, measure.workload(name), mode, "gradient")
    with jax.enable_x64(precision == "float64"):
        work, programs = measure.workload(name).astype(precision), []
        for contender in (OURS, DIFFRAX[0].fit_to(255)):
            at = _at_tolerance(contender, work, mode, "gradient")
            ladder = measure.LADDER[: 14 if precision == "float64" else 10 : 2]
            programs += [(contender.name, rtol, at(rtol)) for rtol in ladder]
        seconds = measure.interleaved_seconds([x.call for *_, x in programs], rounds=3)
        errors = [measure.relative_error(x.call()[0], right) for *_, x in programs]
    for (label, rtol, _), took, error in zip(programs, seconds, errors):
        yield {"workload": name, "contender": label, "rtol": rtol, "error": error, "seconds": took}


def gradient_rows(
    referee: Referee, key: tuple[str, str, str], adjoints: bool
) -> list[dict[str, Any]]:
    work, per_sample = measure.workload(key[0]), key[1] == "per-sample"
    contenders = [OURS, OUR_BACKPROP, OUR_BACKSOLVE, *DIFFRAX, LEAN, ODEINT]
    if per_sample and jax.default_backend() == "cpu" and PARTS > 1 and work.samples % PARTS == 0:
        contenders += SPLIT
    # Under vmap their adjoints hold a gradient for each sample and stage, and take many seconds.
    too_large = per_sample and work.samples * len(measure.flat(work.params)) > 1e6
    may_win = len(measure.flat(work.params)) < 200
    wanted = adjoints and (key[1:] == ("shared", "float32") or referee.all_peers)
    if too_large or work.data or not (wanted or may_win):  # nor can they close over data
        contenders = [x for x in contenders if x.family not in ("our backsolve", "adjoint ODE")]
    return at_equal_accuracy(referee, key, "gradient", contenders)


def forward_rows(referee: Referee, key: tuple[str, str, str]) -> list[dict[str, Any]]:
    return at_equal_accuracy(referee, key, "solution", [OURS, *(x for x in DIFFRAX if x.fitted)])


def ratios(rows: pd.DataFrame) -> pd.DataFrame:
    """Per workload, the best peer's figure over ours: above one, we are ahead."""

    def of(group: pd.DataFrame) -> pd.Series:
        others = group[~group.family.str.startswith("our")]
        peers, split = others.dropna(subset="seconds"), others.contender.str.endswith("split")
        ours = group[group.family == "ours"].sort_values("seconds").iloc[0]
        best = peers.loc[peers.seconds.idxmin()] if len(peers) else ours.map(lambda _: np.nan)
        diffrax = others[(others.family == "backprop") & ~split]
        adjoint = peers[peers.family == "adjoint ODE"].seconds.min()
        return pd.Series(
            {
                "ours ms": 1e3 * ours.seconds,
                "error": ours.error,
                "GFLOP/s": ours.get("gflops"),
                "of peak": ours.get("of_peak"),
                "best peer": best.contender,
                "peer ms": 1e3 * best.seconds,
                "peer error": best.error,
                "speed": best.seconds / ours.seconds,
                "unsplit": others[~split].seconds.min() / ours.seconds if split.any() else None,
                "our backprop": group[group.family == "our backprop"].seconds.min() / ours.seconds,
                "over adjoints": adjoint / ours.seconds,
                "backsolve": adjoint / group[group.family == "our backsolve"].seconds.min(),
                "compile": diffrax.compile_seconds.min() / ours.compile_seconds,
                "memory": diffrax.memory_bytes.min() / ours.memory_bytes,
            }
        )

    return rows.groupby(KEYS, sort=False).apply(of).reset_index().dropna(axis=1, how="all")
