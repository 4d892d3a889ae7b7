"""The stages of a diagonally implicit method: `k = f(t, base + weight * k)`, solved for `k`."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import Problem, States
from neuralode.internals.linear import derivative_at
from neuralode.stepping import krylov
from neuralode.stepping.control import largest
from neuralode.stepping.tolerance import MOTION_WEIGHT, floor

MOST_ITERATIONS = 12  # a shorter step is cheaper than more
# As parts of the step's own tolerance. Each digit costs a Krylov solve some dozens of products.
NEWTON_TOLERANCE, KRYLOV_TOLERANCE = 1e-3, 1e-2
MOST_GAIN = 1e-5  # from one Krylov solve: beyond it, the Jacobian had better be taken afresh
JACOBIANS = ("auto", "dense", "matrix-free")
FEW_STATES = 64  # up to this, inverting each stage's own matrix is quicker than iterating
# The most states for which a matrix is kept at hand: if split, by default, and on request.
SPLIT_DENSE, USUALLY_DENSE, MOST_DENSE = 256, 1024, 4096
STAGE_MOTION_WEIGHT = 4 * MOTION_WEIGHT  # a stage moves a quarter as far as its step
ROUNDING_UNITS = 10  # below this many roundings, Newton's updates are noise


def inverting_from(jacobian: str, size: int, split: bool = False) -> float | None:
    """`System.invert_from`. Iterations grow with the root of the condition number, and stall on the
    rates of a chemistry, which lie many decades apart."""
    if jacobian == "dense" and size > MOST_DENSE:
        raise ValueError(
            f"jacobian='dense' stops at {MOST_DENSE} states, and this has {size}. Leave it out or, "
            "for a batch of states, use jax.vmap"
        )
    if jacobian != "matrix-free" and size <= FEW_STATES:
        return None
    if jacobian == "auto" and size <= (SPLIT_DENSE if split else USUALLY_DENSE):
        return 2.0 * size**2
    return 0.0 if jacobian == "dense" else math.inf


class DirectNewton(NamedTuple):
    """What the implicit stages of one step share, if their matrix is small enough to invert."""

    inverse: Array

    def noise(self, problem: Problem, size: States) -> States:
        """What the rounding of a state of this `size` does to an implicit stage."""
        pull = jnp.abs(jnp.eye(size.shape[1], dtype=size.dtype) - self.inverse)
        return ROUNDING_UNITS * problem.field_eps * _times(pull, size)


class KrylovNewton(NamedTuple):
    """What they share if they are solved by iterations."""

    reach: States  # the size of the components that each is tied to within the step
    inverse: Array | None = None  # room for a preconditioner
    inverted: Array | None = None  # whether the step is stiff enough for it to have been formed

    def noise(self, problem: Problem, size: States) -> States:
        least = krylov.LEAST_PART * largest(size)[:, None]
        return ROUNDING_UNITS * problem.field_eps * jnp.maximum(size, self.reach) + least

    def precondition(self, v: States, transposed: bool = False) -> States:
        if (inverse := self.inverse) is None:
            return v

        def product() -> States:
            return jnp.einsum("nij,ni->nj" if transposed else "nij,nj->ni", inverse, v)

        return jax.lax.cond(self.inverted, product, lambda: v)


Newton = DirectNewton | KrylovNewton


def prepare_newton(problem: Problem, t: Array, y: States, weight: Array) -> Newton:
    invert = functools.partial(newton_inverse, problem, t, y, weight)
    if (threshold := problem.system.invert_from) is None:
        return DirectNewton(invert())
    operator = _stage_operator(problem, t, y, weight)
    reach = krylov.tied_size(operator, jnp.abs(y))
    if threshold == math.inf:
        return KrylovNewton(reach)
    if threshold == 0:
        return KrylovNewton(reach, invert(), jnp.array(True))
    inverted = ~(krylov.spectral_radius(operator, y) < threshold).all()
    blank = functools.partial(jnp.zeros, (*y.shape, y.shape[1]), y.dtype)
    return KrylovNewton(reach, jax.lax.cond(inverted, invert, blank), inverted)


def _times(matrix: Array, vector: States) -> States:
    return jnp.sum(matrix * vector[:, None], axis=2)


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


def _stage_operator(problem: Problem, t: Array, y: States, weight: Array) -> krylov.Operator:
    """`I - weight * df/dy`, without its matrix."""
    jacobian = derivative_at(functools.partial(problem.slope, t), y, problem.system.reverse_only)
    return lambda v: v - weight * jacobian(v)


@jax.custom_jvp
def implicit_slope(
    problem: Problem, base: States, t: Array, weight: Array, guess: States, newton: Newton
) -> States:
    """Newton's method. NaN where it fails, which rejects the step."""
    part = KRYLOV_TOLERANCE if problem.system.iterative else NEWTON_TOLERANCE
    rtol = jnp.maximum(part * problem.rtol, ROUNDING_UNITS * problem.eps)
    noise = newton.noise(problem, jnp.maximum(jnp.abs(base), jnp.abs(base + weight * guess)))
    atol = part * floor(problem, jnp.zeros_like(base)) + noise

    def iterate(carry: tuple) -> tuple:
        count, slope, error = carry
        y = base + weight * slope
        size = jnp.maximum(jnp.abs(base), jnp.abs(y))
        allowed, residual = atol + rtol * size, problem.slope(t, y) - slope
        if isinstance(newton, KrylovNewton):
            # It stops as soon as it may, so it must heed the motion, as the step's tolerance does.
            size = jnp.minimum(size, STAGE_MOTION_WEIGHT * jnp.abs(weight * slope))
            residual, wanted = (
                select(error > 1, residual, 0),
                (atol + rtol * size) / jnp.abs(weight),
            )
            wanted *= jnp.maximum(MOST_GAIN * largest(jnp.abs(residual) / wanted), 1)[:, None]
            operator = _stage_operator(problem, t, y, weight)
            change = krylov.bicgstab(operator, residual, wanted, newton.precondition)
        else:
            change = _times(newton.inverse, residual)
        new = largest(jnp.abs(weight * change) / allowed)
        return count + 1, *select(error > 1, (slope + change, new), (slope, error))

    def unconverged(carry: tuple) -> Array:
        count, _, error = carry
        return (count < MOST_ITERATIONS) & ((error > 1) & jnp.isfinite(error)).any()

    _, slope, error = jax.lax.while_loop(unconverged, iterate, (0, guess, jnp.full_like(t, 2)))
    return select(error <= 10, slope, jnp.nan)


@functools.partial(implicit_slope.defjvp, symbolic_zeros=True)
def _implicit_slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The implicit function theorem, with the Jacobian at the stage itself."""
    problem, base, t, weight, _, newton = primals
    slope = implicit_slope(*primals)
    y = base + weight * slope
    params_dot = tuple(None if isinstance(x, SymbolicZero) else x for x in tangents[0].params)
    params = tuple(None if dot is None else x for dot, x in zip(params_dot, problem.params))
    base_dot = jnp.zeros_like(base) if isinstance(tangents[1], SymbolicZero) else tangents[1]
    _, pushed = jax.jvp(lambda p: problem.with_params(p).slope(t, y), (params,), (params_dot,))
    # By way of the stage's state: multiplying by a stiff Jacobian would magnify rounding.
    divisor = jnp.where(weight == 0, 1, weight)
    if isinstance(newton, DirectNewton):
        inverse = newton_inverse(problem, t, y, weight)
        moved = _times(inverse, base_dot) - base_dot
        return slope, moved / divisor + _times(inverse, pushed)
    units, rtol = jax.lax.stop_gradient(
        (jnp.maximum(jnp.abs(y), newton.reach), derivative_rtol(problem))
    )
    operator = _stage_operator(problem, t, y, weight)
    right = base_dot + weight * pushed
    y_dot = krylov.solve_linear(operator, right, units, rtol, newton.precondition)
    return slope, (y_dot - base_dot) / divisor


def derivative_rtol(problem: Problem) -> Array:
    """To which a stage's derivative is solved, where that takes iterations."""
    return jnp.maximum(KRYLOV_TOLERANCE * problem.rtol, problem.field_eps)
