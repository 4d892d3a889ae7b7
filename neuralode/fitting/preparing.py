"""A dataset as a model needs it: its columns, its start, its inputs filled, its doses in place."""

import dataclasses
import datetime

import numpy as np

from neuralode.data import Dataset
from neuralode.data.series import filled
from neuralode.settings.validation import SettingsError, find_name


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
    return data.with_rows(
        np.insert(np.arange(len(data.row_ts)), data.starts, data.starts),
        row_ts=np.insert(data.row_ts, data.starts, time),
        row_ys=np.insert(data.row_ys, data.starts, np.nan, axis=0),
        row_limits=np.insert(data.row_limits, data.starts, np.nan, axis=0),
        row_doses=np.insert(data.row_doses, data.starts, 0, axis=0),
        lengths=data.lengths + 1,
    )


def aligned(other: Dataset, data: Dataset) -> Dataset:
    """`other` with the columns and the time axis of `data`.

    Columns are matched by name where the names are the same, and otherwise by position.
    """
    if not other.names:  # a design: only what acts on the series
        blank = np.full((len(other.row_ts), len(data.names)), np.nan)
        other = dataclasses.replace(other, row_ys=blank, row_limits=blank, names=data.names)
    other = _with_levels(other, data.covariate_names)
    changes: dict[str, object] = {}
    for arrays, label in [
        (["row_ys", "row_limits"], "names"),
        (["row_inputs", "row_gaps"], "input_names"),
        (["covariates"], "covariate_names"),
        (["row_doses"], "dose_names"),
    ]:
        ours, theirs = ([name.casefold() for name in getattr(d, label)] for d in (data, other))
        reordered = ours != theirs and set(ours) == set(theirs)
        moved = any(name in ours and name != own for name, own in zip(theirs, ours))
        if len(ours) != len(theirs) or (moved and not reordered):
            raise SettingsError(
                f"the model was made for the columns {list(getattr(data, label))}, but the other "
                f"data has {list(getattr(other, label))}"
            )
        for values in arrays if reordered else ():
            changes[values] = getattr(other, values)[:, [theirs.index(name) for name in ours]]
        changes[label] = getattr(data, label)
    if data.origin is not None and other.origin is not None:
        changes["row_ts"] = data.to_times(other.to_dates(other.row_ts))
    changes |= {"origin": data.origin, "time_unit": data.time_unit}
    return dataclasses.replace(other, **changes)  # type: ignore[arg-type]


def _with_levels(other: Dataset, names: tuple[str, ...]) -> Dataset:
    """Other series need not show every level of a text covariate, but may bring no new one."""
    texts = {name.partition("=")[0] for name in other.covariate_names if "=" in name}
    levels = [name for name in names if "=" in name and name.partition("=")[0] in texts]
    present = [
        levels[find_name(name, levels, "a level that the model knows")] if "=" in name else name
        for name in other.covariate_names
    ]
    absent = [name for name in levels if name not in present]
    covariates = np.pad(other.covariates, [(0, 0), (0, len(absent))])
    return dataclasses.replace(other, covariates=covariates, covariate_names=(*present, *absent))


def with_inputs_filled(data: Dataset, interpolation: str) -> Dataset:
    """Fills each gap with what interpolating the written values gives there."""
    if not data.row_gaps.any():
        return data
    ts, series, inputs = data.row_ts, data.row_series, data.row_inputs.copy()
    for name, values, gaps in zip(data.input_names, inputs.T, data.row_gaps.T):
        written = np.where(gaps, np.nan, values)
        if interpolation == "held":
            firsts = np.unique(series[~gaps], return_index=True)[1]
            for late in np.flatnonzero(ts[~gaps][firsts] > ts[data.starts]):
                raise SettingsError(
                    f"the input {name!r} has no value at the start of series {data.ids[late]!r}. "
                    "Write one there, such as 0, or read the data with fill_inputs='previous' to "
                    "take its first value"
                )
            values[:] = filled(written, ts, series, "previous")
        for position in np.unique(series[gaps]) if interpolation == "cubic" else ():
            rows = slice(data.starts[position], data.starts[position] + data.lengths[position])
            knots, first = np.unique(ts[rows][~gaps[rows]], return_index=True)
            if len(knots) > 2:
                from scipy.interpolate import CubicHermiteSpline  # slow to import

                known = values[rows][~gaps[rows]][first]
                curve = CubicHermiteSpline(knots, known, np.gradient(known, knots))
                values[rows][gaps[rows]] = curve(ts[rows][gaps[rows]].clip(knots[0], knots[-1]))
    return dataclasses.replace(data, row_inputs=inputs, row_gaps=np.zeros_like(data.row_gaps))


def with_doses_last(data: Dataset) -> Dataset:
    """Moves each dose to the last row of its time, so that no cut between rows can lose it."""
    is_last = (np.diff(data.row_ts, append=np.inf) != 0) | (
        np.diff(data.row_series, append=-1) != 0
    )
    doses = np.zeros_like(data.row_doses)
    np.add.at(doses, np.flatnonzero(is_last)[np.cumsum(is_last) - is_last], data.row_doses)
    return dataclasses.replace(data, row_doses=doses)
