"""The user's field, running cost and events as programs over one flat state."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.core.problem import EventRule, Params, Switches, System
from neuralode.internals.comparisons import Site
from neuralode.internals.lookup import lookup
from neuralode.internals.tracing import Program, is_constant_in_pieces, trace
from neuralode.solving.hybrid import Event
from neuralode.solving.layout import StateLayout

# Kinks are located in layers of up to this width, if there are no more than this many in all. Each
# costs a step whenever it is crossed, and among many, each matters less.
WIDEST_LAYER, MOST_KINKS = 48, 160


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
        return jax.tree.map(lambda a, b: jnp.where(self.stopped != 0, b, a), value, otherwise)


class Equations(NamedTuple):
    layout: StateLayout
    programs: tuple[Program, ...]  # the field, then each event's condition and reset
    events: tuple[tuple[int, bool], ...]  # each one's direction, and whether it stops the solve

    @property
    def field(self) -> Program:
        return self.programs[0]

    def system(self, locate_switches: bool) -> System:
        """The programs as functions of all their parameters, joined in order."""
        functions = [self._bound(i, program) for i, program in enumerate(self.programs)]
        events = tuple(
            EventRule(condition, _ignoring_sides(reset), *event)
            for condition, reset, event in zip(functions[1::2], functions[2::2], self.events)
        )
        switches, many_kinks = self._switches() if locate_switches else (None, False)
        return System(
            functions[0],
            # A condition on time alone can oscillate unseen, just as forcing can.
            uses_time=any(x.uses_time for x in (self.field, *self.programs[1::2])),
            events=events,
            switches=switches,
            many_kinks=many_kinks,
            reverse_only=self.field.has_custom_vjp,
            has_while_loop=self.field.has_while_loop,
            effects=frozenset().union(*(program.effects for program in self.programs)),
        )

    def _bound(self, index: int, program: Program) -> Callable[..., Any]:
        *starts, total = np.cumsum([0, *(x.parameters for x in self.programs)])
        rows = self.programs[index].rows

        def bound(params: Params, t: Array, *rest: Array) -> Any:
            own = params[starts[index] : starts[index] + program.parameters]
            if rows:
                stretch = lookup(params[total + 1], params[total] * t)
                own = (*own[:-rows], *(table[stretch] for table in own[-rows:]))
            return program(own, t, *rest)

        return bound

    def _switches(self) -> tuple[Switches | None, bool]:
        """Those of the field and of the conditions; and whether the field has kinks besides."""
        chosen: dict[int, list[Site]] = {}
        for index in (0, *range(1, len(self.programs), 2)):
            found = self.programs[index].comparisons
            chosen[index] = (
                [x for x in found.sites if x.size and (x.jumps or not index)] if found else []
            )
        all_kinks = [site for site in chosen[0] if not site.jumps]
        kinks = _few(all_kinks)
        chosen[0] = [site for site in chosen[0] if site.jumps or site in kinks]
        sites = [site for some in chosen.values() for site in some]
        if not sites:
            return None, bool(all_kinks)
        held = {i: self._bound(i, self.programs[i].holding(x)) for i, x in chosen.items() if x}
        splits = np.cumsum([sum(site.size for site in chosen[i]) for i in held])[:-1]

        def field(params: Params, t: Array, y: Array, modes: Array) -> tuple[Array, Array, Array]:
            parts = zip(held.values(), jnp.split(modes, splits))
            values, levels, gaps = zip(*(program(params, t, y, own) for program, own in parts))
            slope = values[0] if 0 in held else self._bound(0, self.field)(params, t, y)
            return slope, jnp.concatenate(levels), jnp.concatenate(gaps)

        jumps, timed = (
            np.repeat(flags, [site.size for site in sites])
            for flags in ([site.jumps for site in sites], [site.timed for site in sites])
        )
        return Switches(field, jumps, timed), len(kinks) < len(all_kinks)

    def tabulated(
        self, params: Params, middles: Array, boundaries: Array, direction: Array
    ) -> tuple["Equations", Params, tuple[int, ...]]:
        """With the field's inputs looked up beforehand, at the `middles` of the stretches between
        jumps. Also the new parameters, and which of them are such tables."""
        parts, count = self.field.tabulated(len(middles)), self.field.parameters
        if parts is None:
            return self, params, ()
        y = jnp.zeros(sum(self.layout.sizes), self.layout.dtype)
        rows = jax.tree.leaves(jax.vmap(lambda t: parts[0](params[:count], t, y))(middles))
        params = (*params[:count], *rows, *params[count:], direction, boundaries)
        equations = self._replace(programs=(parts[1], *self.programs[1:]))
        return equations, params, (*range(count, count + len(rows)), len(params) - 1)

    def check(self) -> None:
        """Refuse what a solve cannot honour."""
        for program in self.programs:
            if axes := program.batch_axes:
                raise ValueError(
                    f"the field communicates along the vmap axis {axes.pop()!r}, but under vmap "
                    "each sample takes its own steps. Stack the batch into one state instead"
                )
            if program.has_ordered_effects:
                raise ValueError(
                    "the field has an ordered side effect, but a solve evaluates it out of order, "
                    "and again for the gradient. Use ordered=False"
                )

    def check_conditions(self, params: Params) -> None:
        t, y = (jnp.zeros(shape, self.layout.dtype) for shape in ((), sum(self.layout.sizes)))
        for index in range(1, len(self.programs), 2):
            if is_constant_in_pieces(
                functools.partial(self._bound(index, self.programs[index]), params), t, y
            ):
                raise TypeError(
                    "a condition must pass through zero, as y - 2 does. This one is constant or "
                    "only jumps, like (y < 2) * 1.0, so its event's time would have no derivative"
                )


def _ignoring_sides(reset: Callable[..., Array]) -> Callable[..., Array]:
    return lambda params, t, sides, y: reset(params, t, y)


def _few(kinks: list[Site]) -> list[Site]:
    """Those worth locating: all in narrow layers, or failing that the lone ones."""
    for widest in (WIDEST_LAYER, 1):
        narrow = [site for site in kinks if (site.shape or (1,))[-1] <= widest]
        if sum(site.size for site in narrow) <= MOST_KINKS:
            return narrow
    return []


def trace_equations(
    field: Callable[..., PyTree],
    cost: Callable[..., Any] | None,
    events: Sequence[Event],
    args: Any,
    y0: PyTree,
    amounts: PyTree = None,
) -> tuple[Equations, FullState, Params]:
    """The equations, the full initial state, and every array that the equations read."""
    field, own = with_args(field, args, "field"), StateLayout.of(y0)
    zero = np.zeros((), own.dtype)
    stop = zero if any(event.reset is None for event in events) else None
    start = FullState(y0, None if cost is None else zero, stop, stop)
    layout = StateLayout.of(start)
    if amounts is not None:
        layout = layout.widened(start._replace(y=amounts))
    needed = layout

    def slope(t: Array, state: FullState) -> FullState:
        rate = None if cost is None else _scalar(with_args(cost, args, "cost")(t, state.y), "cost")
        still = None if stop is None else jnp.zeros((), layout.dtype)
        slopes = FullState(own.matched(field(t, state.y), "the field"), rate, still, still)
        return state.unless_stopped(slopes, jax.tree.map(jnp.zeros_like, slopes))

    def traced(function: Callable[[Array, FullState], Any]) -> tuple[Program, Params]:
        def flat(t: Array, y: Array) -> Array:
            nonlocal needed
            result = function(t, layout.unflatten(y))
            if not isinstance(result, FullState):
                return result
            needed = needed.widened(result)
            return layout.flatten(result)

        shapes = ((), (sum(layout.sizes),))
        return trace(flat, *(jax.ShapeDtypeStruct(shape, layout.dtype) for shape in shapes))

    functions = [
        slope,
        *(x for i, event in enumerate(events) for x in _event_functions(event, i, args, own)),
    ]
    programs, params = zip(*map(traced, functions))
    while needed != layout:  # a result was complex, or of higher precision
        layout = needed
        programs, params = zip(*map(traced, functions))
    kinds = tuple((event.direction, event.reset is None) for event in events)
    return Equations(layout, programs, kinds), start, sum(params, ())


def _event_functions(
    event: Event, index: int, args: Any, own: StateLayout
) -> tuple[Callable, Callable]:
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
