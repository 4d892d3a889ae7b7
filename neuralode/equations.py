"""The user's field and running cost as one program over a flat state."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.problem import Params
from neuralode.state import Layout
from neuralode.tracing import Program, trace


class Equations(NamedTuple):
    field: Program
    layout: Layout
    has_cost: bool  # if so, the state is the pair of the user's state and the cost so far


def trace_equations(
    field: Callable[..., PyTree], cost: Callable[..., Any] | None, args: Any, y0: PyTree
) -> tuple[Equations, Params]:
    field = _with_args(field, args, "field")
    cost = None if cost is None else _with_args(cost, args, "cost")
    own = Layout.of(y0)
    layout = own if cost is None else Layout.of((y0, np.zeros((), np.float32)))
    needed = layout

    def flat_field(t: Array, flat: Array) -> Array:
        nonlocal needed
        state = layout.unflatten(flat)
        y = state if cost is None else state[0]
        slope = own.matched(field(t, y), "the field")
        if cost is not None:
            slope = slope, _scalar(cost(t, y), "cost")
        needed = layout.widened(slope)
        return layout.flatten(slope)

    while True:
        types = [jax.ShapeDtypeStruct(shape, layout.dtype) for shape in ((), (sum(layout.sizes),))]
        program, params = trace(flat_field, *types)
        if needed == layout:
            return Equations(program, layout, cost is not None), params
        layout = needed


def _scalar(value: Any, name: str) -> Any:
    if jax.tree.structure(value).num_nodes != 1 or value is None or np.shape(value) != ():
        raise ValueError(f"{name} must return one number, not {jax.tree.map(np.shape, value)}")
    return value


def _with_args(
    function: Callable[..., Any], args: Any, name: str
) -> Callable[[Array, PyTree], Any]:
    """`function` of `(t, y)`. It gets `args` if it takes them, as a diffrax field does even None."""
    if not callable(function):
        raise TypeError(f"{name} must be callable as {name}(t, y), not a {type(function).__name__}")
    signature = inspect.signature(function)
    for extra in ((), (args,)) if args is None else ((args,), ()):
        try:
            signature.bind(None, None, *extra)
        except TypeError:
            continue
        if extra or args is None or name != "field":
            return lambda t, y: function(t, y, *extra)  # noqa: B023
    call = "t, y" if args is None else "t, y, args"
    raise TypeError(f"{name} must be callable as {name}({call}), but it takes {signature}")
