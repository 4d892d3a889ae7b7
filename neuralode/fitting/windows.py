"""Stretches of series, gathered into padded batches only when a step needs them."""

from typing import NamedTuple

import numpy as np

from neuralode.data import Dataset
from neuralode.fitting.model.ode import Drive


class Windows(NamedTuple):
    """Each runs from row `first` to row `last` of the data, both included."""

    series: np.ndarray
    first: np.ndarray
    last: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.last - self.first + 1

    def rows(self, width: int) -> np.ndarray:
        """(windows, width) rows, padded by repeating the last."""
        return np.minimum(self.first[:, None] + np.arange(width), self.last[:, None])

    def drive(self, data: Dataset, width: int) -> Drive:
        rows, t0 = self.rows(width), data.row_ts[self.first]
        ts = data.row_ts[rows] - t0[:, None]
        doses = data.row_doses[rows] * (np.arange(width) < self.lengths[:, None])[..., None]
        return Drive(t0, ts, data.row_inputs[rows], data.covariates[self.series], doses)


def beginnings(data: Dataset, share: float = 1.0) -> Windows:
    """The first `share` of each series."""
    lengths = np.minimum(np.maximum(np.ceil(share * data.lengths).astype(int), 4), data.lengths)
    return Windows(np.arange(len(data)), data.starts, data.starts + lengths - 1)


def segments(data: Dataset, intervals: int) -> Windows:
    """Every series cut into pieces, each of which ends on the row where the next begins."""
    counts = np.maximum(1, -(-(data.lengths - 1) // intervals))
    series = np.repeat(np.arange(len(data)), counts)
    number = np.arange(len(series)) - (np.cumsum(counts) - counts)[series]
    first = data.starts[series] + number * intervals
    ends = data.starts + data.lengths - 1
    return Windows(series, first, np.minimum(first + intervals, ends[series]))


def padded_widths(lengths: np.ndarray) -> np.ndarray:
    """What to pad each window to. Within a factor of 8 they share a width, to compile once."""
    groups = np.log(np.maximum(lengths.max() / np.maximum(lengths, 8), 1)) // np.log(8)
    widths = np.empty_like(lengths)
    for group in np.unique(groups):
        widths[groups == group] = lengths[groups == group].max()
    return widths
