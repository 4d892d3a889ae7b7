"""A vector field as a layer: solved as an ODE, or stepped through as a residual network."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from neuralode.core.choices import unknown_choice
from neuralode.core.problem import Params
from neuralode.core.solution import Solution
from neuralode.internals.tracing import Program, trace
from neuralode.solving.entry import solve

Field = Callable[..., PyTree]


class ODEBlock(eqx.Module):
    """Maps `y(0)` to `y(span)` under `y' = field(t, y)`, for one sample (Chen et al. 2018).

    `options` are keywords of `solve`. Those given in a call replace those given here.

    Example:
        >>> block = ODEBlock(lambda t, y: -y, rtol=1e-5)
        >>> round(float(block(1.0, gradient="backprop")), 4)
        0.3679
    """

    field: Field
    options: dict[str, Any]
    span: float = eqx.field(static=True)

    def __init__(self, field: Field, *, span: float = 1.0, **options: Any) -> None:
        keywords = inspect.signature(solve).parameters.values()
        known = [keyword.name for keyword in keywords if keyword.kind == keyword.KEYWORD_ONLY]
        for name in options.keys() - known:
            raise TypeError(unknown_choice("option", name, ["span", *known]))
        self.field, self.options, self.span = _checked_field(field), options, _checked_span(span)

    def __call__(self, y: PyTree, **options: Any) -> PyTree:
        """The state at the end of the span, or where an event stopped it."""
        solution = self.solve(y, **options)
        end = jax.tree.map(lambda leaf: leaf[-1], solution.ys)
        if solution.event_index is None:
            return end
        stopped = solution.event_index >= 0
        return jax.tree.map(lambda a, b: jnp.where(stopped, a, b), solution.event_state, end)

    def solve(self, y: PyTree, ts: Any = None, **options: Any) -> Solution:
        """The whole `Solution`, with its statistics, at `ts` or else at both ends of the span."""
        return solve(
            self.field, y, [0.0, self.span] if ts is None else ts, **self.options | options
        )


class ResidualBlock(eqx.Module):
    """The layers `y + h * field(t, y)` with `h = span / depth`: Euler's method on an `ODEBlock`.

    One field and a `depth` give layers that share their weights. A list of fields gives each layer
    its own, as in a usual ResNet. No solver is involved, so its gradient is plain backprop.
    """

    fields: tuple[Field, ...]
    depth: int = eqx.field(static=True)
    span: float = eqx.field(static=True)

    def __init__(
        self, field: Field | Sequence[Field], depth: int | None = None, *, span: float = 1.0
    ) -> None:
        if isinstance(field, list | tuple):
            if not field:
                raise ValueError("a list of fields must hold at least one")
            if depth not in (None, len(field)):
                raise ValueError(f"depth is {depth!r}, but there are {len(field)} fields")
            fields, depth = field, len(field)
        elif isinstance(depth, numbers.Integral) and depth >= 1:
            fields = [field]
        else:
            raise ValueError(f"with one field, depth must be a count of layers, not {depth!r}")
        self.fields = tuple(map(_checked_field, fields))
        self.depth, self.span = int(depth), _checked_span(span)

    def __call__(self, y: PyTree) -> PyTree:
        if len(self.fields) == 1:  # a loop, so that depth costs no compile time
            leaves, tree = jax.tree.flatten(y)

            def layer(k: ArrayLike, *leaves: Array) -> list[Array]:
                return jax.tree.leaves(self._layer(0, k, jax.tree.unflatten(tree, leaves)))

            program, params = trace(layer, 0, *leaves)
            return jax.tree.unflatten(tree, _repeated(program, self.depth, params, leaves))
        for k in range(self.depth):
            y = self._layer(k, k, y)
        return y

    def _layer(self, which: int, k: ArrayLike, y: PyTree) -> PyTree:
        h = self.span / self.depth
        t = jnp.asarray(k * h, jnp.finfo(jnp.result_type(float, *jax.tree.leaves(y))).dtype)
        slope = self.fields[which](t, y)
        wanted, found = (jax.tree.map(jnp.shape, tree) for tree in (y, slope))
        if wanted != found:
            raise ValueError(f"the field must return the state's shape, {wanted}, not {found}")
        return jax.tree.map(lambda leaf, rate: leaf + h * rate, y, slope)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _repeated(layer: Program, depth: int, params: Params, leaves: list[Array]) -> list[Array]:
    """Programs compare by their operations, so an eager call finds this already compiled."""
    return jax.lax.fori_loop(0, depth, lambda k, x: jax.tree.leaves(layer(params, k, *x)), leaves)


def _checked_field(field: Any) -> Field:
    if not callable(field):
        raise TypeError(f"a field is called as field(t, y), but this is a {type(field).__name__}")
    return field


def _checked_span(span: Any) -> float:
    if not isinstance(span, numbers.Real) or not math.isfinite(span) or span == 0:
        raise ValueError(f"span must be a finite Python number other than zero, not {span!r}")
    return float(span)
