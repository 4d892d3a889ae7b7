"""A table with one row a sample, in a DataFrame, to a `Dataset`."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuralode.data.columns import Column, Header, choices
from neuralode.data.dataset import DataError, Dataset
from neuralode.data.numeric import NumberReader
from neuralode.data.options import Names, Options, Roles
from neuralode.data.series import assemble, label_series, one_per_series
from neuralode.data.times import Times, read_times

_TIME_NAMES = ("time", "t", "date", "datetime", "timestamp", "year", "day", "hour")


def from_frame(
    frame: pd.DataFrame,
    time: str | None = None,
    observe: Names = None,
    id: Names = None,
    covariates: Names = (),
    inputs: Names = (),
    interval: float | str | None = None,
    **options: Any,
) -> Dataset:
    """Series from a DataFrame with one row a sample. The keywords are those of `read_csv`.

    Named levels of the index count as columns, and an unnamed index of dates as the time.
    """
    roles = Roles.checked(time, observe, id, covariates, inputs, interval)
    if isinstance(frame, pd.Series):
        frame = frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            f"from_frame needs a pandas DataFrame, not {type(frame).__name__}. "
            "Use read_csv for a file and from_arrays for arrays"
        )
    header = [str(label) for label in frame.columns]
    cells = [frame.iloc[:, position] for position in range(len(header))]
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None and values.dtype.kind in "mM" and "time" not in map(str.casefold, header):
            name = "time"
        if name is not None and str(name) not in header:
            header.append(str(name))
            cells.append(pd.Series(values, frame.index))
    table = [Column("the DataFrame", name, column) for name, column in zip(header, cells)]
    if frame.empty:
        raise DataError("the DataFrame has no data")
    roles = complete_roles(roles, Header(header, "the DataFrame"))
    return from_columns(table, roles, Options.checked(options))


def complete_roles(roles: Roles, header: Header) -> Roles:
    """Check the named columns, and choose those that were left to us."""
    source, labels = header.source, header.labels
    taken: dict[int, str] = {}
    for name in roles.named:
        position = header.find(name)
        if taken.setdefault(position, name) != name:
            raise DataError(
                f"{source}: {taken[position]!r} and {name!r} are both column {labels[position]!r}"
            )
    if roles.time is None and roles.interval is None:
        likely = {i for name in _TIME_NAMES for i in header.matching(name)} - set(taken)
        if len(likely) != 1:
            raise DataError(
                f"{source}: name the time column with time=, or give a fixed step with "
                f"interval=. {choices('time', labels)}"
            )
        return complete_roles(dataclasses.replace(roles, time=labels[likely.pop()]), header)
    rest = tuple(name for i, name in enumerate(labels) if name and i not in taken)
    if not (roles.observe or rest):
        raise DataError(f"{source} has no column left to observe")
    return dataclasses.replace(roles, observe=roles.observe or rest)


def from_columns(
    table: Sequence[Column], roles: Roles, options: Options, expect_commas: bool = False
) -> Dataset:
    """Series from the columns of a table, given complete roles."""
    source = table[0].source
    header = Header([column.name for column in table], source)
    named = {name: table[header.find(name)] for name in roles.named}
    if roles.time is not None:
        used = ~np.all([_empty(column) for column in named.values()], axis=0)
        if not used.any():
            raise DataError(f"{source} has no values in the columns {list(named)}")
        if not used.all():
            named = {n: dataclasses.replace(c, cells=c.cells[used]) for n, c in named.items()}

    measured = [column for name, column in named.items() if name not in roles.id]
    numbers = NumberReader(measured, options, expect_commas)
    rows = len(named[roles.observe[0]].cells)
    series, ids = label_series([named[name] for name in roles.id], rows)
    if roles.time is not None:
        times = read_times(named[roles.time], numbers, options, coded_dates=True)
        if not roles.id:
            _warn_of_merged_series(times.values, source)
    elif isinstance(roles.interval, str):
        column = named[roles.interval]
        steps = one_per_series(column, numbers, series, ids, "For uneven steps, use time=")
        column.refuse(numbers.read(column) <= 0, "is not a positive interval")
        times = evenly_spaced(series, steps[series], options)
    else:
        times = evenly_spaced(series, roles.interval, options)

    observed, inputs, covariates = (
        {name: named[name] for name in names}
        for names in (roles.observe, roles.inputs, roles.covariates)
    )
    return assemble(series, ids, times, observed, inputs, covariates, numbers, options.fill_inputs)


def evenly_spaced(series: np.ndarray, interval: Any, options: Options) -> Times:
    """Times that start at zero in each series and follow the order of the rows."""
    if options.origin is not None:
        raise DataError("origin= applies to a time column of dates, not to interval=")
    return Times(pd.Series(series).groupby(series).cumcount().to_numpy(float) * interval)


def _empty(column: Column) -> np.ndarray:
    return column.text == "" if column.cells.dtype.kind == "O" else column.cells.isna().to_numpy()


def _warn_of_merged_series(ts: np.ndarray, source: str) -> None:
    steps = np.diff(ts)
    if (steps < 0).any() and (steps > 0).any() and len(np.unique(ts)) < len(ts):
        warnings.warn(
            f"{source}: the times start over and repeat, and are read as replicates of one "
            "series. If there are several series, name their column with id=",
            stacklevel=4,
        )
