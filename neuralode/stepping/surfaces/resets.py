"""What crossing a surface does to the state, and the derivative of that.

A change that raises the surface's function by `d` delays the crossing by `-d / rate`. During the
delay the state follows the field from before it, not the one after it. This is the saltation matrix
of Aizerman and Gantmakher 1958; see Kong, Payne, Zhu and Johnson 2024 for a modern account.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.problem import Params, PerSample, Problem, Sides, States, System
from neuralode.stepping.dense import Crossing


def has_resets(system: System) -> bool:
    """Whether a crossing can change the state or its derivatives."""
    return bool(system.events or (system.switches and system.switches.discontinuous.any()))


def cross_surfaces(problem: Problem, t: PerSample, y: States, crossing: Crossing | None) -> States:
    """The state after whatever was crossed at `t`, from the state `y` that reached it."""
    system = problem.system
    if crossing is None or not has_resets(system):
        return y

    def of_sample(params: Params, t: Array, y: Array, fired: Array, sides: Sides) -> Array:
        for i, rule in enumerate(system.events):
            reset = timed_reset(system, rule.reset, rule.condition)
            y = jnp.where(fired[i], reset(params, t, sides, y), y)
            modes = jnp.where(fired[i], sides.modes_after, sides.modes_before)
            sides = sides._replace(modes_before=modes)
        if system.switches is not None and system.switches.discontinuous.any():
            reset = timed_reset(system, system.switches.reset)
            y = jnp.where((sides.switch >= 0) & ~fired.any(), reset(params, t, sides, y), y)
        return y

    sides = crossing.sides._replace(t_back=problem.direction * crossing.sides.t_back)
    rows = (problem.user_time(t), y, crossing.fired, sides)
    return problem.batch.map(of_sample, problem.params, *rows)


def timed_reset(
    system: System, reset: Callable[..., Array], condition: Callable[..., Array] | None = None
) -> Callable[..., Array]:
    """`reset(params, t, sides, y)`, with a derivative that knows that its time moves too."""

    def surface(params: Params, t: Array, sides: Sides, y: Array) -> Array:
        """A condition that jumps across zero does so at one of its switches."""
        value = jnp.zeros_like(t) if condition is None else condition(params, t, y)
        if system.switches is None or not system.switches.discontinuous.any():
            return value
        gaps = system.switches.field(params, t, y, sides.modes_before)[2]
        return jnp.where(sides.switch >= 0, gaps[jnp.maximum(sides.switch, 0)], value)

    timed = jax.custom_jvp(reset)

    @timed.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        (params, t, sides, y), (params_dot, _, _, y_dot) = primals, tangents
        arriving = system.slope(params, t + sides.t_back, y + sides.y_back, sides.modes_before)
        by_t, by_y = jax.grad(surface, (1, 3))(params, t, sides, y)
        rate = by_t + jnp.sum(by_y * arriving)
        _, raised = jax.jvp(lambda p, y: surface(p, t, sides, y), (params, y), (params_dot, y_dot))
        delay = -raised * jnp.where(rate == 0, 0, 1 / jnp.where(rate == 0, 1, rate))
        after, after_dot = jax.jvp(
            lambda params, t, y: reset(params, t, sides, y),
            (params, t, y),
            (params_dot, delay, y_dot + arriving * delay),
        )
        return after, after_dot - system.slope(params, t, after, sides.modes_after) * delay

    return timed
