"""A text file of measurements to a `Dataset`."""

import os
from pathlib import Path
from typing import Any

from neuralode.core.choices import unknown_choice
from neuralode.data.columns import Column, Header, Labels
from neuralode.data.dataset import DataError, Dataset
from neuralode.data.frame import from_columns, with_time
from neuralode.data.layout import find_layout
from neuralode.data.rows import data_rows
from neuralode.settings.reading import Reading
from neuralode.settings.validation import validate

MAX_FILE_BYTES = 2**30


def read_csv(
    path: str | os.PathLike[str],
    time: Labels = None,
    observe: Labels = None,
    id: Labels = None,
    covariates: Labels = (),
    inputs: Labels = (),
    interval: float | str | None = None,
    **options: Any,
) -> Dataset:
    """Series from a text file with one row a sample.

        data = read_csv("trial.csv", time="Time", observe="conc", id="Subject", covariates="Dose")

    Args:
        path: the file. Titles, comments, the separator and the decimal mark are recognised.
        time: the column of numbers, dates or durations, or two that hold the date and the time of
            day. Optional if its name is plainly a time's.
        observe: the measured columns. By default, every column that has no other role.
        id: the column or columns that tell series apart.
        covariates: columns with one number or text a series.
        inputs: columns of a measured input u(t).
        interval: a fixed step between rows, or the column that holds it, in place of `time`.
        doses: columns of amounts given at their row's time.
        quantity: in a long table, the column that names what each value is.
        quantities: which of those to take, in this order. By default all, sorted.
        ignore: columns that are neither observed by default nor read as flags.
        separator: the character between cells; " " is any run of spaces and tabs.
        encoding: the text encoding.
        empty_rows: with `interval`, whether an empty row is a "missing" sample or one to "skip".
        missing: further texts or numbers that mean no value, such as "BLQ" or -999.
        decimal: "." or ",", where the numbers do not show which.
        dayfirst: whether 01/02/2024 is in February, where the dates do not show it.
        date_format: a `strptime` format for the time column.
        origin: the date at t = 0; by default the earliest.
        time_unit: "days", "hours", "minutes" or "seconds", for dates and durations.
        fill_inputs: "linear", "previous" or "zero", for gaps in an input. By default `fit` fills
            them as it interpolates.
        fill_covariates: accept a covariate that is on several of a series' rows but not on all.
        rollover: whether a time of day that goes back is on the next day, or is to be sorted.
        similar_labels: "merge" or "keep" labels that differ only in case, spaces or zeros.

    Raises:
        DataError: naming the file and, for a bad cell, its row, column and text.
    """
    roles = dict(time=time, observe=observe, id=id, covariates=covariates, inputs=inputs)
    reading = validate(Reading, options | roles | {"interval": interval}, DataError)
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"read_csv needs a path, not {type(path).__name__}. See from_frame")

    source = os.fspath(path)
    text = _read_text(Path(path).expanduser(), reading.encoding)
    layout = find_layout(text, reading.named, reading.separator, source)
    header = Header(layout.header, source)
    reading = with_time(reading, header)
    time_position = header.find(reading.time[0]) if reading.time else None
    cells = data_rows(text, layout, time_position, reading, source)
    table = [Column(source, name, cells[i]) for i, name in enumerate(layout.header)]
    return from_columns(table, reading, expect_commas=layout.separator == ";")


def _read_text(path: Path, encoding: str) -> str:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise DataError(
                f"{path} is {size / 2**30:.1f} GiB, over the limit of {MAX_FILE_BYTES / 2**30:g} "
                "GiB. Load the columns you need with pandas and use from_frame"
            )
        text = path.read_text(encoding=encoding)
    except FileNotFoundError:
        nearby = sorted(other.name for other in path.parent.glob("*.[cCtTdD]??"))[:20]
        hint = f" ({unknown_choice('file', path.name, nearby)})" if nearby else ""
        raise DataError(f"there is no file {path}{hint}") from None
    except (OSError, LookupError) as error:
        raise DataError(f"cannot read {path}: {error}") from None
    except UnicodeError:
        raise DataError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as CSV in UTF-8, or "
            "name its encoding, such as encoding='cp1252' or encoding='utf-16'"
        ) from None
    if "\0" in text:  # pandas would silently cut a cell short there
        row = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, row {row} holds a NUL byte: the file is damaged or is not text")
    return text
