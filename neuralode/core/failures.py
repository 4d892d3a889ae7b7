"""What leaves compiled code: errors that name cause, time and sample, and counts of work."""

import functools
import logging
import re
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.core.solution import SolveError, Status, Work

# The engine of the pass that was traced last, which is the one that `report` is called for.
LAST_BACKEND = ContextVar("backend", default="xla")

ADVICE = {
    Status.BLOW_UP: "the solution blows up. Shorten the time span or bound the field; with fixed "
    "steps, try a smaller dt",
    Status.NON_FINITE: "the field returned NaN or infinity. Look for a log, root or division at "
    "the edge of its domain, and for NaN in y0 or the parameters",
    Status.STEP_UNDERFLOW: "the step size underflowed. Declare any discontinuity here with jumps= "
    "or event=, or use float64",
    Status.STIFF: "the problem is probably stiff: stability kept the steps tiny until max_steps="
    "{max_steps} ran out. Try solver='kvaerno5', or raise max_steps",
    Status.MAX_STEPS: "max_steps={max_steps} ran out. Raise it, or loosen rtol and atol",
    Status.DRIFT: "this gradient method could not rebuild the state: solved backwards, it drifts "
    "from the forward solution. Use gradient='adjoint', the default",
    Status.EVENTS_PILE_UP: "events pile up without end. Stop or change the model before the time "
    "between them vanishes, for instance with a second event at a smallest speed",
    Status.UNSTABLE: "the reversible scheme has become unstable, as it does where the dynamics "
    "contract. Use gradient='adjoint', the default",
}
BACKWARD_ADVICE = ADVICE | {
    Status.NON_FINITE: "the gradient became NaN or infinite. Look for a point where the field has "
    "no derivative, such as a root or norm at zero",
    Status.MAX_STEPS: "the adjoint ODE took twice max_steps={max_steps} without finishing, so it "
    "is probably stiff where the solution is not. Try solver='kvaerno5', or raise max_steps",
}


def failure_reason(error: BaseException) -> str:
    """The one line that says why a solve failed, also when JAX has wrapped the error."""
    ours = re.findall(r"The (?:forward|backward) pass failed[^\n]*", str(error))
    return ours[-1] if ours else (str(error).strip() or type(error).__name__).splitlines()[0]


def misplaced_time(ts: np.ndarray) -> str | None:
    """What is wrong with a row of times, if anything."""
    if not np.isfinite(ts).all():
        position = int(np.argmin(np.isfinite(ts)))
        return f"ts[{position}] is {ts[position]}, but every time must be finite"
    signs = np.sign(np.diff(ts))
    turns: Any = np.flatnonzero(signs * signs[np.argmax(signs != 0)] < 0) if signs.size else []
    if len(turns):
        position = turns[0] + 1
        return (
            f"ts[{position}] = {ts[position]:g} turns back after ts[{position - 1}] = "
            f"{ts[position - 1]:g}, but times must run in one direction"
        )
    return None


def raise_failure(
    phase: str, max_steps: int, status: np.ndarray, t: np.ndarray, ts: np.ndarray
) -> np.ndarray:
    """Raise for the first failed sample. The arrays have the batch's shape, in the user's time."""
    failed = np.argwhere(np.asarray(status) != Status.OK)
    if not len(failed):
        return np.zeros(np.shape(status), bool)
    index = tuple(int(i) for i in failed[0])
    cause = Status(int(status[index]))
    if cause == Status.BAD_TIMES:
        advice = misplaced_time(np.asarray(ts[index])) or "jumps holds a NaN"
    else:
        advice = (ADVICE if phase == "forward" else BACKWARD_ADVICE)[cause]
    sample = f" in sample {index[0] if len(index) == 1 else index}" if index else ""
    others = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
    raise SolveError(
        f"The {phase} pass failed{sample}{others} at t = {float(t[index]):.8g}: "
        f"{advice.format(max_steps=max_steps)}."
    )


def report(
    phase: str, problem: Problem, settings: Settings, outcome: Outcome, evaluations: Array
) -> Array:
    """Tell the monitor of a pass, and raise if it failed.

    Returns False for each sample. Results must depend on that, or the check is optimised away.
    """
    if settings.monitor is not None:
        counts = (outcome.steps, outcome.rejected, evaluations)
        tell = functools.partial(_tell, settings, phase, LAST_BACKEND.get())
        jax.debug.callback(tell, *counts, problem.end)
    nothing = jnp.zeros(outcome.status.shape, bool)
    if not settings.throw:
        return nothing

    logging.getLogger(jax.pure_callback.__module__).addFilter(_not_ours)

    def on_host() -> Array:
        facts = (outcome.status, problem.user_time(outcome.t), problem.user_time(problem.ts))
        return jax.pure_callback(
            functools.partial(raise_failure, phase, settings.max_steps),
            problem.batch.unflatten(nothing),
            *map(problem.batch.unflatten, facts),
            vmap_method="broadcast_all",
        ).ravel()

    return jax.lax.cond((outcome.status != Status.OK).any(), on_host, lambda: nothing)


def _not_ours(record: logging.LogRecord) -> bool:
    """JAX logs a traceback for every error in a callback, even one that is then caught."""
    return not (record.exc_info and isinstance(record.exc_info[1], SolveError))


def _tell(settings: Settings, phase: str, backend: str, *arrays: np.ndarray) -> None:
    *counts, spans = map(np.asarray, arrays)
    steps, rejected, evaluations = (int(count.sum()) for count in counts)
    assert settings.monitor is not None
    span = float(spans.max())
    settings.monitor(Work(phase, spans.size, steps, rejected, evaluations, span, backend))
