"""The user's field, running cost and events as programs over one flat state."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.core.problem import EventRule, Params, System
from neuralode.internals.tracing import Program, trace
from neuralode.solving.hybrid import Event
from neuralode.solving.layout import Layout


class FullState(NamedTuple):
    """The user's state, and what is solved for beside it.

    An event that stops the solve is a reset that sets `stopped`, after which nothing moves. Its
    time and state are then just final values, with derivatives like any others.
    """

    y: PyTree
    cost: Any = None
    stop_time: Any = None
    stopped: Any = None  # zero, or one more than the index of the event that stopped it

    def unless_stopped(self, value: PyTree, otherwise: PyTree) -> PyTree:
        if self.stopped is None:
            return value
        return jax.tree.map(lambda a, b: jnp.where(self.stopped > 0.5, b, a), value, otherwise)


class Equations(NamedTuple):
    layout: Layout
    programs: tuple[Program, ...]  # the field, then each event's condition and reset
    directions: tuple[int, ...]

    @property
    def field(self) -> Program:
        return self.programs[0]

    def system(self) -> System:
        """The programs as functions of all their parameters, joined in order."""
        stops = np.cumsum([program.parameters for program in self.programs])

        def bound(program: Program, stop: int) -> Callable[..., Array]:
            own = slice(stop - program.parameters, stop)
            return lambda params, t, *rest: program(params[own], t, rest[-1])

        field, *others = map(bound, self.programs, stops)
        events = tuple(map(EventRule, others[::2], others[1::2], self.directions))
        # A condition on time alone can oscillate unseen, just as forcing can.
        return System(
            field, any(x.uses_time for x in (self.field, *self.programs[1::2])), events=events
        )


def trace_equations(
    field: Callable[..., PyTree],
    cost: Callable[..., Any] | None,
    events: Sequence[Event],
    args: Any,
    y0: PyTree,
) -> tuple[Equations, FullState, Params]:
    """The equations, the full initial state, and every array that the equations read."""
    field, own = with_args(field, args, "field"), Layout.of(y0)
    zero = np.zeros((), own.dtype)
    stop = zero if any(event.reset is None for event in events) else None
    start = FullState(y0, None if cost is None else zero, stop, stop)
    layout = needed = Layout.of(start)

    def slope(t: Array, state: FullState) -> FullState:
        nonlocal needed
        rate = None if cost is None else _scalar(with_args(cost, args, "cost")(t, state.y), "cost")
        still = None if stop is None else jnp.zeros((), layout.dtype)
        slopes = FullState(own.matched(field(t, state.y), "the field"), rate, still, still)
        needed = layout.widened(slopes)
        return state.unless_stopped(slopes, jax.tree.map(jnp.zeros_like, slopes))

    def traced(function: Callable[[Array, FullState], Any]) -> tuple[Program, Params]:
        def flat(t: Array, y: Array) -> Array:
            result = function(t, layout.unflatten(y))
            return layout.flatten(result) if isinstance(result, FullState) else result

        shapes = ((), (sum(layout.sizes),))
        return trace(flat, *(jax.ShapeDtypeStruct(shape, layout.dtype) for shape in shapes))

    traces = [traced(slope)]
    while needed != layout:
        layout = needed
        traces = [traced(slope)]
    for index, event in enumerate(events):
        traces += map(traced, _event_functions(event, index, args, own))
    programs, params = zip(*traces)
    directions = tuple(event.direction for event in events)
    return Equations(layout, programs, directions), start, sum(params, ())


def _event_functions(event: Event, index: int, args: Any, own: Layout) -> tuple[Callable, Callable]:
    def condition(t: Array, state: FullState) -> Array:
        value = _scalar(with_args(event.condition, args, "condition")(t, state.y), "a condition")
        if jnp.result_type(value).kind == "b":
            raise TypeError("a condition must return a number that crosses zero, not True or False")
        return state.unless_stopped(jnp.asarray(value).astype(t.dtype), 1)

    def reset(t: Array, state: FullState) -> FullState:
        if event.reset is None:
            after = state._replace(stop_time=t, stopped=jnp.full_like(t, index + 1))
        else:
            y = with_args(event.reset, args, "reset")(t, state.y)
            after = state._replace(y=own.matched(y, "the reset"))
        return state.unless_stopped(after, state)

    return condition, reset


def _scalar(value: Any, name: str) -> Any:
    if not jax.tree_util.all_leaves([value]) or np.shape(value) != ():
        raise ValueError(f"{name} must return one number, not {jax.tree.map(np.shape, value)}")
    return value


def with_args(function: Callable[..., Any], args: Any, name: str) -> Callable[[Array, PyTree], Any]:
    """`function` of `(t, y)`. It gets `args` if it takes them, even None, as in diffrax."""
    if not callable(function):
        raise TypeError(f"{name} must be callable as {name}(t, y), not a {type(function).__name__}")
    signature = inspect.signature(function)

    def accepts(count: int) -> bool:
        try:
            signature.bind(*[None] * count)
        except TypeError:
            return False
        return True

    if accepts(3) and (args is not None or not accepts(2)):
        return lambda t, y: function(t, y, args)
    if accepts(2) and (args is None or name != "field"):
        return function
    call = "t, y" if args is None else "t, y, args"
    raise TypeError(f"{name} must be callable as {name}({call}), but it takes {signature}")
