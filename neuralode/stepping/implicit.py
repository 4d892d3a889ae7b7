"""The stages of a diagonally implicit method: `k = f(t, base + weight * k)`, solved for `k`."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import Problem
from neuralode.stepping.control import largest
from neuralode.stepping.tolerance import floor

MOST_ITERATIONS = 12  # a shorter step is cheaper than more
NEWTON_TOLERANCE = 1e-3  # as a part of the step's own tolerance
MOST_STATES = 4096  # the Jacobian is dense
ROUNDING_UNITS = 10  # below this many roundings, Newton's updates are noise


def newton_inverse(problem: Problem, t: Array, y: Array, weight: Array) -> Array:
    """The inverse of `I - weight * df/dy` for each sample."""
    identity, slope = jnp.eye(y.shape[1], dtype=y.dtype), functools.partial(problem.slope, t)
    units = identity[:, None] + jnp.zeros_like(y)
    if problem.system.reverse_only:
        jacobian = jax.vmap(jax.vjp(slope, y)[1], out_axes=1)(units)[0]
    else:
        jacobian = jax.vmap(lambda unit: jax.jvp(slope, (y,), (unit,))[1], out_axes=2)(units)
    scale = jax.lax.stop_gradient(balancing(jacobian))
    ratios = scale[:, None, :] / scale[:, :, None]
    return jnp.linalg.inv(identity - weight[..., None] * jacobian * ratios) / ratios


def balancing(matrix: Array) -> Array:
    """Sizes for the components in which rows and columns of `matrix` weigh alike (Osborne 1960).
    Pivoting then does not depend on the state's units."""
    size = jnp.abs(matrix) * (1 - jnp.eye(matrix.shape[-1], dtype=matrix.dtype))

    def sweep(_: int, scale: Array) -> Array:
        scaled = size * (scale[..., None, :] / scale[..., :, None])
        rows, columns = scaled.max(axis=-1), scaled.max(axis=-2)
        return scale * jnp.where(
            rows * columns > 0, jnp.sqrt(jnp.sqrt(rows) / jnp.sqrt(columns)), 1
        )

    return jax.lax.fori_loop(0, 3, sweep, jnp.ones_like(matrix[..., 0]))


def newton_noise(problem: Problem, inverse: Array, size: Array) -> Array:
    """What the rounding of a state of this `size` does to an implicit stage."""
    identity = jnp.eye(size.shape[1], dtype=size.dtype)
    return ROUNDING_UNITS * problem.eps * _times(jnp.abs(identity - inverse), size)


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[:, None], axis=2)


@jax.custom_jvp
def implicit_slope(
    problem: Problem, base: Array, t: Array, weight: Array, guess: Array, inverse: Array
) -> Array:
    """Newton's method with a fixed `inverse`. NaN where it fails, which rejects the step."""
    rtol = jnp.maximum(NEWTON_TOLERANCE * problem.rtol, ROUNDING_UNITS * problem.eps)
    noise = newton_noise(
        problem, inverse, jnp.maximum(jnp.abs(base), jnp.abs(base + weight * guess))
    )
    atol = NEWTON_TOLERANCE * floor(problem, jnp.zeros_like(base)) + noise

    def iterate(carry: tuple) -> tuple:
        count, slope, error = carry
        y = base + weight * slope
        change = _times(inverse, problem.slope(t, y) - slope)
        size = jnp.maximum(jnp.abs(base), jnp.abs(y))
        new = largest(jnp.abs(weight * change) / (atol + rtol * size))
        return count + 1, *select(error > 1, (slope + change, new), (slope, error))

    def unconverged(carry: tuple) -> Array:
        count, _, error = carry
        return (count < MOST_ITERATIONS) & ((error > 1) & jnp.isfinite(error)).any()

    _, slope, error = jax.lax.while_loop(unconverged, iterate, (0, guess, jnp.full_like(t, 2)))
    return select(error <= 10, slope, jnp.nan)


@functools.partial(implicit_slope.defjvp, symbolic_zeros=True)
def _implicit_slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The implicit function theorem, with the Jacobian at the stage itself."""
    problem, base, t, weight, *_ = primals
    slope = implicit_slope(*primals)
    y = base + weight * slope
    params_dot = tuple(None if isinstance(x, SymbolicZero) else x for x in tangents[0].params)
    params = tuple(None if dot is None else x for dot, x in zip(params_dot, problem.params))
    base_dot = jnp.zeros_like(base) if isinstance(tangents[1], SymbolicZero) else tangents[1]
    _, pushed = jax.jvp(lambda p: problem.with_params(p).slope(t, y), (params,), (params_dot,))
    # By way of the stage's state: multiplying by a stiff Jacobian would magnify rounding.
    inverse = newton_inverse(problem, t, y, weight)
    y_dot = _times(inverse, base_dot) - base_dot
    return slope, y_dot / jnp.where(weight == 0, 1, weight) + _times(inverse, pushed)
