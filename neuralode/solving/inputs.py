"""Measured inputs u(t) for a field to call. They tell the solver where they are not smooth."""

from collections.abc import Iterator
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jaxtyping import Array, ArrayLike

from neuralode.core.batch import along
from neuralode.core.choices import unknown_choice
from neuralode.internals.tracing import Program, with_io
from neuralode.solving.arguments import is_traced
from neuralode.stepping.jumps import search

KINDS = ("held", "linear", "cubic")
MARK = "neuralode.time_since_samples"


class Input(eqx.Module):
    """A function of time through `values` sampled at `ts`, constant beyond the first and last.

    `"held"` keeps each value until the next sample, `"linear"` joins them with lines, and `"cubic"`
    with curves whose slope is continuous. A solve whose field calls it steps onto each sample.

        dose_rate = Input(ts, rates, kind="held")
        solve(lambda t, y: dose_rate(t) - k * y, y0, save_times)
    """

    ts: Array
    values: Array
    kind: str = eqx.field(static=True)

    def __init__(
        self, ts: ArrayLike, values: ArrayLike, kind: Literal["held", "linear", "cubic"] = "linear"
    ) -> None:
        if kind not in KINDS:
            raise ValueError(unknown_choice("kind of input", kind, KINDS))
        self.ts, self.values = (jnp.asarray(x) * 1.0 for x in (ts, values))
        self.kind = kind
        if self.ts.ndim != 1 or self.values.shape[:1] != self.ts.shape or not self.ts.size:
            raise ValueError(
                f"an Input needs one value for each time, but ts has shape {self.ts.shape} and "
                f"values has shape {self.values.shape}"
            )
        if not is_traced(ts):
            _check_times(np.asarray(ts), self.ts.dtype)

    def __call__(self, t: ArrayLike) -> Array:
        checkpoint_name(t - self.ts, MARK)  # read by declared_jumps; compiles to nothing
        if self.kind == "held":
            return self.values[jnp.maximum(self._count_until(t) - 1, 0)]
        left = jnp.clip(self._count_until(t) - 1, 0, len(self.ts) - 1)
        width, secant = self._interval(left)
        since = along(jnp.clip(t - self.ts[left], 0, width), secant)
        line = self.values[left] + since * secant
        if self.kind == "linear":
            return line
        theta = since / along(jnp.where(width > 0, width, 1), secant)
        bends = [self._tangent(i) - secant for i in (left, left + 1)]
        return line + since * (1 - theta) * ((1 - theta) * bends[0] - theta * bends[1])

    def _count_until(self, t: ArrayLike) -> Array:
        return search(self.ts, t, inclusive=True)

    def _interval(self, left: Array) -> tuple[Array, Array]:
        """Width and secant from sample `left` to the next; zero if there is no such interval."""
        left, right = (jnp.clip(i, 0, len(self.ts) - 1) for i in (left, left + 1))
        width, rise = self.ts[right] - self.ts[left], self.values[right] - self.values[left]
        return width, rise * along((width > 0) / jnp.where(width > 0, width, 1), rise)

    def _tangent(self, i: Array) -> Array:
        """The slope at sample `i` of the parabola through it and its neighbours."""
        (before, secant_before), (after, secant_after) = self._interval(i - 1), self._interval(i)
        share = jnp.where(before * after > 0, after, before) / jnp.where(
            before + after > 0, before + after, 1
        )
        return secant_after + along(share, secant_after) * (secant_before - secant_after)


def _check_times(ts: np.ndarray, dtype: np.dtype) -> None:
    gaps = np.diff(ts.astype(float))
    if not np.all(gaps >= 0):
        raise ValueError(
            f"an Input's times must increase, but ts[{np.argmin(gaps >= 0) + 1}] does not"
        )
    if np.any(np.abs(np.diff(ts.astype(dtype)) - gaps) > 0.01 * gaps):
        raise ValueError(
            f"{dtype} cannot tell an Input's times apart near {ts[0]:g}: subtract the start time "
            "from them, or use float64"
        )


def declared_jumps(field: Program, params: tuple[Array, ...]) -> list[Array]:
    """The times at which the inputs that `field` calls, at `t` or `a * t + b`, reach a sample."""
    if not _has_mark(field.jaxpr):
        return []
    types: list[Any] = [variable.aval for variable in field.jaxpr.invars[-2:]]
    zero, y = (jnp.zeros(x.shape, x.dtype) for x in types)
    offsets, rates = jax.jvp(
        lambda t: list(_marked_values(field.jaxpr, [*params, t, y])), (zero,), (zero + 1,)
    )
    return [
        jnp.where(rate != 0, -offset / jnp.where(rate != 0, rate, 1), jnp.inf).ravel()
        for offset, rate in zip(offsets, rates)
    ]


def _has_mark(jaxpr: core.Jaxpr) -> bool:
    here = any(equation.params.get("name") == MARK for equation in jaxpr.eqns)
    return here or any(map(_has_mark, core.subjaxprs(jaxpr)))


def _marked_values(jaxpr: core.Jaxpr, arguments: list[Any]) -> Iterator[Array]:
    """Evaluate the marked values of a program, and of the jitted functions that it calls."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    for position, equation in enumerate(jaxpr.eqns):
        inner = [x for x in core.jaxprs_in_params(equation.params) if _has_mark(x)]
        if not inner and equation.params.get("name") != MARK:
            continue
        head = with_io(jaxpr, inputs, jaxpr.eqns[:position], equation.invars)
        values = jax.core.eval_jaxpr(head, (), *arguments)
        if not inner:
            yield values[0]
        elif "jaxpr" in equation.params and "length" not in equation.params:
            consts = getattr(equation.params["jaxpr"], "consts", [])
            yield from _marked_values(inner[0], [*consts, *values])
        else:
            raise ValueError(
                f"the field calls an Input inside {equation.primitive.name}, where the solver "
                "cannot see its times. Call it before, and pass the value in"
            )
