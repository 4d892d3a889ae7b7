"""A text file of measurements to a `Dataset`."""

import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuralode.data.columns import Column, choices, find
from neuralode.data.dataset import DataError, Dataset
from neuralode.data.frame import complete_roles, from_columns
from neuralode.data.layout import SPACES, Layout, find_layout
from neuralode.data.numeric import MISSING
from neuralode.data.options import Names, Options, Roles, check_choice

MAX_FILE_BYTES = 2**30
# A cell such as "#N/A" or "#DIV/0!" starts a row of data, not a comment.
_COMMENT = r"^[ \t]*(?:#(?!N/A|[A-Z/0]+[!?]|#{3,}[,;\t])|```).*"
_SPACED_COMMENT = r"^[ \t]*(?:#+(?: |$)|```).*"
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
_VALUE = re.compile(r"(^|[\s<>~=])[-+.,]?\d(?!/[^\W\d])")  # but "1/h" is a unit


def read_csv(
    path: str | os.PathLike[str],
    time: str | None = None,
    observe: Names = None,
    id: Names = None,
    covariates: Names = (),
    inputs: Names = (),
    interval: float | str | None = None,
    *,
    separator: str | None = None,
    encoding: str = "utf-8-sig",
    empty_rows: str | None = None,
    **options: Any,
) -> Dataset:
    """Series from a text file with one row a sample.

        data = read_csv("trial.csv", time="Time", observe="conc", id="Subject", covariates="Dose")

    Args:
        path: the file. Titles, comments, the separator and the decimal mark are recognised.
        time: the column of numbers, dates or durations. Optional if its name is plainly a time's.
        observe: the measured columns. By default, every column that has no other role.
        id: the column or columns that tell series apart.
        covariates: columns with one value a series.
        inputs: columns of a measured input u(t).
        interval: a fixed step between rows, or the column that holds it, in place of `time`.
        separator: the character between cells; " " is any run of spaces and tabs.
        encoding: the text encoding.
        empty_rows: with `interval`, whether an empty row is a "missing" sample or one to "skip".
        missing: further texts or numbers that mean no value, such as "BLQ" or -999.
        decimal: "." or ",", where the numbers do not show which.
        dayfirst: whether 01/02/2024 is in February, where the dates do not show it.
        date_format: a `strptime` format for the time column.
        origin: the date at t = 0; by default the earliest.
        time_unit: "days", "hours", "minutes" or "seconds", for dates and durations.
        fill_inputs: "linear", "previous" or "zero", for gaps in an input.

    Raises:
        DataError: naming the file and, for a bad cell, its row, column and text.
    """
    roles = Roles.checked(time, observe, id, covariates, inputs, interval)
    cell_options = Options.checked(options)
    check_choice("empty_rows", empty_rows, (None, "missing", "skip"))
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise DataError(f"separator must be one character, such as ';', not {separator!r}")
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"read_csv needs a path, not {type(path).__name__}. See from_frame")

    source = os.fspath(path)
    text = _read_text(Path(path).expanduser(), encoding)
    layout = find_layout(text, roles.named, separator, source)
    roles = complete_roles(roles, layout.header, source)
    body = _without_comments("".join(text.split("\n", layout.line + 1)[layout.line + 1 :]))
    cells = _data_rows(_split_cells(body, layout, source), body, layout, roles, empty_rows, source)
    table = [Column(source, name, cells[i]) for i, name in enumerate(layout.header)]
    return from_columns(table, roles, cell_options, expect_commas=layout.separator == ";")


def _read_text(path: Path, encoding: str) -> str:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise DataError(
                f"{path} is {size / 2**30:.1f} GiB, over the limit of {MAX_FILE_BYTES / 2**30:g} "
                "GiB. Load the columns you need with pandas and use from_frame"
            )
        text = path.read_text(encoding=encoding)
    except FileNotFoundError:
        nearby = sorted(other.name for other in path.parent.glob(f"*{path.suffix}"))
        hint = f". {choices(path.name, nearby)}" if nearby else ""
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


def _without_comments(body: str) -> str:
    """Empty the comment lines, which keeps the row numbers."""
    sample = [line for line in body[:10_000].split("\n") if line.strip()]
    ids_have_hashes = sum(bool(re.match(r"#\w", line)) for line in sample) > len(sample) / 2
    return re.sub(_SPACED_COMMENT if ids_have_hashes else _COMMENT, "", body, flags=re.MULTILINE)


def _split_cells(body: str, layout: Layout, source: str) -> pd.DataFrame:
    """The text of every cell below the header, indexed by row number as a spreadsheet shows it."""
    mark, width = layout.separator, len(layout.header)
    trailing = rf"(?<![{re.escape(mark)} ])[{re.escape(mark)} ]+$"
    # A first row of the header's width makes pandas refuse any that is wider.
    text = mark.join("x" * width) + "\n" + re.sub(trailing, "", body, flags=re.MULTILINE)
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=r"\s+" if mark == SPACES else mark,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise DataError(_explain(str(error), layout, source)) from None
    cells.index += layout.line + 1
    return cells.iloc[1:]


def _explain(message: str, layout: Layout, source: str) -> str:
    if wide := re.search(r"line (\d+), saw (\d+)", message):
        return (
            f"{source}, row {int(wide[1]) + layout.line} has {wide[2]} cells but the header has "
            f"{len(layout.header)}. Put quotes around a cell that contains {layout.separator!r}"
        )
    if unclosed := re.search(r"string starting at row (\d+)", message):
        return f"{source}, row {int(unclosed[1]) + layout.line + 1}: a quote is never closed"
    return f"{source} is not a table: {message.strip()}"


def _data_rows(
    cells: pd.DataFrame,
    body: str,
    layout: Layout,
    roles: Roles,
    empty_rows: str | None,
    source: str,
) -> pd.DataFrame:
    """Drop a row of units at the top, totals and notes at the bottom, and empty rows."""
    grid = cells.to_numpy()
    filled = (grid != "").any(axis=1)
    time = None if roles.time is None else find(roles.time, layout.header, source)
    rows = np.flatnonzero(filled)
    if len(rows) > 1 and _is_units(grid[rows[0]]):
        filled[rows[0]] = False
    for row in rows[:0:-1]:
        if not _is_footer(grid[row], time):
            break
        filled[row] = False
    if not filled.any():
        raise DataError(f"{source} has column names but no rows of data")

    if layout.separator == SPACES and (short := filled & (grid[:, -1] == "")).any():
        raise DataError(
            f"{source}, row {cells.index[short.argmax()]} has fewer cells than the header, and "
            "spaces do not show which is missing. Write NA in its place"
        )
    if time is None and empty_rows != "skip":
        rows = np.flatnonzero(filled)
        gaps = np.setdiff1d(np.arange(rows[0], rows[-1]), rows)
        lines = body.split("\n") if len(gaps) else []
        gaps = [row for row in gaps if lines[row].strip(" ") or len(layout.header) == 1]
        if gaps and empty_rows is None:
            raise DataError(
                f"{source}, row {cells.index[gaps[0]]} is empty, and with interval= that decides "
                "every later time. Pass empty_rows='missing' if it is a sample, or 'skip' if not"
            )
        filled[gaps] = True
    return cells[filled]


def _is_units(row: np.ndarray) -> bool:
    texts = {text.strip().casefold() for text in row}
    return not any(map(_VALUE.search, texts)) and not texts <= MISSING - {"-", "--"}


def _is_footer(row: np.ndarray, time: int | None) -> bool:
    texts = [text.strip() for text in row if text.strip()] or [""]
    if len(texts) == 1 and len(row) > 1 and re.match(r"[^\W\d].*\s[^\W\d]", texts[0]):
        return True  # a sentence, such as a source
    timed = time is not None and _VALUE.search(row[time])
    return not timed and bool(_SUMMARY.fullmatch(texts[0]))
