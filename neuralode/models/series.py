"""The form in which the sequence models take one irregular, partly observed series."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike

from neuralode.solving.arguments import as_times, is_traced


class Series(NamedTuple):
    ts: Array  # counted from the first row
    ys: Array  # zero where missing
    mask: Array  # of the same shape as `ys`

    def log_likelihood(self, means: Array, log_noise: Array) -> Array:
        """Of the observed values, under normal noise."""
        return jnp.sum(norm.logpdf(self.ys, means, jnp.exp(log_noise)), where=self.mask)


def checked_series(ts: ArrayLike, ys: ArrayLike, mask: ArrayLike | None, channels: int) -> Series:
    """A value is missing if it is NaN or `mask`, given for each value or each row, is false."""
    times, values = as_times(ts, "ts"), jnp.asarray(ys)
    if times.ndim != 1 or not times.size or values.shape != (len(times), channels):
        raise ValueError(
            f"this model takes ts of shape (rows,) and ys of shape (rows, {channels}), with at "
            f"least one row, not {times.shape} and {values.shape}. For a batch, use jax.vmap"
        )
    seen = ~jnp.isnan(values)
    if mask is not None:
        if np.shape(mask) not in (times.shape, values.shape):
            raise ValueError(
                f"mask must have shape {times.shape} or {values.shape}, not {np.shape(mask)}"
            )
        seen &= jnp.asarray(mask, bool).reshape(len(times), -1)
    if not is_traced(times):
        _check_order(np.asarray(times, float))
    return Series(elapsed(times, times), jnp.where(seen, values, 0.0), seen)


def elapsed(at: ArrayLike, ts: ArrayLike) -> Array:
    """`at - ts[0]`. NumPy times are subtracted before they are rounded, so timestamps work."""
    at, start = as_times(at, "the times"), as_times(ts, "ts")[0]
    return jnp.asarray((at - start) * 1.0)


def prediction_offsets(at: ArrayLike, ts: ArrayLike) -> Array:
    if not as_times(at, "at").ndim:
        raise ValueError("at must list the times to predict, such as [5.0]")
    return elapsed(at, ts)


def _check_order(ts: np.ndarray) -> None:
    in_order = np.isfinite(ts) & (np.diff(ts, prepend=ts[0]) >= 0)
    if not in_order.all():
        row = np.argmin(in_order)
        raise ValueError(
            f"a series' times must be finite and never fall, but ts[{row}] is {ts[row]:g}. Pad a "
            "short series by repeating its last time"
        )
