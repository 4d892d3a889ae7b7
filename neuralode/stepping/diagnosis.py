"""Why a forward solve cannot start, or why it stopped early."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.problem import Problem
from neuralode.core.solution import Status
from neuralode.stepping.krylov import spectral_radius
from neuralode.stepping.loop import Progress
from neuralode.stepping.surfaces.crossings import NODES

POWER_ITERATIONS = 12
GRID_ROUNDING = 1e-6  # by which its ends may miss those of the span, as after a sum in float32
FINE_TIME = 1e-5  # a rounding of the time that is this part of the span can do no harm
TIME_JITTER = 10  # in rtol: by how much one rounding of the time may change a slope


def are_times_in_order(problem: Problem) -> Array:
    ordered = jnp.all(jnp.diff(problem.ts) >= 0, axis=1) & jnp.isfinite(problem.end)
    if problem.grid is not None:
        ordered &= spans(problem.grid, problem.origin, problem.end)
    return ordered & ~jnp.isnan(problem.jumps).any(axis=1)


def spans(grid: Any, origin: Any, end: Any) -> Any:
    """Whether a grid on the clock, of NumPy or JAX, runs forwards and over the whole span."""
    slack = GRID_ROUNDING * (abs(origin) + end)
    forwards = (grid[..., 1:] >= grid[..., :-1]).all(axis=-1)
    return (forwards & (grid[..., 0] <= slack) & (grid[..., -1] >= end - slack)) | (end == 0)


def is_time_too_coarse(problem: Problem) -> Array:
    """Whether times far from zero have lost digits that matter, on the way in or in the field."""
    lost = jnp.isnan(problem.final)
    if not problem.system.far_from_zero:
        return lost
    problem = jax.lax.stop_gradient(problem)
    rounding = problem.eps * jnp.abs(problem.origin)
    suspect = rounding > FINE_TIME * problem.end

    def jitters() -> Array:
        times = jnp.asarray(NODES[:-1, None], rounding.dtype) * problem.end
        slopes = jax.vmap(problem.slope, (0, None))(
            jnp.concatenate([times, times + rounding]), problem.y0
        )
        now, later = jnp.split(slopes, 2)
        rtol = jnp.maximum(problem.rtol / problem.tightening, 100 * problem.eps)
        changed = jnp.abs(later - now) > TIME_JITTER * rtol * jnp.abs(slopes).max(axis=0)
        return suspect & (changed.sum(axis=0) > 2).any(axis=1)  # one or two may be its jumps

    return lost | jax.lax.cond(suspect.any(), jitters, lambda: suspect)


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
    """By differences: the field need not be differentiable."""
    slope = problem.slope(t, y)
    nudge = problem.eps**0.5 * jnp.maximum(jnp.abs(y), jnp.abs(problem.y0))

    def jacobian(direction: Array) -> Array:
        return jnp.where(nudge > 0, (problem.slope(t, y + nudge * direction) - slope) / nudge, 0)

    return slope, spectral_radius(jacobian, y, POWER_ITERATIONS)
