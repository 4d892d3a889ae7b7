"""Saves, jumps and doses on one clock, which starts at zero and always increases."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from neuralode.solving.arguments import UserTimes

MOST_FOLDED = 256  # XLA would sort more constants than this as it compiles, and very slowly
# With more jumps than this, a backward step sees only the nearby rows of inputs and doses.
FEW_JUMPS = 64
# Times beyond the first are refused if one rounding of them is more than this part of the span.
LARGE_TIME, COARSEST_TIME = 2**16, 1e-3


class Clock(NamedTuple):
    origin: Array
    final: Array  # the user's last time; NaN if the times came too coarsely rounded
    direction: Array
    ts: Float[Array, " saves"]
    jumps: Float[Array, " jumps"]  # sorted
    doses: Float[Array, "jumps size"] | None  # what is added to the state at each

    @classmethod
    def of(
        cls, times: UserTimes, declared: list[Array], doses: Array | None, dtype: np.dtype
    ) -> "Clock":
        """The first of `times.jumps` are those of the `doses`. Inputs have `declared` theirs."""
        direction = jnp.where(times.ts[-1] < 0, -1, 1).astype(dtype)
        jumps = jnp.concatenate([times.jumps, *(x - times.origin for x in declared)])
        ts, jumps = (direction * x.astype(dtype) for x in (times.ts, jumps))
        if len(jumps) > MOST_FOLDED:
            jumps = jax.lax.optimization_barrier(jumps)
        if doses is not None:
            jumps = jumps.at[: len(doses)].set(_onto_saves(jumps[: len(doses)], ts, times))
        in_order = jnp.sort(jumps, stable=True)
        if len(jumps) > FEW_JUMPS:  # so that a step passes at most one row
            repeated = jnp.diff(in_order, prepend=-jnp.inf) == 0
            in_order = jnp.sort(jnp.where(repeated, jnp.inf, in_order), stable=True)
        if doses is not None:
            # Doses at one time act as one, at the first of the jumps that lie there.
            slots = jnp.searchsorted(in_order, jumps[: len(doses)])
            doses = jax.ops.segment_sum(doses, slots, len(jumps))

        size = jnp.abs(times.origin) * 1.0
        rounding = times.rounding * size
        coarse = (size >= LARGE_TIME) & jnp.where(
            ts[-1] > 0, rounding > COARSEST_TIME * ts[-1], rounding >= 1
        )
        final = jnp.where(coarse, jnp.nan, jax.lax.stop_gradient(times.given[-1]).astype(dtype))
        return cls(jnp.asarray(times.origin).astype(dtype), final, direction, ts, in_order, doses)

    @property
    def is_long(self) -> bool:
        return len(self.jumps) > FEW_JUMPS

    def middles(self) -> Float[Array, " stretches"]:
        """A time of the user's inside each stretch: before the first jump, and after each."""
        ends = jnp.clip(jnp.pad(self.jumps, 1, constant_values=(0, jnp.inf)), 0, self.ts[-1])
        return jax.lax.stop_gradient(self.origin + self.direction * (ends[:-1] + ends[1:]) / 2)

    def boundaries(self) -> Float[Array, " jumps"]:
        """The jumps in the user's time, times the direction so that they increase."""
        return jax.lax.stop_gradient(self.direction * self.origin + self.jumps)


def _onto_saves(doses: Array, ts: Array, times: UserTimes) -> Array:
    """A dose that only rounding parts from a save, or from the start, is at that very time."""
    fixed, ts = jax.lax.stop_gradient((doses, ts))
    index = jnp.searchsorted(ts, fixed)
    before, after = ts[jnp.maximum(index - 1, 0)], ts[jnp.minimum(index, len(ts) - 1)]
    nearest = jnp.where(fixed - before < after - fixed, before, after)
    rounding = (
        times.rounding * jnp.abs(times.origin)
        + (times.rounding + jnp.finfo(ts.dtype).eps) * nearest
    )
    return jnp.where(jnp.abs(fixed - nearest) <= rounding, nearest + (doses - fixed), doses)
