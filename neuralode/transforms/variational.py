"""The variational equation, which carries a tangent along with the state.

d tangent / dt = (df/dy) tangent + (df/dparams) params_dot
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.problem import EventRule, Params, Problem, Settings
from neuralode.stepping.resets import timed_reset
from neuralode.transforms.method import Inputs
from neuralode.transforms.primitive import solve_problem

ROUNDING_UNITS = 1000


def ys_tangent(problem: Problem, settings: Settings, tangents: Inputs) -> Array:
    """Solve state and tangent together, both under error control."""
    # The equation is linear. Scale it so that atol stands for rounding, however small the tangent.
    size = jnp.max(jnp.array([jnp.abs(x).max(initial=0) for x in jax.tree.leaves(tangents)]))
    gain = jnp.maximum(1, problem.atol.max() / (ROUNDING_UNITS * problem.eps))
    scale = jax.lax.stop_gradient(jnp.where(size > 0, size, 1) / gain).astype(problem.y0.dtype)
    tangents = jax.tree.map(lambda x: (x / scale).astype(x.dtype), tangents)

    moving = [i for i, x in enumerate(tangents.params) if x is not None]
    count, state_size = len(problem.params), problem.y0.shape[1]

    def with_tangent(function: Callable[..., Array]) -> Callable[..., Array]:
        def augmented(params: Params, *arguments: Any) -> Array:
            *times, state = arguments

            def of(y: Array, values: Params) -> Array:
                swapped = dict(zip(moving, values))
                return function(tuple(swapped.get(i, params[i]) for i in range(count)), *times, y)

            y, tangent = jnp.split(state, 2)
            values = tuple(params[i] for i in moving)
            return jnp.concatenate(
                jax.jvp(of, (y, values), (tangent, params[count : count + len(moving)]))
            )

        return augmented

    def of_state(rule: EventRule) -> EventRule:
        reset = with_tangent(timed_reset(problem.system.field, rule))
        return EventRule(
            lambda params, t, y: rule.condition(params, t, y[:state_size]),
            lambda params, t, t_back, y_back, y: reset(params, t, t_back, y_back[:state_size], y),
            rule.direction,
        )

    system = dataclasses.replace(
        problem.system,
        field=with_tangent(problem.system.field),
        at_jump=problem.system.at_jump and with_tangent(problem.system.at_jump),
        events=tuple(map(of_state, problem.system.events)),
    )
    y0_dot = jnp.zeros_like(problem.y0) if tangents.y0 is None else tangents.y0
    augmented = problem.add_params(
        tuple(jax.tree.leaves(tangents.params)), tuple(problem.batch.levels[i] for i in moving)
    ).replace(system=system, y0=jnp.concatenate([problem.y0, y0_dot], axis=1))
    return solve_problem(augmented, settings).ys[..., state_size:] * scale
