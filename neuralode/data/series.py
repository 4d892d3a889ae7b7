"""Rows of numbers to a `Dataset`: grouped into series, sorted by time, gaps in inputs filled."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuralode.data.columns import Column
from neuralode.data.dataset import DataError, Dataset
from neuralode.data.numeric import NumberReader
from neuralode.data.times import Times


def label_series(columns: Sequence[Column], rows: int) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each row's series number, and the ids in an order that does not depend on the rows'."""
    if not columns:
        return np.zeros(rows, int), (0,)
    labelled = [_labels(column) for column in columns]
    if len(labelled) == 1:
        return labelled[0]
    pairs = np.stack([codes for codes, _ in labelled], axis=1)
    distinct, codes = np.unique(pairs, axis=0, return_inverse=True)
    ids = (tuple(labels[code] for (_, labels), code in zip(labelled, row)) for row in distinct)
    return codes.ravel(), tuple(ids)


def _labels(column: Column) -> tuple[np.ndarray, tuple[Any, ...]]:
    column.refuse(column.text == "", "names no series. Write the id on every row")
    codes, distinct = pd.factorize(column.text)
    labels: list[Any] = list(distinct)
    # 4 and 4.0 are one subject; 04 and 4.10 stay as written.
    if all(re.fullmatch(r"-?(0|[1-9]\d{0,30})([.,]0+)?", label) for label in labels):
        labels = [int(re.split("[.,]", label)[0]) for label in labels]
        ids = sorted(set(labels))
    else:
        ids = sorted(labels, key=lambda s: (re.sub(r"\d+", lambda n: n[0].zfill(32), s), s))
    rank = {label: position for position, label in enumerate(ids)}
    return np.array([rank[label] for label in labels])[codes], tuple(ids)


def assemble(
    series: np.ndarray,
    ids: tuple[Any, ...],
    times: Times,
    observed: dict[str, Column],
    inputs: dict[str, Column],
    covariates: dict[str, Column],
    numbers: NumberReader,
    fill_inputs: str,
) -> Dataset:
    """Build the dataset from one series number and time a row, and the columns by role."""
    order = np.lexsort((times.values, series))
    ts, sorted_series = times.values[order], series[order]

    ys = np.empty((len(order), len(observed)))
    for i, column in enumerate(observed.values()):
        ys[:, i] = numbers.read(column)[order]
        if np.isnan(ys[:, i]).all():
            raise DataError(f"{column.source}: column {column.name!r} has no values")

    us = np.empty((len(order), len(inputs)))
    for i, column in enumerate(inputs.values()):
        us[:, i] = _filled(numbers.read(column)[order], ts, sorted_series, fill_inputs)
        _require_values(us[:, i], sorted_series, ids, column)

    constants = np.empty((len(ids), len(covariates)))
    for i, column in enumerate(covariates.values()):
        constants[:, i] = one_per_series(
            column, numbers, series, ids, "A value that changes with time belongs in inputs="
        )

    return Dataset(
        row_ts=ts,
        row_ys=ys,
        row_inputs=us,
        covariates=constants,
        lengths=np.bincount(series, minlength=len(ids)),
        ids=ids,
        names=tuple(observed),
        input_names=tuple(inputs),
        covariate_names=tuple(covariates),
        origin=times.origin,
        time_unit=times.unit,
    )


def one_per_series(
    column: Column, numbers: NumberReader, series: np.ndarray, ids: tuple[Any, ...], advice: str
) -> np.ndarray:
    """The value that each series has in this column, on one of its rows or on many."""
    values = numbers.read(column)
    firsts = pd.Series(values).groupby(series).first().to_numpy()
    _require_values(firsts, np.arange(len(ids)), ids, column)
    differs = ~np.isnan(values) & (values != firsts[series])
    if differs.any():
        which = series[differs.argmax()]
        problem = f"differs from {firsts[which]:.15g} earlier in series {ids[which]!r}. {advice}"
        raise column.error(differs.argmax(), problem)
    return firsts


def _require_values(
    values: np.ndarray, series: np.ndarray, ids: tuple[Any, ...], column: Column
) -> None:
    if (gaps := np.isnan(values)).any():
        where = f" in series {ids[series[gaps.argmax()]]!r}" if len(ids) > 1 else ""
        raise DataError(f"{column.source}: column {column.name!r} has no values{where}")


def _filled(values: np.ndarray, ts: np.ndarray, series: np.ndarray, method: str) -> np.ndarray:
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
