"""Which measurements are fitted, and which are held out."""

import numpy as np

from neuralode.data import Dataset
from neuralode.settings.fitting import HoldoutSettings
from neuralode.settings.validation import SettingsError


def fitted_lengths(data: Dataset, settings: HoldoutSettings, seed: int) -> np.ndarray:
    """How many rows at the beginning of each series are fitted."""
    if not settings.holdout:
        return data.lengths
    if (settings.holdout_by or ("series" if len(data) > 1 else "time")) == "time":
        kept = data.lengths - np.maximum(1, np.round(settings.holdout * data.lengths)).astype(int)
        return np.maximum(kept, 1)
    if len(data) == 1:
        raise SettingsError("one series cannot be held out by series; use holdout_by='time'")
    count = min(max(1, round(settings.holdout * len(data))), len(data) - 1)
    return np.where(np.random.default_rng(seed).permutation(len(data)) < count, 0, data.lengths)


def leading_rows(data: Dataset, lengths: np.ndarray) -> np.ndarray:
    """True for the first `lengths` rows of each series."""
    return np.arange(len(data.row_ts)) < (data.starts + lengths)[data.row_series]


def truncated(data: Dataset, lengths: np.ndarray) -> Dataset:
    """The first `lengths` rows of each series, without the series that this leaves empty."""
    return data.with_rows(leading_rows(data, lengths), lengths=lengths)[np.flatnonzero(lengths)]
