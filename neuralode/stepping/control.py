"""How large a step may be."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.problem import Problem
from neuralode.stepping.tableau import Tableau

SAFETY = 0.8
LEAST_FACTOR = 0.2
# A state far from zero that barely moves is held to its motion, not its size. Otherwise steps near
# an equilibrium grow until the state jitters at rtol * |y|, and gradients integrate that jitter.
MOTION_WEIGHT = 10
ROUNDING_UNITS = 100
GUARD_WEIGHT = 0.15


@dataclass(frozen=True)
class Adaptive:
    """Steps that keep the error ratio, the estimate over its tolerance, just under one."""

    error_power: int
    growth: float
    dtmax: Array | None = None

    def next_time(self, t: Array, h: Array, limit: Array) -> Array:
        if self.dtmax is not None:
            h = jnp.minimum(h, self.dtmax)
        # Equal steps up to the limit cost no more than full ones and a remnant, and err less.
        pieces = jnp.ceil((limit - t) / h)
        return jnp.where(pieces > 1, t + (limit - t) / pieces, limit)

    def next_size(self, planned: Array, taken: Array, error: Array) -> Array:
        factor = SAFETY * error ** (-1 / self.error_power)
        # Rounding can make a step longer than planned; a rejection must shrink the plan even so.
        size = jnp.minimum(taken, planned) * jnp.clip(factor, LEAST_FACTOR, self.growth)
        # A step that a limit cut short says little against the planned size.
        return jnp.where(error <= 1, jnp.maximum(size, planned * jnp.minimum(factor, 1)), size)


@dataclass(frozen=True)
class Fixed:
    """Steps to each multiple of `dt`. A step fails only by not being finite, and for good."""

    dt: Array

    def next_time(self, t: Array, h: Array, limit: Array) -> Array:
        rounding = 4 * jnp.finfo(t.dtype).eps
        t_next = (jnp.floor((t + rounding * jnp.abs(t)) / self.dt) + 1) * self.dt
        return jnp.where(t_next + rounding * jnp.abs(t_next) < limit, t_next, limit)

    def next_size(self, planned: Array, taken: Array, error: Array) -> Array:
        return jnp.where(error <= 1, planned, 0)


@dataclass(frozen=True)
class Retrace(Fixed):
    """Steps straight to each limit: a backward pass over the fixed steps of a forward one."""

    def next_time(self, t: Array, h: Array, limit: Array) -> Array:
        return limit


Control = Adaptive | Fixed


def control_for(problem: Problem, tableau: Tableau, growth: float) -> Control:
    if problem.dt is not None:
        return Fixed(problem.dt)
    return Adaptive(tableau.error_power, growth, problem.dtmax)


def largest(ratios: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """The maximum, with NaN counted as infinite."""
    return jnp.max(jnp.where(jnp.isnan(ratios), jnp.inf, ratios), axis, initial=0)


def guard_weight(problem: Problem, tableau: Tableau) -> Array:
    """The guard is of lower order than the main estimate. This makes them alike at `rtol`."""
    return GUARD_WEIGHT * problem.rtol ** (1 / tableau.error_power)


def state_error(
    problem: Problem, tableau: Tableau, estimate: Array, y: Array, y_new: Array, motion: Array
) -> Array:
    """The error ratio of a step. The worst component decides, so none hides among many."""
    size = jnp.maximum(jnp.abs(y), jnp.abs(y_new))
    rtol = _state_rtol(problem)
    # A step moves a freely changing state by about rtol ** (1 / power) of its size.
    weight = jnp.maximum(MOTION_WEIGHT, 2 * rtol ** (-1 / tableau.error_power))
    of_motion = rtol * weight * motion + ROUNDING_UNITS * problem.eps * size
    tolerance = problem.atol + jnp.minimum(rtol * size, of_motion)
    return largest(jnp.where(jnp.isfinite(y_new), jnp.abs(estimate) / tolerance, jnp.inf))


def _state_rtol(problem: Problem) -> Array:
    """Gradients magnify the state's error, so it is held below rtol. In a large state the worst of
    many components does that by itself; a small one needs a margin."""
    return problem.rtol * min(max(problem.y0.shape[1] ** 0.5 / 32, 0.1), 1)


def first_step(problem: Problem, tableau: Tableau, slope: Array) -> Array:
    """A guess from the time the state needs to change by its own size."""
    size = jnp.linalg.norm(problem.y0, axis=1) + problem.atol[:, 0]
    time_scale = jnp.fmin(size / jnp.linalg.norm(slope, axis=1), problem.end)
    # The slope at the start says nothing about forcing that is yet to come.
    boldness = 0.2 if problem.system.uses_time else 2.0
    guess = boldness * _state_rtol(problem)[:, 0] ** (1 / tableau.error_power)
    return guess * jnp.maximum(time_scale, 1e-4 * problem.end)
