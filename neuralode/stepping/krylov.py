"""Linear systems that are known only by their products, one for each sample."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import PerSample, States
from neuralode.stepping.control import largest
from neuralode.stepping.tolerance import nudged

Operator = Callable[[States], States]

MOST_ITERATIONS = 20_000
WORKING_SIZE = 1e8  # of a right side: then the squares of its residuals stay within float32
LEAST_PART = 1e-20  # of a vector's largest entry: smaller ones are not resolved


def bicgstab(
    operator: Operator, b: States, tolerance: States, precondition: Operator = lambda x: x
) -> States:
    """`x` with each entry of `b - operator(x)` within its `tolerance`; NaN if none is found.

    The method is van der Vorst's (1992). Libraries stop it by a norm, which would neglect the
    components in small units.
    """
    most = largest(jnp.abs(b))[:, None]
    scale = WORKING_SIZE / jnp.maximum(most, jnp.finfo(b.dtype).tiny * WORKING_SIZE)
    b, weight = b * scale, 1 / jnp.maximum(tolerance * scale, LEAST_PART * WORKING_SIZE)
    limit = min(10 * b.shape[1] + 100, MOST_ITERATIONS)

    def dot(u: States, v: States) -> Array:
        return jnp.sum(u * v, axis=1, keepdims=True)

    def over(top: Array, bottom: Array, going: Array) -> Array:
        return jnp.where(going & (bottom != 0), top / bottom, 0)

    def is_going(error: Array) -> Array:
        return (error > 1) & jnp.isfinite(error)

    def iterate(carry: tuple) -> tuple:
        count, x, residual, direction, overlap, error = carry
        going, first = is_going(error)[:, None], precondition(direction)
        image = operator(first)
        alpha = over(overlap, dot(b, image), going)
        half = residual - alpha * image
        second = precondition(half)
        half_image = operator(second)
        omega = over(dot(half_image, half), dot(half_image, half_image), going)
        x, residual = x + alpha * first + omega * second, half - omega * half_image
        new_overlap = dot(b, residual)
        beta = over(new_overlap, overlap, going) * over(alpha, omega, going)
        direction = residual + beta * (direction - omega * image)
        return count + 1, x, residual, direction, new_overlap, largest(jnp.abs(residual) * weight)

    _, x, *_, error = jax.lax.while_loop(
        lambda carry: (carry[0] < limit) & is_going(carry[-1]).any(),
        iterate,
        (0, jnp.zeros_like(b), b, b, dot(b, b), largest(jnp.abs(b) * weight)),
    )
    return select(error <= 1, x / scale, jnp.nan)


def solve_linear(
    operator: Operator,
    b: States,
    size: States,
    rtol: Array,
    precondition: Callable[..., States] = lambda v, transposed: v,
) -> States:
    """A solve that JAX can differentiate and transpose. `size` gives the state's units."""

    def solve(transposed: bool, operator: Operator, b: States) -> States:
        own = 1 / units if transposed else units
        # Small beside the right side, both as it stands and in the components' own units.
        plain, in_units = (largest(jnp.abs(x))[:, None] for x in (b, b / own))
        tolerance = rtol * jnp.minimum(plain, in_units * own)
        return bicgstab(operator, b, tolerance, lambda v: precondition(v, transposed))

    most = largest(size)[:, None]
    units = jnp.where(most > 0, jnp.maximum(size / most, LEAST_PART), 1)
    return jax.lax.custom_linear_solve(operator, b, partial(solve, False), partial(solve, True))


def tied_size(operator: Operator, size: States, rate: Array | float = 1.0) -> States:
    """For each component, the size of those that the operator ties it to."""
    return jnp.minimum(jnp.abs(operator(nudged(size, 1.0) - size)) / rate, largest(size)[:, None])


def spectral_radius(operator: Operator, like: States, iterations: int = 6) -> PerSample:
    """Roughly, by power iteration."""

    def iterate(_: int, carry: tuple[States, PerSample]) -> tuple[States, PerSample]:
        image = operator(carry[0])
        growth = largest(jnp.abs(image))
        return image / jnp.where(growth > 0, growth, 1)[:, None], growth

    ones = jnp.ones_like(like)
    return jax.lax.fori_loop(0, iterations, iterate, (nudged(ones, 1.0) - 1, ones[:, 0]))[1]
