"""Which measurements are fitted, and which are held out."""

import dataclasses
import datetime

import numpy as np

from neuralode.data import Dataset
from neuralode.settings.fitting import HoldoutSettings
from neuralode.settings.validation import SettingsError


def series_of_rows(data: Dataset) -> np.ndarray:
    return np.repeat(np.arange(len(data)), data.lengths)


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
    return np.arange(len(data.row_ts)) < (data.starts + lengths)[series_of_rows(data)]


def truncated(data: Dataset, lengths: np.ndarray) -> Dataset:
    """The first `lengths` rows of each series, without the series that this leaves empty."""
    rows = leading_rows(data, lengths)
    return dataclasses.replace(
        data,
        row_ts=data.row_ts[rows],
        row_ys=data.row_ys[rows],
        row_inputs=data.row_inputs[rows],
        lengths=lengths,
    )[np.flatnonzero(lengths)]


def as_times(data: Dataset, times: object) -> np.ndarray:
    """Numbers as they are, and calendar dates on the time axis of `data`."""
    values = np.asarray(times)
    return values.astype(float) if values.dtype.kind in "iuf" else data.to_times(values)


def starting_at(data: Dataset, start: float | datetime.datetime | None) -> Dataset:
    """Puts a row without measurements at time `start` before each series."""
    if start is None:
        return data
    time = float(as_times(data, start))
    firsts = data.row_ts[data.starts]
    if time > firsts.min():
        raise SettingsError(
            f"start is {time:g}, but series {data.ids[firsts.argmin()]!r} has a row before that, "
            f"at {firsts.min():g}"
        )
    return dataclasses.replace(
        data,
        row_ts=np.insert(data.row_ts, data.starts, time),
        row_ys=np.insert(data.row_ys, data.starts, np.nan, axis=0),
        row_inputs=np.insert(data.row_inputs, data.starts, data.row_inputs[data.starts], axis=0),
        lengths=data.lengths + 1,
    )


def aligned(other: Dataset, data: Dataset) -> Dataset:
    """`other` with the columns and the time axis of `data`.

    Columns are matched by name where the names are the same, and otherwise by position.
    """
    changes: dict[str, object] = {}
    for values, label in [
        ("row_ys", "names"),
        ("row_inputs", "input_names"),
        ("covariates", "covariate_names"),
    ]:
        ours, theirs = ([name.casefold() for name in getattr(d, label)] for d in (data, other))
        reordered = ours != theirs and set(ours) == set(theirs)
        moved = any(name in ours and name != own for name, own in zip(theirs, ours))
        if len(ours) != len(theirs) or (moved and not reordered):
            raise SettingsError(
                f"the model was made for the columns {list(getattr(data, label))}, but the other "
                f"data has {list(getattr(other, label))}"
            )
        if reordered:
            changes[values] = getattr(other, values)[:, [theirs.index(name) for name in ours]]
        changes[label] = getattr(data, label)
    if data.origin is not None and other.origin is not None:
        changes["row_ts"] = data.to_times(other.to_dates(other.row_ts))
    changes |= {"origin": data.origin, "time_unit": data.time_unit}
    return dataclasses.replace(other, **changes)  # type: ignore[arg-type]
