"""What an event does to the state, and the derivative of that."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.problem import EventRule, Params, Problem
from neuralode.stepping.dense import Crossing


def cross_events(problem: Problem, t: Array, y: Array, crossing: Crossing | None) -> Array:
    """The state after the events that fired at `t`, from the state `y` that reached them."""
    if crossing is None:
        return y

    def of_sample(params: Params, t: Array, y: Array, fired: Array, *approach: Array) -> Array:
        for i, rule in enumerate(problem.system.events):
            reset = timed_reset(problem.system.field, rule)
            y = jnp.where(fired[i], reset(params, t, *approach, y), y)
        return y

    rows = (crossing.fired, problem.direction * crossing.t_back, crossing.y_back)
    return problem.batch.map(of_sample, problem.params, problem.user_time(t), y, *rows)


def timed_reset(field: Callable[..., Array], rule: EventRule) -> Callable[..., Array]:
    """An event's reset, with a derivative that knows that the event's time moves too.

    A change that raises the condition by `d` delays the event by `-d / rate`. During the delay the
    state follows the field from before the event, not the one after it.
    """
    reset = jax.custom_jvp(rule.reset)

    @reset.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        (params, t, t_back, y_back, y), (params_dot, *_, y_dot) = primals, tangents
        arriving = field(params, t + t_back, y + y_back)
        condition = functools.partial(rule.condition, params)
        _, rate = jax.jvp(condition, (t, y), (jnp.ones_like(t), arriving))
        _, raised = jax.jvp(lambda p, y: rule.condition(p, t, y), (params, y), (params_dot, y_dot))
        delay = -raised / jnp.where(rate == 0, 1, rate)
        after, after_dot = jax.jvp(
            lambda params, t, y: rule.reset(params, t, t_back, y_back, y),
            (params, t, y),
            (params_dot, delay, y_dot + arriving * delay),
        )
        return after, after_dot - field(params, t, after) * delay

    return reset
