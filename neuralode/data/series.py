"""Rows of numbers to a `Dataset`: grouped into series, sorted by time, gaps in inputs filled."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuralode.data.columns import Column
from neuralode.data.dataset import DataError, Dataset
from neuralode.data.labels import is_text, levels
from neuralode.data.numeric import NumberReader
from neuralode.data.times import Times
from neuralode.settings.reading import Reading


class Parts(NamedTuple):
    """The columns of each role, by name."""

    observed: dict[str, Column]
    inputs: dict[str, Column]
    covariates: dict[str, Column]
    doses: dict[str, Column]


def assemble(
    series: np.ndarray,
    ids: tuple[Any, ...],
    times: Times,
    parts: Parts,
    numbers: NumberReader,
    options: Reading,
) -> Dataset:
    """Build the dataset from one series number and time a row, and the columns by role."""
    order = np.lexsort((times.values, series))
    ts, sorted_series = times.values[order], series[order]

    ys, limits = np.empty((2, len(order), len(parts.observed)))
    for i, (name, column) in enumerate(parts.observed.items()):
        ys[:, i], limits[:, i] = (values[order] for values in numbers.read_censored(column))
        if np.isnan(np.fmin(ys[:, i], limits[:, i])).all() and not parts.doses:
            raise DataError(f"{column.source}: column {name!r} has no values")

    def table(columns: dict[str, Column]) -> np.ndarray:
        return np.reshape([numbers.read(c) for c in columns.values()], (-1, len(order))).T[order]

    written = table(parts.inputs)
    us = np.empty_like(written)
    for i, column in enumerate(parts.inputs.values()):
        us[:, i] = filled(written[:, i], ts, sorted_series, options.fill_inputs or "linear")
        _require_values(us[:, i], sorted_series, ids, column)

    constants: dict[str, np.ndarray] = {}
    for name, column in parts.covariates.items():
        constants |= _covariate(name, column, numbers, series, ids, options)

    return Dataset(
        row_ts=ts,
        row_ys=ys,
        row_inputs=us,
        covariates=np.reshape([*constants.values()], (-1, len(ids))).T,
        lengths=np.bincount(series, minlength=len(ids)),
        ids=ids,
        names=tuple(parts.observed),
        input_names=tuple(parts.inputs),
        covariate_names=tuple(constants),
        origin=times.origin,
        time_unit=times.unit,
        row_doses=np.nan_to_num(table(parts.doses)),
        dose_names=tuple(parts.doses),
        row_limits=limits,
        row_gaps=np.isnan(written) & (options.fill_inputs is None),
    )


def side_by_side(data: Dataset) -> Dataset:
    """Joins the rows of a long table that hold different quantities at one time."""
    shown = ~np.isnan(np.fmin(data.row_ys, data.row_limits))
    keys = pd.DataFrame({"series": data.row_series, "t": data.row_ts, "which": shown.argmax(1)})
    keys["replicate"] = keys[shown.any(1)].groupby(list(keys)).cumcount()
    joined = keys.fillna(0).groupby(["series", "t", "replicate"]).ngroup().to_numpy()
    rows = np.unique(joined, return_index=True)[1]

    def combined(values: np.ndarray, how: str) -> np.ndarray:
        return pd.DataFrame(values).groupby(joined).agg(how).to_numpy(float)

    written = combined(np.where(data.row_gaps, np.nan, data.row_inputs), "last")
    return data.with_rows(
        rows,
        lengths=np.bincount(data.row_series[rows]),
        row_ys=combined(data.row_ys, "first"),
        row_limits=combined(data.row_limits, "first"),
        row_doses=combined(data.row_doses, "sum"),
        row_inputs=np.where(np.isnan(written), data.row_inputs[rows], written),
        row_gaps=np.isnan(written),
    )


def _covariate(
    name: str,
    column: Column,
    numbers: NumberReader,
    series: np.ndarray,
    ids: tuple[Any, ...],
    options: Reading,
) -> dict[str, np.ndarray]:
    """Each series' value. Text becomes one covariate for each level, which is 1 or 0."""
    codes, labels = levels(column, options) if is_text(column, options) else (None, ())
    values = numbers.read(column) if codes is None else np.where(codes < 0, np.nan, codes)
    advice = "A value that changes with time belongs in inputs=, and a dose in doses="
    firsts = one_per_series(column, values, series, ids, advice)
    written = ~np.isnan(values)
    count = np.bincount(series, written)
    partly = (count > 1) & (count < np.bincount(series)) & (not options.fill_covariates)
    column.refuse(
        written & partly[series],
        "is on several rows of its series but not on all. If it is given at each of these times, "
        "name it in doses=; if it is one value for the series, pass fill_covariates=True",
    )
    return {f"{name}={x}": 1.0 * (firsts == i) for i, x in enumerate(labels)} or {name: firsts}


def one_per_series(
    column: Column, values: np.ndarray, series: np.ndarray, ids: tuple[Any, ...], advice: str
) -> np.ndarray:
    """The value that each series has in this column, on one of its rows or on many."""
    firsts = pd.Series(values).groupby(series).first().to_numpy()
    _require_values(firsts, np.arange(len(ids)), ids, column)
    differs = ~np.isnan(values) & (values != firsts[series])
    if differs.any():
        which = series[differs.argmax()]
        first = column.text[np.argmax((series == which) & ~np.isnan(values))]
        problem = f"differs from {first:.60} earlier in series {ids[which]!r}. {advice}"
        raise column.error(differs.argmax(), problem)
    return firsts


def _require_values(
    values: np.ndarray, series: np.ndarray, ids: tuple[Any, ...], column: Column
) -> None:
    if (gaps := np.isnan(values)).any():
        where = f" in series {ids[series[gaps.argmax()]]!r}" if len(ids) > 1 else ""
        raise DataError(f"{column.source}: column {column.name!r} has no values{where}")


def filled(values: np.ndarray, ts: np.ndarray, series: np.ndarray, method: str) -> np.ndarray:
    """Fill gaps within each series, holding the nearest value beyond either end."""
    gaps = np.isnan(values)
    if method == "zero" or not gaps.any():
        return np.where(gaps, 0.0, values)
    known = pd.DataFrame({"t": np.where(gaps, np.nan, ts), "u": values}).groupby(series)
    before, after = known.ffill(), known.bfill()
    (t0, u0), (t1, u1) = before.fillna(after).to_numpy().T, after.fillna(before).to_numpy().T
    if method == "previous":
        return u0
    return u0 + (u1 - u0) * np.divide(ts - t0, t1 - t0, out=np.zeros_like(ts), where=t1 > t0)
