"""Why a forward solve stopped early. None of this runs unless one did."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.problem import Problem
from neuralode.core.solution import Status
from neuralode.stepping.loop import Progress

POWER_ITERATIONS = 12


def diagnose(problem: Problem, progress: Progress, y: Array) -> Array:
    """Refine the loop's statuses by telling blow-up and stiffness from their symptoms."""
    failed = progress.status != Status.OK
    return jax.lax.cond(
        failed.any(), lambda: _refine(problem, progress, y), lambda: progress.status
    )


def _refine(problem: Problem, progress: Progress, y: Array) -> Array:
    status, size = progress.status, jnp.abs(y).max(axis=1)
    slope, rate = _slope_and_fastest_rate(problem, progress.t, y)

    # Near a singularity the state grows by a good part of itself even in the smallest step.
    growth = jnp.max(jnp.sign(y) * slope, axis=1) * problem.eps * progress.t
    exploded = (growth > 1e-4 * size) | (size > jnp.finfo(y.dtype).max ** 0.5)
    exploded &= size > 10 * jnp.abs(problem.y0).max(axis=1)
    stalled = (status == Status.STEP_UNDERFLOW) | (status == Status.NON_FINITE)
    # Accuracy keeps h * rate well below one; only stability holds it above.
    stiff = (status == Status.MAX_STEPS) & (progress.h * rate > 1.5) & (problem.dt is None)
    status = jnp.where(stiff, Status.STIFF, status)
    return jnp.where(stalled & exploded, Status.BLOW_UP, status).astype(jnp.int32)


def _slope_and_fastest_rate(problem: Problem, t: Array, y: Array) -> tuple[Array, Array]:
    """Power iteration on the Jacobian, by differences: the field need not be differentiable."""
    nudge = problem.eps**0.5 * (jnp.abs(y).max(axis=1, keepdims=True) + problem.atol)
    start = jnp.broadcast_to(jnp.cos(jnp.arange(y.shape[1], dtype=y.dtype)), y.shape)

    def iterate(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        slope, direction, _ = carry
        nudged = problem.slope(t, y + nudge * direction)  # the first round has no direction yet
        slope = jnp.where(i == 0, nudged, slope)
        change = jnp.where(i == 0, start, (nudged - slope) / nudge)
        rate = jnp.abs(change).max(axis=1)
        return slope, change / rate[:, None], rate

    zero = jnp.zeros_like(y)
    slope, _, rate = jax.lax.fori_loop(0, POWER_ITERATIONS, iterate, (zero, zero, zero[:, 0]))
    return slope, rate
