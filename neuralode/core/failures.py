"""What leaves compiled code: errors that name cause, time and sample, and counts of work."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator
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
    "steps, try a smaller dt. If it only turns very sharply, use float64",
    Status.NON_FINITE: "the field returned NaN or infinity. Look for a log, root or division at "
    "the edge of its domain, and for NaN in y0 or the parameters",
    Status.STEP_UNDERFLOW: "the step size underflowed. Declare any discontinuity here with jumps= "
    "or event=, or use float64. A field that draws new random numbers at each call also ends here",
    Status.STIFF: "the problem is probably stiff: stability kept the steps tiny until max_steps="
    "{max_steps} ran out. Try solver='kvaerno5' (if that is in use, with jacobian='dense'), or "
    "raise max_steps",
    Status.MAX_STEPS: "max_steps={max_steps} ran out. Raise it, or loosen rtol and atol",
    Status.DRIFT: "this gradient method could not rebuild the state: solved backwards, it drifts "
    "from the forward solution. Use gradient='adjoint', the default",
    Status.EVENTS_PILE_UP: "events pile up without end. Stop or change the model before the time "
    "between them vanishes, for instance with a second event at a smallest speed",
    Status.UNSTABLE: "the reversible scheme has become unstable, as it does where the dynamics "
    "contract. Use gradient='adjoint', the default",
    Status.INACCURATE: "accuracy was lost here, because the flow magnifies errors by more than the "
    "precision, or max_steps={max_steps}, can make up for. Use float64, or differentiate through "
    "shorter segments. error_control='local' returns the gradient unchecked",
    Status.SLIDING: "the field sticks to one of its switches, as with dry friction: both sides "
    "point at it. Smooth the switch, for instance with tanh, or handle sticking with an Event",
    Status.COARSE_TIME: "the times are too far from zero for their precision, which is too coarse "
    "for this span and field. Count time from the start, or use float64",
}
BACKWARD_ADVICE = ADVICE | {
    Status.NON_FINITE: "the gradient became NaN or infinite. Look for a point where the field has "
    "no derivative, such as a root or norm at zero",
    Status.MAX_STEPS: "the adjoint ODE took twice max_steps={max_steps} without finishing, so it "
    "is probably stiff where the solution is not. Try solver='kvaerno5', or raise max_steps",
}


def failure_reason(error: BaseException) -> str:
    """The one line that says why a solve failed, also when JAX has wrapped the error."""
    return _our_reason(error) or (str(error).strip() or type(error).__name__).splitlines()[0]


def _our_reason(error: BaseException) -> str | None:
    ours = re.findall(r"SolveError: (The .*? failed[^\n]*)", f"{type(error).__name__}: {error}")
    return ours[-1] if ours else None


@contextlib.contextmanager
def unwrap_failures() -> Iterator[None]:
    """Within this block a failed solve raises `SolveError`, whatever JAX has wrapped it in.

    JAX runs ahead of Python, so the block must also wait for the result, as `float(loss)` does.
    """
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if isinstance(error, SolveError) or (reason := _our_reason(error)) is None:
            raise
        raise SolveError(reason) from None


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
) -> None:
    """Raise for the first failed sample. The arrays have the batch's shape, in the user's time."""
    failed = np.argwhere(np.asarray(status) != Status.OK)
    if not len(failed):
        return
    index = tuple(int(i) for i in failed[0])
    cause = Status(int(status[index]))
    if cause == Status.BAD_TIMES:
        not_in_ts = "jumps holds a NaN, or grid does not run from ts[0] to ts[-1]"
        advice = misplaced_time(np.asarray(ts[index])) or not_in_ts
    else:
        advice = (ADVICE if phase == "forward" else BACKWARD_ADVICE)[cause]
    sample = f" in sample {index[0] if len(index) == 1 else index}" if index else ""
    others = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
    time = ts[index][0] if cause == Status.COARSE_TIME else t[index]
    raise SolveError(
        f"The {phase} pass failed{sample}{others} at t = {float(time):.8g}: "
        f"{advice.format(max_steps=max_steps)}."
    )


def report(phase: str, problem: Problem, settings: Settings, outcome: Outcome) -> Array:
    """Tell the monitor of a pass, and raise if it failed.

    Returns the samples that should have raised. Results must depend on that, or the check is
    optimised away; and they must be spoilt by it, since JAX may lose an error from a callback.
    """
    if settings.monitor is not None:
        counts = (outcome.steps, outcome.rejected, outcome.evaluations)
        tell = functools.partial(_tell, settings, phase, LAST_BACKEND.get())
        jax.debug.callback(tell, *counts, problem.end)
    failed = outcome.status != Status.OK
    if not settings.throw:
        return jnp.zeros_like(failed)
    facts = (
        outcome.status,
        problem.user_time(outcome.t),
        problem.origin[:, None] + problem.direction[:, None] * problem.ts,
    )
    check = functools.partial(raise_failure, phase, settings.max_steps)
    unflatten = problem.batch.unflatten
    return raise_if(unflatten(failed), check, *map(unflatten, facts)).ravel()


def raise_if(failed: Array, check: Callable[..., None], *facts: Array) -> Array:
    """`failed` itself. If any of it holds, `check(*facts)` first raises on the host."""
    logging.getLogger(jax.pure_callback.__module__).addFilter(_not_ours)

    def on_host(failed: np.ndarray, *facts: np.ndarray) -> np.ndarray:
        if np.any(failed):
            check(*map(np.asarray, facts))
        return np.asarray(failed)

    def call() -> Array:
        fixed = jax.lax.stop_gradient(facts)
        return failed | jax.pure_callback(
            on_host, failed, failed, *fixed, vmap_method="broadcast_all"
        )

    return jax.lax.cond(failed.any(), call, lambda: failed)


def _not_ours(record: logging.LogRecord) -> bool:
    """JAX logs a traceback for every error in a callback, even one that is then caught."""
    return not (record.exc_info and isinstance(record.exc_info[1], SolveError))


def _tell(settings: Settings, phase: str, backend: str, *arrays: np.ndarray) -> None:
    *counts, spans = map(np.asarray, arrays)
    steps, rejected, evaluations = (int(count.sum()) for count in counts)
    assert settings.monitor is not None
    span = float(spans.max())
    settings.monitor(Work(phase, spans.size, steps, rejected, evaluations, span, backend))
