"""Units in which states, inputs and rates of change are all about one."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from neuralode.data import Dataset
from neuralode.training.compiling import fresh

ROWS_SAMPLED = 50_000

Values = np.ndarray | Array  # NumPy's on the host, and JAX's once traced


class Scale(NamedTuple):
    shift: np.ndarray
    unit: np.ndarray

    def apply(self, values: Any) -> Any:
        return (values - fresh(self.shift)) / fresh(self.unit)

    def undo(self, scaled: Any) -> Any:
        return scaled * fresh(self.unit) + fresh(self.shift)


class Scaling(NamedTuple):
    state: Scale
    inputs: Scale
    covariates: Scale
    clock: Scale  # for networks that see the time
    time_scale: np.ndarray  # the time in which the state changes by about one unit


def standard_scale(values: np.ndarray) -> Scale:
    """Mean and standard deviation of each column; a constant column is its own unit."""
    mean, spread = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
    constant = spread <= 1e-12 * np.abs(mean)
    return Scale(mean, np.where(constant, np.where(mean == 0, 1.0, np.abs(mean)), spread))


def column_scale(data: Dataset) -> Scale:
    return standard_scale(np.fmin(data.row_ys, data.row_limits))


def pace(data: Dataset) -> tuple[float, int]:
    """The time scale of the data, and how many rows it takes to change appreciably.

    Differences between neighbouring rows may be mostly noise, so the lag grows until the mean
    squared change stands clear of theirs.
    """
    ts, series = data.row_ts[:ROWS_SAMPLED], data.row_series[:ROWS_SAMPLED]
    zs = column_scale(data).apply(data.row_ys[:ROWS_SAMPLED])
    found = []
    for lag in np.unique(np.geomspace(1, max(1, data.lengths.max() // 2), 40).astype(int)):
        squares = (zs[lag:] - zs[:-lag]) ** 2
        waits = ts[lag:] - ts[:-lag]
        pairs = ~np.isnan(squares) & ((series[lag:] == series[:-lag]) & (waits > 0))[:, None]
        if pairs.any():
            found.append((squares[pairs].mean(), np.average(waits, weights=pairs.sum(1)), lag))
    if not found or max(found)[0] == 0:
        return float(np.ptp(ts)) or 1.0, 1
    enough = min(found[0][0] + 0.5, max(found)[0])
    change, wait, lag = next(entry for entry in found if entry[0] >= enough)
    return float(wait / np.sqrt(change)), int(lag)
