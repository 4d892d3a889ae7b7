"""What JAX leaves to LAPACK, written in JAX so that it compiles with the rest."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.native.graph import Unsupported
from neuralode.native.translating.parsing import Instruction, Region, Type, parse
from neuralode.native.views import View

MOST_UNROLLED = 4
MOST_ROWS = 256  # beyond this LAPACK's blocked algorithms are far ahead


def substitute(name: str, op: Instruction, operands: list[View]) -> Region | None:
    """A function that does what the operation does, if it is one of these."""
    get = op.attributes.__getitem__
    if name in ("lapack_sgetrf_ffi", "lapack_dgetrf_ffi"):
        function, options = _factorise, ()
    elif name in ("lapack_strsm_ffi", "lapack_dtrsm_ffi"):
        side, half, flip, diagonal = (chr(get(x)) for x in ("side", "uplo", "trans_x", "diag"))
        function, options = _solve, (side == "L", half == "L", flip != "N", diagonal == "U")  # type: ignore[assignment]
    elif name == "triangular_solve":
        flipped = "NO_TRANSPOSE" not in get("transpose_a")
        function, options = _solve, (get("left_side"), get("lower"), flipped, get("unit_diagonal"))  # type: ignore[assignment]
    else:
        return None
    if max(operands[0].shape[-2:]) > MOST_ROWS:
        raise Unsupported(f"a linear system of more than {MOST_ROWS} equations")
    return _lowered(function, options, tuple(Type(x.shape, x.dtype) for x in operands))


@functools.lru_cache(64)
def _lowered(function: Callable, options: tuple, types: tuple[Type, ...]) -> Region:
    function = functools.partial(function, *options)
    for _ in types[0].shape[2:]:
        function = jax.vmap(function)
    traced = jax.jit(function, keep_unused=True).trace(*(jax.ShapeDtypeStruct(*x) for x in types))
    return parse(traced)


def _repeat(count: int, step: Callable, start: tuple | Array) -> tuple | Array:
    return jax.lax.fori_loop(0, count, step, start, unroll=count <= MOST_UNROLLED)


def _factorise(matrix: Array) -> tuple[Array, Array, Array]:
    """LU with partial pivoting, the pivots counted from one, and a status that is always good."""
    rows, columns = (jnp.arange(n, dtype=jnp.int32) for n in matrix.shape)
    count = min(matrix.shape)

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        lu, pivots = carry
        best = jax.lax.argmax(jnp.where(rows >= k, jnp.abs(lu[:, k]), -1), 0, jnp.int32)
        top = lu[best]
        lu = jnp.where(rows[:, None] == k, top, jnp.where(rows[:, None] == best, lu[k], lu))
        factors = (lu[:, k] / jnp.where(top[k] == 0, 1, top[k]))[:, None]
        below = jnp.where(columns > k, lu - factors * top, jnp.where(columns == k, factors, lu))
        return jnp.where(rows[:, None] > k, below, lu), jnp.where(rows[:count] == k, best, pivots)

    lu, pivots = _repeat(count, eliminate, (matrix, rows[:count]))
    return lu, pivots + 1, jnp.zeros((), jnp.int32)


def _solve(left: bool, lower: bool, flipped: bool, unit: bool, a: Array, b: Array) -> Array:
    """Substitution, one column of the triangle at a time."""
    if not left:
        return _solve(True, lower, not flipped, unit, a, b.T).T
    if flipped:
        a, lower = a.T, not lower
    rows = jnp.arange(len(a))[:, None]

    def substitute_row(i: Array, x: Array) -> Array:
        k = i if lower else len(a) - 1 - i
        known = x[k] if unit else x[k] / a[k, k]
        rest = jnp.where(rows > k if lower else rows < k, x - a[:, k, None] * known, x)
        return jnp.where(rows == k, known, rest)

    return jnp.asarray(_repeat(len(a), substitute_row, b))
