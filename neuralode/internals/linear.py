"""A linear map given by two functions: one applies it, the other applies its transpose.

JAX derives reverse mode by transposing forward mode, which cannot be done through an adaptive
loop. With both given, `jvp` solves the variational equation and `grad` the adjoint ODE.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from neuralode.internals.sharding import replicated

Map = Callable[[Any, Any], Any]  # (coefficients, argument) -> result; closes over no tracer

linear_p = Primitive("neuralode_linear")
linear_p.multiple_results = True


def linear_map(apply: Map, transpose: Map, coefficients: Any, argument: Any, like: Any) -> Any:
    """`apply(coefficients, argument)`, whose result has the structure and types of `like`."""
    fixed, fixed_tree = jax.tree.flatten(coefficients)
    linear, in_tree = jax.tree.flatten(argument)
    results, out_tree = jax.tree.flatten(like)

    def flat(function: Map, tree: Any) -> Map:
        return lambda fixed, leaves: jax.tree.leaves(
            function(jax.tree.unflatten(fixed_tree, fixed), tree.unflatten(leaves))
        )

    return jax.tree.unflatten(
        out_tree,
        linear_p.bind(
            *fixed,
            *linear,
            apply=flat(apply, in_tree),
            transpose=flat(transpose, out_tree),
            split=len(fixed),
            types=tuple(map(jax.typeof, results)),
        ),
    )


def jvp(
    function: Callable[..., tuple], primals: tuple, tangents: tuple, reverse_only: bool
) -> tuple:
    """`jax.jvp` with `has_aux`, also for a function that has only reverse mode."""
    if not reverse_only:
        return jax.jvp(function, primals, tangents, has_aux=True)
    linearised: tuple = jax.vjp(function, *primals, has_aux=True)
    value, pullback, aux = linearised
    return value, _pushed(pullback, value, tangents), aux


def derivative_at(function: Callable[[Any], Any], x: Any, reverse_only: bool) -> Callable:
    """The product with the Jacobian, for use again and again."""
    if not reverse_only:
        return jax.linearize(function, x)[1]
    value, pullback = jax.vjp(function, x)
    return lambda v: _pushed(pullback, value, (v,))


def _pushed(pullback: Callable, value: Any, tangents: tuple) -> Any:
    """A `custom_vjp` has no forward mode, but its pullback is linear, and can be pulled back."""
    return jax.vjp(pullback, jnp.zeros_like(value))[1](tangents)[0]


def _apply(*leaves: Any, apply: Map, split: int, **_: Any) -> list:
    return apply(leaves[:split], leaves[split:])


def _transpose(cotangents: list, *leaves: Any, transpose: Map, split: int, **_: Any) -> list:
    results = transpose(leaves[:split], [ad.instantiate_zeros(x) for x in cotangents])
    wanted = map(ad.is_undefined_primal, leaves[split:])
    return [None] * split + [x if keep else None for x, keep in zip(results, wanted)]


def _jvp(primals: tuple, tangents: tuple, **params: Any) -> tuple[list, list]:
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def of_moving(values: dict[int, Any]) -> list:
        return _apply(*(values.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def _batch(leaves: tuple, dims: tuple, **params: Any) -> tuple[list, list]:
    results = replicated(lambda *leaves: _batched(leaves, dims, **params), leaves, dims)
    return results, [0] * len(results)


def _batched(
    leaves: tuple, dims: tuple, *, apply: Map, transpose: Map, split: int, types: tuple
) -> list:
    leaves = tuple(x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(leaves, dims))
    axes = tuple(None if dim is None else 0 for dim in dims)
    size = len(leaves[axes.index(0)])

    def batched_transpose(fixed: tuple, cotangents: list) -> list:
        results = jax.vmap(transpose, (axes[:split], 0))(tuple(fixed), cotangents)
        return [x.sum(0) if axis is None else x for x, axis in zip(results, axes[split:])]

    return linear_p.bind(
        *leaves,
        apply=jax.vmap(apply, (axes[:split], axes[split:])),
        transpose=batched_transpose,
        split=split,
        types=tuple(unmapped_aval(size, 0, x) for x in types),
    )


linear_p.def_impl(_apply)
linear_p.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(linear_p, mlir.lower_fun(_apply))
ad.primitive_jvps[linear_p] = _jvp
ad.primitive_transposes[linear_p] = _transpose
batching.primitive_batchers[linear_p] = _batch
