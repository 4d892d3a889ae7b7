"""Where a file's table starts, and what separates its cells."""

import bisect
import csv
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from neuralode.data.columns import Header, check_width
from neuralode.data.dataset import DataError
from neuralode.data.numeric import is_number
from neuralode.settings.reading import TIME_NAMES

MAX_LINES_ABOVE_HEADER = 1000
SPACES = " "
SEPARATORS = ("\t", ";", ",", "|", SPACES)
_ROWS_SAMPLED = 20
_CELLS_SAMPLED = 50


class Layout(NamedTuple):
    line: int  # of the header, from zero
    separator: str
    header: list[str]


def find_layout(text: str, wanted: Sequence[str], separator: str | None, source: str) -> Layout:
    """The line and separator that best give the `wanted` columns above rows of the same width."""
    limit = MAX_LINES_ABOVE_HEADER + _ROWS_SAMPLED
    lines = text.split("\n", limit)[:limit]
    separators = [separator] if separator else [mark for mark in SEPARATORS if mark in text]
    check_width(1 + max(line.count(mark) for line in lines for mark in "\t;,|"), source)
    check_width(max(len(line.split()) for line in lines), source)
    ranked = [
        candidate for mark in separators or [","] for candidate in _candidates(lines, mark, wanted)
    ]
    if not ranked:
        raise DataError(
            f"{source} has no line of column names"
            + (
                ". Add one above the numbers, or use from_arrays"
                if text.strip()
                else ": it is empty"
            )
        )
    layout = max(ranked, key=lambda candidate: candidate[0])[1]
    if layout.separator == SPACES and not separator and _is_one_column(lines, layout):
        layout = Layout(layout.line, "|", [lines[layout.line].strip().strip('"')])
    if _has_row_names(lines, layout):
        layout = layout._replace(header=["", *layout.header])
    return layout


def _candidates(
    lines: list[str], separator: str, wanted: Sequence[str]
) -> Iterator[tuple[tuple[int, ...], Layout]]:
    """Each line that could be the header, with a rank."""
    rows = [_split(line, separator) for line in lines]
    numbered = [i for i, row in enumerate(rows) if any(map(is_number, row[:_CELLS_SAMPLED]))]
    last = MAX_LINES_ABOVE_HEADER
    for number, (line, cells) in enumerate(zip(lines, rows)):
        if number > last:
            return
        comment = line.lstrip().startswith("#")
        if re.match(r"\s*#+\s*\w", line):  # NumPy and many instruments comment the header out
            cells = _split(line.lstrip("# "), separator)
        if not any(re.search(r"[^\W\d]", c) and not is_number(c) for c in cells[:_CELLS_SAMPLED]):
            continue
        below = numbered[bisect.bisect(numbered, number) :][:_ROWS_SAMPLED]
        width = statistics.mode([len(rows[i]) for i in below] or [0])
        named = sum(bool(cell) and not is_number(cell) for cell in cells)
        matching = Header(cells, "").matching
        matches, timed = sum(map(bool, map(matching, wanted))), any(map(matching, TIME_NAMES))
        complete, fits = matches == len(wanted), width in (len(cells), named)
        if complete and fits and not comment:
            last = min(last, number + _ROWS_SAMPLED)
        explicit = separator != SPACES
        rank = (complete, fits, matches, width > 1, explicit, not comment, timed, named, -number)
        yield rank, Layout(number, separator, cells)


def _split(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip() if separator == SPACES else line
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # a cell too long to be a column name
        return []
    return [cell.strip() for cell in cells]


def _rows_below(lines: list[str], layout: Layout) -> list[str]:
    return [line for line in lines[layout.line + 1 :][:_ROWS_SAMPLED] if line.strip()]


def _is_one_column(lines: list[str], layout: Layout) -> bool:
    """With one value a row, a space in the header is part of the name."""
    return all(len(_split(line, SPACES)) == 1 for line in _rows_below(lines, layout))


def _has_row_names(lines: list[str], layout: Layout) -> bool:
    """R's `write.table` starts each row with a quoted name that has no cell in the header."""
    rows = [(line, _split(line, layout.separator)) for line in _rows_below(lines, layout)]
    return bool(rows) and all(
        line.startswith('"') and len(cells) == len(layout.header) + 1 and cells[-1]
        for line, cells in rows
    )
