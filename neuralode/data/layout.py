"""Where a file's table starts, and what separates its cells."""

import collections
import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from neuralode.data.columns import matching
from neuralode.data.dataset import DataError
from neuralode.data.numeric import is_number

MAX_LINES_ABOVE_HEADER = 1000
SPACES = " "
SEPARATORS = ("\t", ";", ",", "|", SPACES)
_ROWS_SAMPLED = 20


class Layout(NamedTuple):
    line: int  # of the header, from zero
    separator: str
    header: list[str]


def find_layout(text: str, wanted: Sequence[str], separator: str | None, source: str) -> Layout:
    """The line and separator that best give the `wanted` columns above rows of the same width."""
    limit = MAX_LINES_ABOVE_HEADER + _ROWS_SAMPLED
    lines = text.split("\n", limit)[:limit]
    separators = [separator] if separator else [mark for mark in SEPARATORS if mark in text]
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
        layout = Layout(layout.line, ";", [lines[layout.line].strip().strip('"')])
    if _has_row_names(lines, layout):
        layout = layout._replace(header=["", *layout.header])
    return layout


def _candidates(
    lines: list[str], separator: str, wanted: Sequence[str]
) -> list[tuple[tuple[int, ...], Layout]]:
    rows = [_split(line, separator) for line in lines]
    data = [i for i, row in enumerate(rows) if any(map(is_number, row[:50]))]
    found = []
    for number, line in enumerate(lines[: MAX_LINES_ABOVE_HEADER + 1]):
        comment = line.lstrip().startswith("#")
        # NumPy and many instruments write the header as a comment.
        header = (
            _split(line.lstrip("# "), separator) if re.match(r"\s*#+\s*\w", line) else rows[number]
        )
        if not any(re.search(r"[^\W\d]", cell) and not is_number(cell) for cell in header[:50]):
            continue
        below = [len(rows[i]) for i in data if i > number][:_ROWS_SAMPLED]
        width = collections.Counter(below).most_common(1)[0][0] if below else 0
        named = sum(bool(cell) and not is_number(cell) for cell in header)
        matches = sum(bool(matching(name, header)) for name in wanted)
        fits = width == len(header) or width == named
        rank = (matches == len(wanted), fits, matches, width > 1, not comment, named, -number)
        found.append((rank, Layout(number, separator, header)))
    return found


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
