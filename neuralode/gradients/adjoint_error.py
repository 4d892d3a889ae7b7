"""Error ratios for the costate and the parameter gradient.

Each entry is judged against its own size, so neither the scale of the loss nor the units of a state
or a parameter matter. The only floors are set by rounding.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from neuralode.batch import Levels, along
from neuralode.problem import Problem, Settings
from neuralode.stepping.control import largest

# Among many entries, some are near zero by chance. So that they do not dictate the step, an array
# of n entries may exceed rtol in its worst one by sqrt(n), up to this factor.
MOST_SLACK = 30.0
ROUNDING_UNITS = 30


class Estimate(NamedTuple):
    """A sum over the stages that would vanish if the step were exact, and the size of its terms."""

    error: Array
    size: Array


def slack(entries: int) -> float:
    return min(max(entries, 1) ** 0.5, MOST_SLACK)


def _rtol(problem: Problem, settings: Settings, entries: int) -> float:
    return max(settings.rtol * slack(entries), ROUNDING_UNITS * problem.eps)


def _ratio(error: Array, tolerance: Array) -> Array:
    return jnp.abs(error) / (
        tolerance + jnp.finfo(tolerance.dtype).tiny / jnp.finfo(tolerance.dtype).eps
    )


def costate_error(problem: Problem, settings: Settings, estimate: Estimate, peak: Array) -> Array:
    """Relative control, until a component has decayed to `atol` times its own `peak`."""
    rtol = _rtol(problem, settings, peak.shape[1])
    rounding = problem.eps * estimate.size.max(axis=1, keepdims=True)
    return largest(_ratio(estimate.error, rtol * (estimate.size + settings.atol * peak) + rounding))


def parameter_error(
    problem: Problem,
    settings: Settings,
    estimate: Estimate,
    gradient: Array,
    param: Array,
    levels: Levels,
    loss_scale: Array,
    clock_noise: Array,
) -> Array:
    """Control relative to the gradient gathered so far, for each copy of one parameter array.

    A gradient that cancels to zero is rounding noise of about `eps * loss_scale`. One that switches
    on abruptly cannot be located better than `clock_noise`, the rounding of time over the step.
    """
    batch, own_axes = problem.batch, tuple(range(sum(levels), param.ndim))
    loss_scale = along(batch.to_copies(loss_scale, levels, jnp.sum), param)
    clock_noise = along(batch.to_copies(clock_noise, levels, jnp.max), param)
    rtol = _rtol(problem, settings, param.size // loss_scale.size)
    eps = max(problem.eps, float(jnp.finfo(param.dtype).eps))
    rtol = max(rtol, ROUNDING_UNITS * eps)
    tolerance = rtol * jnp.abs(gradient) + (rtol + ROUNDING_UNITS * clock_noise) * estimate.size
    tolerance += problem.eps * loss_scale / jnp.maximum(1, jnp.abs(param))
    return largest(_ratio(estimate.error, tolerance), own_axes).astype(problem.y0.dtype)
