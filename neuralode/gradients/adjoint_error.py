"""The error of one step of the adjoint ODE, in the costate and in the parameter gradient.

Pulling a costate back through the method's error weights, in place of its solution weights, gives
the difference between the gradients of the method and of its embedded lower-order partner. Each
entry of that is judged against its own size, so neither the scale of the loss nor the units of a
state or a parameter matter. The only floors are set by rounding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralode.batch import Levels, along, select
from neuralode.gradients.backward import Pullback
from neuralode.gradients.method import Moving
from neuralode.problem import Problem
from neuralode.stepping.control import guard_weight, largest
from neuralode.stepping.sums import combine, total
from neuralode.stepping.tableau import Tableau

# The estimate is of the lower-order method, so it overstates the error; and among many entries some
# are near zero by chance. An array of n entries may exceed rtol by sqrt(n), within these bounds.
LEAST_SLACK, MOST_SLACK = 4.0, 30.0
# With more parameters than this, no one estimate is small by chance in all of them at once.
FEW_PARAMETERS = 1000
FORCED_GUARD = 3.0
ROUNDING_UNITS = 30


class Estimate(NamedTuple):
    """A sum over the stages that would vanish if the step were exact, and the size of its terms."""

    error: Array
    size: Array


class StepError(NamedTuple):
    ratio: Array  # per sample
    of_params: Any  # per copy of each parameter
    costate_size: Array


class Linearised(NamedTuple):
    """A step as the backward pass sees it."""

    end: Array
    h: Array
    state_size: Array  # how large the state is, or gets, in the step
    stages: Callable[[list[Array]], tuple[list[Array], list[Any]]]  # runs the transposed tableau
    pullbacks: list[Pullback]


def step_error(
    problem: Problem,
    tableau: Tableau,
    step: Linearised,
    points_bar: list[Array],
    gradient: Moving,
    peak: Array,
) -> StepError:
    """`points_bar` are the cotangents that enter the step, and `gradient` is that gathered so far."""
    moving = [(i, x) for i, x in enumerate(gradient) if x is not None]
    entries = sum(_entries(x, problem.batch.levels[i]) for i, x in moving)
    probe, forced = _probe(points_bar), problem.system.uses_time
    if tableau.implicit:
        # On stiff problems the estimate is of lower order than the error, and overstates it.
        loosened = jnp.maximum(problem.rtol, problem.rtol ** (2 / 3) / LEAST_SLACK)
        problem, probe = problem.replace(rtol=loosened), _slow_part(tableau, step, probe)

    assert tableau.error is not None
    sources = [(float(weight) * probe)[None] for weight in tableau.error]
    if entries <= FEW_PARAMETERS and tableau.guard is not None:
        guarded = guard_weight(problem, tableau) * probe * (FORCED_GUARD if forced else 1)
        sources = [jnp.stack([x[0], float(w) * guarded]) for x, w in zip(sources, tableau.guard)]
    to_costate, to_gradient = jax.vmap(step.stages)(sources)
    error_weight = float(np.abs(tableau.error).sum())

    def estimate(terms: list[Array]) -> Estimate:
        size = total([jnp.abs(term[0]) for term in terms]) / error_weight
        return Estimate(jnp.abs(total(terms)).max(axis=0), size)

    error, size = estimate(to_costate)
    if tableau.implicit:  # the next step damps the stiff part, but the last step has no next
        slow = _slow_part(tableau, step, total(to_costate)[0])
        error = select(step.end > step.h, slow, error)
    size += jnp.abs(probe)
    ratio = costate_error(problem, Estimate(error, size), peak)

    state_size = step.state_size + problem.atol / problem.rtol
    loss_scale = jnp.sum(jnp.maximum(peak, jnp.abs(probe)) * state_size, axis=1)
    clock_noise = jnp.where(step.h > 0, problem.eps * step.end / step.h, 0)
    of_params: list[Array | None] = [None] * len(gradient)
    for i, so_far in moving:
        of_param = estimate([terms[i] for terms in to_gradient])
        # Without forcing, all parameters act through the same motion, and vouch for each other.
        allowed = slack(_entries(so_far, problem.batch.levels[i]) if forced else entries)
        own = _parameter_error(problem, i, of_param, so_far, allowed, loss_scale, clock_noise)
        ratio = jnp.maximum(ratio, problem.batch.to_samples(own, problem.batch.levels[i]))
        of_params[i] = own
    return StepError(ratio, tuple(of_params), size)


def _slow_part(tableau: Tableau, step: Linearised, costate: Array) -> Array:
    """Damp the modes that decay within the step, by two solves with an implicit stage's matrix."""
    for _ in range(2):
        costate += step.pullbacks[1](float(tableau.a[1, 1]) * step.h[:, None] * costate)[0]
    return costate


def costate_error(problem: Problem, estimate: Estimate, peak: Array) -> Array:
    """Relative control, until a component has decayed to `atol` times its own `peak`."""
    rtol = jnp.maximum(problem.rtol * slack(peak.shape[1]), ROUNDING_UNITS * problem.eps)
    rounding = problem.eps * estimate.size.max(axis=1, keepdims=True)
    return largest(_ratio(estimate.error, rtol * (estimate.size + problem.atol * peak) + rounding))


def slack(entries: int) -> float:
    return min(max(entries**0.5, LEAST_SLACK), MOST_SLACK)


def _probe(points_bar: list[Array]) -> Array:
    """One costate that stands for all that enter the step. Uneven weights keep it from cancelling."""
    sizes = [jnp.abs(x) for x in points_bar]
    return jnp.copysign(combine(np.linspace(0, 1, len(sizes)) ** 0.3, sizes), total(points_bar[1:]))


def _parameter_error(
    problem: Problem,
    index: int,
    estimate: Estimate,
    so_far: Array,
    allowed: float,
    loss_scale: Array,
    clock_noise: Array,
) -> Array:
    """Control relative to the gradient gathered so far, for each copy of one parameter array.

    A gradient that cancels to zero is rounding noise of about `eps * loss_scale`. One that switches
    on abruptly cannot be located better than `clock_noise`, the rounding of time over the step.
    """
    batch, param, levels = problem.batch, problem.params[index], problem.batch.levels[index]
    loss_scale = along(batch.to_copies(loss_scale, levels, jnp.sum), param)
    clock_noise = along(batch.to_copies(clock_noise, levels, jnp.max), param)
    eps = max(problem.eps, float(jnp.finfo(param.dtype).eps))
    rtol = along(batch.to_copies(problem.rtol[:, 0], levels, jnp.min), param)
    rtol = jnp.maximum(rtol * allowed, ROUNDING_UNITS * eps)
    tolerance = rtol * jnp.abs(so_far) + (rtol + ROUNDING_UNITS * clock_noise) * estimate.size
    tolerance += problem.eps * loss_scale / jnp.maximum(1, jnp.abs(param))
    own_axes = tuple(range(sum(levels), param.ndim))
    return largest(_ratio(estimate.error, tolerance), own_axes).astype(problem.y0.dtype)


def _entries(param: Array, levels: Levels) -> int:
    return int(np.prod(param.shape[sum(levels) :]))


def _ratio(error: Array, tolerance: Array) -> Array:
    precision = jnp.finfo(tolerance.dtype)
    return jnp.abs(error) / (tolerance + precision.tiny / precision.eps)
