"""A table with one row a sample, in a DataFrame, to a `Dataset`."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuralode.core.choices import unknown_choice
from neuralode.data import study_tables
from neuralode.data.columns import Column, Header, Labels, check_width
from neuralode.data.dataset import DataError, Dataset
from neuralode.data.labels import label_series, levels
from neuralode.data.numeric import NumberReader, missing_cells
from neuralode.data.series import Parts, assemble, one_per_series, side_by_side
from neuralode.data.times import Times, read_times, unrolled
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
    check_width(frame.shape[1], "the DataFrame")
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
    return from_columns(table, with_time(reading, Header(header, "the DataFrame")))


def with_time(roles: Reading, header: Header) -> Reading:
    """Check the named columns, and choose the time column if that was left to us."""
    source, labels = header.source, header.labels
    taken: dict[int, str] = {}
    for name in roles.named:
        position = header.find(name)
        if taken.setdefault(position, name) != name:
            raise DataError(
                f"{source}: {taken[position]!r} and {name!r} are both column {labels[position]!r}"
            )
    if not roles.time and roles.interval is None:
        likely = header.matching_any(TIME_NAMES) - set(taken)
        if len(likely) != 1:
            raise DataError(
                f"{source}: name the time column with time=, or give a fixed step with "
                f"interval=. The columns are {', '.join(header.listed[:20])}"
            )
        return roles.model_copy(update={"time": [labels[likely.pop()]]})
    return roles


def from_columns(table: Sequence[Column], options: Reading, expect_commas: bool = False) -> Dataset:
    """Series from the columns of a table, of which `options` names the time."""
    header = Header([column.name for column in table], table[0].source)
    if not options.observe:
        options = options.model_copy(
            update={"observe": _observed_by_default(table, header, options)}
        )
    table = _without_empty_rows(table, header, options)
    named = {name: table[header.find(name)] for name in options.named}
    numbers = NumberReader([named[name] for name in options.numeric], options, expect_commas)
    taken = set(map(header.find, named))
    unused = [column for position, column in enumerate(table) if position not in taken]
    records = study_tables.Records(unused, numbers, options)

    labels = [named[name] for name in options.id]
    series, ids = label_series(labels, len(table[0].cells), options)
    if options.time:
        clock = _joined([named[name] for name in options.time])
        times = read_times(clock, numbers, options, coded_dates=True)
        if times.period and clock.cells.dtype.kind == "O":
            _require_one_date([table[i] for i in header.matching("date")], clock, series)
        runs = [*labels, named[options.quantity]] if options.quantity else labels
        times = unrolled(times, clock, [column.text for column in runs], options)
    elif isinstance(options.interval, str):
        column = named[options.interval]
        values = numbers.read(column)
        steps = one_per_series(column, values, series, ids, "For uneven steps, use time=")
        column.refuse(values <= 0, "is not a positive interval")
        times = evenly_spaced(series, steps[series], options)
    else:
        times = evenly_spaced(series, options.interval, options)

    roles = options.observe, options.inputs, options.covariates, options.doses
    parts = Parts(*({name: named[name] for name in names} for names in roles))
    observed = _measurements(parts, records, series, times.values)
    if options.quantity:
        parts = parts._replace(observed=_by_quantity(observed, named[options.quantity], options))
    else:
        parts = parts._replace(observed=observed)
    if options.time and observed:
        values = numbers.read_censored(next(iter(observed.values())))[0]
        study_tables.refuse_summary_rows(labels, clock, times.values, values)
    if options.time and not (options.id or options.quantity or options.doses):
        _warn_of_merged_series(times.values, header.source)
    data = assemble(series, ids, times, parts, numbers, options)
    return side_by_side(data) if options.quantity else data


def _observed_by_default(table: Sequence[Column], header: Header, options: Reading) -> list[str]:
    names = study_tables.left_to_observe(header, set(map(header.find, options.named)))
    if len(names) > 1 and names[0] == table[0].name:
        study_tables.refuse_row_counter(table[0])
    if not (names or options.doses or options.covariates or options.inputs):
        raise DataError(f"{header.source} has no column left to observe")
    return names


def _without_empty_rows(table: Sequence[Column], header: Header, options: Reading) -> list[Column]:
    columns = [table[header.find(name)] for name in options.numeric]
    if not (options.time and missing_cells(columns[0], options).any()):
        return list(table)
    used = ~np.all([missing_cells(column, options) for column in columns], axis=0)
    if not used.any():
        raise DataError(f"{header.source} has no values in the columns {options.numeric}")
    return [dataclasses.replace(column, cells=column.cells[used]) for column in table]


def _measurements(
    parts: Parts, records: study_tables.Records, series: np.ndarray, ts: np.ndarray
) -> dict[str, Column]:
    """The observed columns, with only what the table's own flags call a measurement."""
    first = ts == pd.Series(ts).groupby(series).transform("min").to_numpy()
    dosed, measured = np.zeros((2, len(ts)), bool)
    for column in parts.doses.values():
        dosed |= np.nan_to_num(records.numbers.read(column)) != 0
    records.check_doses(dosed)
    if not (records.unused or dosed.any()):
        return parts.observed
    observed = {name: records.measurements(c, dosed, first) for name, c in parts.observed.items()}
    if not records.options.quantity:
        for column in observed.values():
            measured |= ~missing_cells(column, records.options)
        records.check_one_quantity(measured, series)
    return observed


def _by_quantity(
    observed: dict[str, Column], quantity: Column, options: Reading
) -> dict[str, Column]:
    """The one value column of a long table, as a column for each quantity."""
    if len(observed) != 1:
        raise DataError(
            f"{quantity.source}: with quantity=, observe must name the one column of values, and "
            f"not {list(observed)[:20]}"
        )
    (values,) = observed.values()
    empty = missing_cells(values, options)
    codes, names = levels(quantity.blanked(empty), options)
    quantity.refuse(~empty & (codes < 0), "does not say which quantity the row's value is")
    for name in set(options.quantities) - set(names):
        raise DataError(f"{quantity.source}: {unknown_choice('quantity', name, names)}")
    return {
        name: values.blanked(codes != names.index(name)) for name in options.quantities or names
    }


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
        if date is not clock:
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
