"""Measured inputs u(t) for a field to call. They tell the solver where they are not smooth."""

from typing import Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from neuralode.core.batch import along
from neuralode.core.choices import unknown_choice
from neuralode.internals.lookup import lookup
from neuralode.solving.arguments import is_traced

KINDS = ("held", "linear", "cubic")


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
        latest = lookup(self.ts, jnp.asarray(t, jnp.result_type(t, self.ts))) - 1
        left = jnp.maximum(latest, 0)
        if self.kind == "held":
            return self.values[left]
        width, secant = self._interval(left)
        since = along(jnp.where(latest < 0, 0, t - self.ts[left]) * (width > 0), secant)
        line = self.values[left] + since * secant
        if self.kind == "linear":
            return line
        theta = since / along(jnp.where(width > 0, width, 1), secant)
        bends = [self._tangent(i) - secant for i in (left, left + 1)]
        return line + since * (1 - theta) * ((1 - theta) * bends[0] - theta * bends[1])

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
