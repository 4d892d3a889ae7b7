"""The solve as a JAX primitive, so that `vmap` reaches it before `grad` does.

Left to itself, `vmap` over a `custom_vjp` carries one parameter gradient a sample through the
backward loop. Here `vmap` only adds a level to the batch, and the samples share one gradient.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from neuralode.core.batch import Batch
from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.internals.sharding import replicated
from neuralode.transforms.method import solved
from neuralode.transforms.times import jvp_with_times

solve_p = Primitive("neuralode_solve")
solve_p.multiple_results = True


def solve_problem(problem: Problem, settings: Settings) -> Outcome:
    """Solve, in a way that every JAX transformation can be applied to."""
    leaves, tree = jax.tree.flatten(problem)
    return Outcome(*solve_p.bind(*leaves, tree=tree, settings=settings))


def _solve(*leaves: Any, tree: Any, settings: Settings) -> Outcome:
    return solved(tree.unflatten(leaves), settings)


def _types(*leaves: Any, tree: Any, settings: Settings) -> tuple:
    problem = tree.unflatten(leaves)
    y0, t = problem.y0, problem.origin.update(weak_type=False)
    ys = unmapped_aval(problem.ts.shape[1], 1, y0.update(weak_type=False))
    count = t.update(dtype=jnp.dtype("int32"))
    effects = problem.system.effects
    if settings.monitor is not None:
        effects |= jax.make_jaxpr(lambda: jax.debug.callback(print))().effects
    return (ys, t, t, count, count, count, count), effects


def _jvp(primals: tuple, tangents: tuple, *, tree: Any, settings: Settings) -> tuple[list, list]:
    moving = tree.unflatten([None if isinstance(x, ad.Zero) else x for x in tangents])
    outcome, ys_dot = jvp_with_times(tree.unflatten(primals), settings, moving)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outcome]
    return list(outcome), [zeros[0] if ys_dot is None else ys_dot, *zeros[1:]]


def _batch(leaves: tuple, dims: tuple, **params: Any) -> tuple[list, list]:
    results = replicated(lambda *leaves: _with_level(leaves, dims, **params), leaves, dims)
    return results, [0] * len(results)


def _with_level(leaves: tuple, dims: tuple, *, tree: Any, settings: Settings) -> list[Array]:
    size = next(x.shape[dim] for x, dim in zip(leaves, dims) if dim is not None)
    problem, problem_dims = tree.unflatten(leaves), tree.unflatten(dims)
    samples = problem.origin.size // (1 if problem_dims.origin is None else size)

    def merged(rows: Any, dim: int | None) -> Any:
        rows = batching.bdim_at_front(rows, dim, size)
        return rows.reshape(size * samples, *rows.shape[2:])

    params, levels = [], []
    for param, dim, own in zip(problem.params, problem_dims.params, problem.batch.levels):
        params.append(param if dim is None else jnp.moveaxis(param, dim, 0))
        levels.append((dim is not None, *own))
    rows = jax.tree.map(merged, problem.replace(params=()), problem_dims.replace(params=()))
    batch = Batch((size, *problem.batch.shape), tuple(levels))
    outcome = solve_problem(rows.replace(params=tuple(params), batch=batch), settings)
    return [x.reshape(size, samples, *x.shape[1:]) for x in outcome]


solve_p.def_impl(_solve)
solve_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(solve_p, mlir.lower_fun(_solve))
ad.primitive_jvps[solve_p] = _jvp
batching.primitive_batchers[solve_p] = _batch
