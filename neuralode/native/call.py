"""A compiled function as a JAX primitive. `vmap` makes tiles of it, which run on every core."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun, unmapped_aval
from jax.interpreters import ad, batching, mlir

from neuralode.native import machine, runtime
from neuralode.native.compiler import Code, Varies, translate
from neuralode.native.graph import Unsupported
from neuralode.native.views import Shape

call_p = Primitive("neuralode_native")
call_p.multiple_results = True


@dataclass(frozen=True, eq=False)
class Compiled:
    jaxpr: ClosedJaxpr
    code: Code
    portable: bool


def compile_function(function: Callable, *examples: Any, portable: bool = True) -> Callable:
    """`function`, for arguments with the types of `examples`. It must close over no tracer.

    Raises `Unsupported` if it cannot be compiled. When it is exported, or lowered for another
    platform, a `portable` function is left to XLA, and any other raises an error then.
    """
    if os.name != "posix":
        raise Unsupported("Linux or macOS")
    leaves, tree = jax.tree.flatten(examples)
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)), keep_unused=True)
    traced = flat.trace(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))
    if traced.jaxpr.effects:
        raise Unsupported("a callback or another side effect")
    code = translate(traced)
    runtime.start_compiling(code.text)
    compiled = Compiled(traced.jaxpr, code, portable)

    def call(*arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        results = call_p.bind(*leaves, compiled=compiled, grid=(), varies=((),) * len(leaves))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    return call


def _with_xla(*arguments: Any, compiled: Compiled, grid: Shape, varies: tuple[Varies, ...]) -> list:
    function = jaxpr_as_fun(compiled.jaxpr)
    for axis in reversed(range(len(grid))):
        function = jax.vmap(function, tuple(0 if own[axis] else None for own in varies))
    return function(*arguments)


def _natively(*arguments: Any, compiled: Compiled, grid: Shape, varies: tuple[Varies, ...]) -> list:
    tiles, code = math.prod(grid), compiled.code
    workers = max(min(tiles, machine.CORES), 1)
    # XLA copies an argument that is overwritten if it is still needed. Each tile needs its own.
    inputs, flags = list(arguments), list(varies)
    for i in code.overwritten:
        shape, axes = compiled.jaxpr.in_avals[i].shape, np.flatnonzero(varies[i]).tolist()
        axes += range(len(grid), len(grid) + len(shape))
        inputs[i] = jax.lax.broadcast_in_dim(inputs[i], grid + shape, axes)
        flags[i] = (True,) * len(grid)
    types = [jax.ShapeDtypeStruct(grid + x.shape, x.dtype) for x in compiled.jaxpr.out_avals]
    count = len(types)
    types += [jax.ShapeDtypeStruct((workers, code.scratch_bytes), np.uint8)]  # so XLA counts it
    types += [jax.ShapeDtypeStruct(inputs[i].shape, inputs[i].dtype) for i in code.overwritten]
    aliases = {i: place for place, i in enumerate(code.overwritten, count + 1)}
    source = runtime.pack([code.text, code.on_grid(grid, tuple(flags))], tiles, workers)
    call = jax.ffi.ffi_call(runtime.TARGET, types, input_output_aliases=aliases)
    return list(call(*inputs, source=source)[:count])


def _lower(context: Any, *arguments: Any, **params: Any) -> Any:
    module = context.module_context
    here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    if not here and not params["compiled"].portable:
        raise ValueError(
            "backend='native' runs only on this machine's CPU, so it can neither be exported nor "
            "placed on an accelerator. Use backend='auto', which then leaves the work to XLA"
        )
    return mlir.lower_fun(_natively if here else _with_xla)(context, *arguments, **params)


def _types(*_: Any, compiled: Compiled, grid: Shape, varies: tuple[Varies, ...]) -> list:
    types = compiled.jaxpr.out_avals
    for size in reversed(grid):
        types = [unmapped_aval(size, 0, x) for x in types]
    return types


def _batch(arguments: tuple, dims: tuple, *, compiled: Compiled, grid: Shape, varies: tuple) -> Any:
    size = next(x.shape[dim] for x, dim in zip(arguments, dims) if dim is not None)
    moved = (x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arguments, dims))
    varies = tuple((dim is not None, *own) for dim, own in zip(dims, varies))
    results = call_p.bind(*moved, compiled=compiled, grid=(size, *grid), varies=varies)
    return results, [0] * len(results)


def _jvp(primals: tuple, tangents: tuple, **params: Any) -> tuple[list, list]:
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def of_moving(values: dict[int, Any]) -> list:
        return _with_xla(*(values.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def _eagerly(*arguments: Any, **params: Any) -> list:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(call_p.bind, **params))(*arguments)


call_p.def_impl(_eagerly)
call_p.def_abstract_eval(_types)
mlir.register_lowering(call_p, _lower)
ad.primitive_jvps[call_p] = _jvp
batching.primitive_batchers[call_p] = _batch
