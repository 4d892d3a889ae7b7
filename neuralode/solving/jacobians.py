"""The Jacobian of a steady state's equations: as a matrix, or only as products."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neuralode.internals.linear import derivative_at
from neuralode.stepping import krylov
from neuralode.stepping.implicit import balancing
from neuralode.stepping.tolerance import nudged

Vector = Float[Array, " size"]
Slope = Callable[[Vector], Vector]

ROUNDING_UNITS = 10  # below this many roundings of its terms, a slope is zero
MOST_CONDITION = 0.03  # over the rounding: beyond that, a matrix is as good as singular


class DenseJacobian:
    def __init__(self, slope: Slope, y: Vector, reverse_only: bool) -> None:
        self.y, self.matrix = y, (jax.jacrev if reverse_only else jax.jacfwd)(slope)(y)

    def solve(self, vector: Vector) -> Vector:
        """Balanced, and with rows of like size, so that pivoting does not depend on units."""
        columns = jax.lax.stop_gradient(balancing(self.matrix))
        rows = jax.lax.stop_gradient(jnp.abs(self.matrix * columns).max(axis=1))
        factors = jax.scipy.linalg.lu_factor(self.matrix * columns / rows[:, None])
        return columns * jax.scipy.linalg.lu_solve(factors, vector / rows)

    def fastest_rate(self) -> Array:
        roots = jnp.sqrt(jnp.abs(self.matrix))
        return jnp.max(roots * roots.T)  # of the entries, only these products are free of units

    def is_unseen(self, update: Vector, rtol: Array) -> Array:
        """For each component, whether its update's part in every slope is rounding."""
        rounding = (
            ROUNDING_UNITS * jnp.finfo(update.dtype).eps * jnp.abs(self.matrix) @ jnp.abs(self.y)
        )
        return (jnp.abs(self.matrix * update) <= rounding[:, None]).all(axis=0)

    def contracts(self, rate: Array) -> Array:
        """Whether short Euler steps shrink every disturbance, which they do not at a saddle."""
        identity = jnp.eye(len(self.y), dtype=self.y.dtype)
        steps = jnp.linalg.matrix_power(identity + self.matrix / (8 * rate), 512)
        return jnp.abs(steps * steps.T).sum() < 1


class MatrixFreeJacobian:
    def __init__(self, slope: Slope, y: Vector, reverse_only: bool) -> None:
        self.y, self.eps = jax.lax.stop_gradient(y)[None], float(jnp.finfo(y.dtype).eps)
        self.operator = derivative_at(lambda row: slope(row[0])[None], y[None], reverse_only)

    def solve(self, vector: Vector) -> Vector:
        rtol = jnp.asarray(self.eps**0.75, vector.dtype)
        return krylov.solve_linear(self.operator, vector[None], self._sizes, rtol)[0]

    def fastest_rate(self) -> Array:
        return jax.lax.stop_gradient(krylov.spectral_radius(self.operator, self.y)[0])

    def is_unseen(self, update: Vector, rtol: Array) -> Array:
        least = krylov.LEAST_PART * self._sizes.max()
        return jnp.abs(update) <= rtol * self._sizes[0] + least

    def is_regular(self) -> Array:
        """Iterations also solve a singular system, but not for just any right side."""
        size = jnp.where(self._sizes.any(), self._sizes[0], 1)
        condition = self.fastest_rate() * jnp.abs(self.solve(nudged(size, 0.5))).max() / size.max()
        return condition * self.eps < MOST_CONDITION

    @functools.cached_property
    def _sizes(self) -> Array:
        """Of each component or, where that is near zero, of those that it is tied to."""
        size = jnp.abs(self.y)
        tied = krylov.tied_size(self.operator, size, self.fastest_rate())
        return jax.lax.stop_gradient(jnp.fmax(size, tied))


Jacobian = DenseJacobian | MatrixFreeJacobian
