"""The stages of a diagonally implicit method: `k = f(t, base + weight * k)`, solved for `k`."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import Problem
from neuralode.stepping.control import largest

MOST_ITERATIONS = 12
NEWTON_TOLERANCE = 1e-3  # as a part of the step's own tolerance
MOST_STATES = 4096  # the Jacobian is dense


def newton_inverse(problem: Problem, t: Array, y: Array, weight: Array) -> Array:
    """The inverse of `I - weight * df/dy` for each sample."""
    identity = jnp.eye(y.shape[1], dtype=y.dtype)

    def column(unit: Array) -> Array:
        return jax.jvp(functools.partial(problem.slope, t), (y,), (unit + jnp.zeros_like(y),))[1]

    return jnp.linalg.inv(identity - weight[..., None] * jax.vmap(column, out_axes=2)(identity))


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[:, None], axis=2)


@jax.custom_jvp
def implicit_slope(
    problem: Problem, base: Array, t: Array, weight: Array, guess: Array, inverse: Array
) -> Array:
    """Newton's method with a fixed `inverse`. NaN where it fails, which rejects the step."""
    rtol = jnp.maximum(NEWTON_TOLERANCE * problem.rtol, 10 * problem.eps)

    def iterate(carry: tuple) -> tuple:
        count, slope, error = carry
        y = base + weight * slope
        change = _times(inverse, problem.slope(t, y) - slope)
        size = jnp.maximum(jnp.abs(base), jnp.abs(y))
        new = largest(jnp.abs(weight * change) / (NEWTON_TOLERANCE * problem.atol + rtol * size))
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
    _, direct = jax.jvp(
        lambda p, y: problem.with_params(p).slope(t, y), (params, y), (params_dot, base_dot)
    )
    return slope, _times(newton_inverse(problem, t, y, weight), direct)
