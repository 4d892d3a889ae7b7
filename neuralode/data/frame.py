"""A table with one row a sample, in a DataFrame, to a `Dataset`."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuralode.data.columns import Column, Header, Labels
from neuralode.data.dataset import DataError, Dataset
from neuralode.data.numeric import NumberReader, missing_cells
from neuralode.data.series import assemble, label_series, one_per_series
from neuralode.data.times import Times, read_times
from neuralode.settings.reading import TIME_NAMES, Reading
from neuralode.settings.validation import validate


def from_frame(
    frame: pd.DataFrame,
    time: Labels = None,
    observe: Labels = None,
    id: Labels = None,
    covariates: Labels = (),
    inputs: Labels = (),
    interval: float | str | None = None,
    **options: Any,
) -> Dataset:
    """Series from a DataFrame with one row a sample. The keywords are those of `read_csv`.

    Named levels of the index count as columns, and an unnamed index of dates as the time.
    """
    roles = dict(time=time, observe=observe, id=id, covariates=covariates, inputs=inputs)
    reading = validate(Reading, options | roles | {"interval": interval}, DataError)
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
    return from_columns(table, complete_roles(reading, Header(header, "the DataFrame")))


def complete_roles(roles: Reading, header: Header) -> Reading:
    """Check the named columns, and choose those that were left to us."""
    source, labels = header.source, header.labels
    taken: dict[int, str] = {}
    for name in roles.named:
        position = header.find(name)
        if taken.setdefault(position, name) != name:
            raise DataError(
                f"{source}: {taken[position]!r} and {name!r} are both column {labels[position]!r}"
            )
    if not roles.time and roles.interval is None:
        likely = {i for name in TIME_NAMES for i in header.matching(name)} - set(taken)
        if len(likely) != 1:
            raise DataError(
                f"{source}: name the time column with time=, or give a fixed step with "
                f"interval=. The columns are {', '.join(header.listed[:20])}"
            )
        return complete_roles(roles.model_copy(update={"time": [labels[likely.pop()]]}), header)
    rest = [name for i, name in enumerate(labels) if name and i not in taken]
    if not (roles.observe or rest):
        raise DataError(f"{source} has no column left to observe")
    return roles.model_copy(update={"observe": roles.observe or rest})


def from_columns(table: Sequence[Column], options: Reading, expect_commas: bool = False) -> Dataset:
    """Series from the columns of a table, given complete roles."""
    source = table[0].source
    header = Header([column.name for column in table], source)
    named = {name: table[header.find(name)] for name in options.named}
    if options.time and missing_cells(named[options.time[0]], options).any():
        measured = [column for name, column in named.items() if name not in options.id]
        used = ~np.all([missing_cells(column, options) for column in measured], axis=0)
        if not used.any():
            raise DataError(f"{source} has no values in the columns {list(named)}")
        if not used.all():
            table = [dataclasses.replace(column, cells=column.cells[used]) for column in table]
            return from_columns(table, options, expect_commas)

    measured = [column for name, column in named.items() if name not in options.id]
    numbers = NumberReader(measured, options, expect_commas)
    rows = len(named[options.observe[0]].cells)
    series, ids = label_series([named[name] for name in options.id], rows)
    if options.time:
        clock = _joined([named[name] for name in options.time])
        times = read_times(clock, numbers, options, coded_dates=True)
        durations = times.unit is not None and times.origin is None
        if durations and pd.Timedelta(times.values.max(), times.unit).days == 0:
            _require_one_date([table[i] for i in header.matching("date")], clock, series)
        if not options.id:
            _warn_of_merged_series(times.values, source)
    elif isinstance(options.interval, str):
        column = named[options.interval]
        steps = one_per_series(column, numbers, series, ids, "For uneven steps, use time=")
        column.refuse(numbers.read(column) <= 0, "is not a positive interval")
        times = evenly_spaced(series, steps[series], options)
    else:
        times = evenly_spaced(series, options.interval, options)

    observed, inputs, covariates = (
        {name: named[name] for name in names}
        for names in (options.observe, options.inputs, options.covariates)
    )
    return assemble(series, ids, times, observed, inputs, covariates, numbers, options.fill_inputs)


def evenly_spaced(series: np.ndarray, interval: Any, options: Reading) -> Times:
    """Times that start at zero in each series and follow the order of the rows."""
    if options.origin is not None:
        raise DataError("origin= applies to a time column of dates, not to interval=")
    return Times(pd.Series(series).groupby(series).cumcount().to_numpy(float) * interval)


def _joined(columns: list[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    texts = [" ".join(parts).strip() for parts in zip(*(column.text for column in columns))]
    name = " and ".join(column.name for column in columns)
    return Column(columns[0].source, name, pd.Series(texts, columns[0].cells.index, object))


def _require_one_date(dates: list[Column], clock: Column, series: np.ndarray) -> None:
    """Times of day from different dates would be sorted among each other."""
    for date in dates:
        if clock.cells.dtype.kind == "O" and date is not clock:
            first = pd.Series(date.text).groupby(series).transform("first").to_numpy()
            date.refuse(
                date.text != first,
                f"is another day in the same series. Pass time={[date.name, clock.name]}",
            )


def _warn_of_merged_series(ts: np.ndarray, source: str) -> None:
    steps = np.diff(ts)
    if (steps < 0).any() and (steps > 0).any() and len(np.unique(ts)) < len(ts):
        warnings.warn(
            f"{source}: the times start over and repeat, and are read as replicates of one "
            "series. If there are several series, name their column with id=",
            stacklevel=4,
        )
