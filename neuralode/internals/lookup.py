"""Looking a time up among sorted ones, as a primitive that can be found in a traced field.

The field's value depends on the result, so no transformation can drop it as it could a marker.
"""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike, Float, Int

MOST_COMPARED = 1024  # up to here, one pass over the times beats a bisection

lookup_p = Primitive("neuralode_lookup")


def search(times: Float[Array, " n"], t: ArrayLike, *, inclusive: bool) -> Array:
    """How many of the sorted `times` lie before `t`."""
    method = "compare_all" if len(times) <= MOST_COMPARED else "scan"
    return jnp.searchsorted(times, t, "right" if inclusive else "left", method=method)


def lookup(times: Float[Array, "*batch n"], t: Float[Array, "*batch"]) -> Int[Array, "*batch"]:
    """How many of the sorted `times` have been reached at `t`."""
    return lookup_p.bind(times, t)


def is_lookup(equation: JaxprEqn) -> bool:
    """Ours, or the one that `jnp.interp` makes. The inputs are the sorted times and `t`."""
    if equation.params.get("name") == "searchsorted" and len(equation.invars) == 2:
        return equation.invars[0].aval.ndim == 1  # type: ignore[attr-defined]
    return equation.primitive is lookup_p


def _count(times: Array, t: Array) -> Array:
    count = jnp.vectorize(functools.partial(search, inclusive=True), signature="(n),()->()")
    return count(times, t).astype(jnp.int32)


def _type(times: jax.core.ShapedArray, t: jax.core.ShapedArray) -> jax.core.ShapedArray:
    return t.update(dtype=jnp.dtype("int32"), weak_type=False)


def _jvp(primals: tuple[Array, Array], tangents: tuple) -> tuple[Array, ad.Zero]:
    count = lookup_p.bind(*primals)
    return count, ad.Zero(jax.typeof(count).to_tangent_aval())


def _batch(arguments: tuple[Array, Array], dims: tuple) -> tuple[Array, int]:
    size = next(x.shape[dim] for x, dim in zip(arguments, dims) if dim is not None)
    times, t = arguments[0], batching.bdim_at_front(arguments[1], dims[1], size)
    if dims[0] is not None:
        times = jnp.moveaxis(times, dims[0], 0)
        times = jnp.expand_dims(times, range(1, t.ndim + 2 - times.ndim))
    return lookup_p.bind(times, t), 0


lookup_p.def_impl(_count)
lookup_p.def_abstract_eval(_type)
mlir.register_lowering(lookup_p, mlir.lower_fun(_count, multiple_results=False))
ad.primitive_jvps[lookup_p] = _jvp
batching.primitive_batchers[lookup_p] = _batch
