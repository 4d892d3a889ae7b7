"""Time at equal accuracy: of value and gradient, and of the forward solve alone."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import pandas as pd

from benchmarks import measure
from benchmarks.contenders import DIFFRAX, ODEINT, OUR_BACKSOLVE, OURS, Contender
from benchmarks.measure import Compiled, Rung
from benchmarks.workloads import Workload

KEYS = ["workload", "mode", "precision"]


def at_equal_accuracy(
    name: str, mode: str, precision: str, quantity: str, contenders: list[Contender]
) -> list[dict[str, Any]]:
    """One row a contender. One that never reaches the target has no time."""
    right, target = (
        measure.reference(name, mode)[quantity == "gradient"],
        measure.TARGETS[precision],
    )
    with jax.enable_x64(precision == "float64"):
        work = measure.workload(name).astype(precision)
        entries = list(_jax_entries(contenders, work, mode, quantity, right, target))
        if quantity == "gradient" and importlib.util.find_spec("torchdiffeq"):
            from benchmarks.torch_peers import torch_entries

            entries += torch_entries(work, mode, right, target)
        ready = {row[0]: row[3] for row in entries if row[3] is not None}
        seconds = dict(zip(ready, measure.interleaved_seconds([x.call for x in ready.values()])))
    rows = []
    for label, family, rung, program in entries:
        row = dict(zip(KEYS, (name, mode, precision)), contender=label, family=family)
        if rung is not None and program is not None:
            row |= vars(rung) | {"seconds": seconds[label]}
            row |= {
                "compile_seconds": program.compile_seconds,
                "memory_bytes": program.memory_bytes,
            }
        rows.append(row)
    return rows


def _jax_entries(
    contenders: list[Contender], work: Workload, mode: str, quantity: str, right: Any, target: float
) -> Iterator[tuple[str, str, Rung | None, Compiled | None]]:
    def build(contender: Contender, rtol: float) -> Compiled:
        run = measure.runner(contender, work, mode, quantity)
        return measure.compiled(lambda params, y0: run(params, y0, rtol), work.params, work.y0)

    @functools.cache
    def loosest(solver: Callable, traceable: bool) -> Rung | None:
        """Shared by the settings of one solver: a step limit does not change the result."""
        contender = Contender("", "", solver)
        if traceable:
            run = jax.jit(measure.runner(contender, work, mode, quantity))
            rungs = measure.climb(lambda rtol: run(work.params, work.y0, rtol)[:2], right, target)
        else:
            rungs = measure.climb(lambda rtol: build(contender, rtol).call()[:2], right, target)
        return rungs[-1] if rungs and rungs[-1].error <= target else None

    for contender in contenders:
        rung = loosest(contender.solver, contender is not ODEINT)
        program = None if rung is None else build(contender.fit_to(rung.steps), rung.rtol)
        if rung is not None and program is not None:
            rung = replace(rung, error=measure.relative_error(program.call()[0], right))
        yield contender.name, contender.family, rung, program


def gradient_rows(name: str, mode: str, precision: str, adjoints: bool) -> list[dict[str, Any]]:
    contenders = [OURS, OUR_BACKSOLVE, *DIFFRAX, ODEINT]
    if not adjoints:
        contenders = [x for x in contenders if x is OURS or x.fitted]
    return at_equal_accuracy(name, mode, precision, "gradient", contenders)


def forward_rows(name: str, mode: str, precision: str) -> list[dict[str, Any]]:
    contenders = [OURS, *(x for x in DIFFRAX if x.fitted)]
    return at_equal_accuracy(name, mode, precision, "solution", contenders)


def ratios(rows: pd.DataFrame) -> pd.DataFrame:
    """Per workload, the best peer's figure over ours: above one, we are ahead."""

    def of(group: pd.DataFrame) -> pd.Series:
        peers = group[~group.family.str.startswith("our")].dropna(subset="seconds")
        ours = group[group.family == "ours"].iloc[0]
        best = peers.loc[peers.seconds.idxmin()] if len(peers) else ours * float("nan")
        diffrax = peers[peers.family == "backprop"]
        adjoint = peers[peers.family == "adjoint ODE"].seconds.min()
        return pd.Series(
            {
                "ours ms": 1e3 * ours.seconds,
                "error": ours.error,
                "best peer": best.contender,
                "peer ms": 1e3 * best.seconds,
                "peer error": best.error,
                "speed": best.seconds / ours.seconds,
                "over adjoints": adjoint / ours.seconds,
                "backsolve": adjoint / group[group.family == "our backsolve"].seconds.min(),
                "compile": diffrax.compile_seconds.min() / ours.compile_seconds,
                "memory": diffrax.memory_bytes.min() / ours.memory_bytes,
            }
        )

    return rows.groupby(KEYS, sort=False).apply(of).reset_index().dropna(axis=1, how="all")
