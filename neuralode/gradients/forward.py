"""Forward mode: the variational equation, with no record and no backward pass."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.internals.linear import linear_map
from neuralode.transforms.method import Differentiated, Gradient
from neuralode.transforms.primitive import solve_problem
from neuralode.transforms.variational import ys_tangent

MOST_DIRECTIONS = 50_000
DIRECTIONS_AT_ONCE = 32


@dataclass(frozen=True)
class Forward(Gradient):
    """Solve the variational equation. Under `jax.grad` that is one solve for each input entry."""

    name: ClassVar[str] = "forward"
    controls_global_error: ClassVar[bool] = True

    def jvp(
        self, problem: Problem, settings: Settings, tangents: Differentiated
    ) -> tuple[Outcome, Array]:
        outcome = solve_problem(problem, settings)
        wanted = jax.tree.map(lambda _: True, tangents)
        return outcome, linear_map(
            lambda given, tangents: ys_tangent(given[0], settings, tangents),
            lambda given, ys_bar: _entry_by_entry(given[0], given[1], settings, wanted, ys_bar),
            (problem, outcome.t),
            tangents,
            like=outcome.ys,
        )


def _entry_by_entry(
    problem: Problem, reached: Array, settings: Settings, wanted: Differentiated, ys_bar: Array
) -> Differentiated:
    """The gradient from unit tangents. Samples are independent, so one solve serves them all."""
    batch = problem.batch
    inputs = wanted.of(problem.replace(y0=batch.unflatten(problem.y0)))
    values, tree = jax.tree.flatten(inputs)
    every_levels = [(True,) * len(batch.shape), *batch.levels]
    levels = [own for own, x in zip(every_levels, (inputs.y0, *inputs.params)) if x is not None]
    shapes = [x.shape[sum(own) :] for x, own in zip(values, levels)]
    *splits, count = np.cumsum([math.prod(shape) for shape in shapes])
    if count > MOST_DIRECTIONS:
        raise ValueError(
            f"gradient='forward' would need {count} solves under jax.grad, and stops at "
            f"{MOST_DIRECTIONS}. Use gradient='adjoint', or jax.jvp"
        )
    used = (problem.ts <= reached[:, None])[..., None] & (ys_bar != 0)

    def derivative(entry: Array) -> Array:
        units = jnp.split(jnp.arange(count) == entry, splits)
        dots = jax.tree.unflatten(
            tree,
            list(
                jnp.broadcast_to(unit.reshape(shape), x.shape).astype(x.dtype)
                for unit, shape, x in zip(units, shapes, values)
            ),
        )
        dots = dots._replace(y0=jax.tree.map(batch.flatten, dots.y0))
        return select(used, ys_bar * ys_tangent(problem, settings, dots), 0).sum(axis=(1, 2))

    at_once = min(int(count), DIRECTIONS_AT_ONCE)
    entries = jnp.arange(math.ceil(count / at_once) * at_once)
    per_sample = jax.lax.map(derivative, entries, batch_size=at_once)[:count].T
    gradient = jax.tree.unflatten(
        tree,
        list(
            batch.to_copies(part, own, jnp.sum).reshape(x.shape).astype(x.dtype)
            for part, own, x in zip(jnp.split(per_sample, splits, axis=1), levels, values)
        ),
    )
    return gradient._replace(y0=jax.tree.map(batch.flatten, gradient.y0))
