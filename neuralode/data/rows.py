"""The rows of data below a file's header, without the comments, units and totals around them."""

import io
import re

import numpy as np
import pandas as pd

from neuralode.data.dataset import DataError
from neuralode.data.layout import SPACES, Layout
from neuralode.data.numeric import SWITCHES, missing_markers
from neuralode.settings.reading import Reading

# A cell such as "#N/A" or "#DIV/0!" starts a row of data, not a comment.
_COMMENT = r"^[ \t]*(?:#(?!N/A|[A-Z/0]+[!?]|#{3,}[,;\t])|```).*"
_SPACED_COMMENT = r"^[ \t]*(?:#+(?: |$)|```).*"
_EMPTY_RECORD = "\x1a"
_TOTAL = r"(.*\s)?(sub-?)?totals?(\s.*)?|sum(me)?|gesamt|overall|all|Σ"
SUMMARY = re.compile(rf"({_TOTAL}|mean|average|avg|median|sd|std|stdev|min|max|count):?", re.I)
_UNIT = re.compile(
    r"[(\[<].*[)\]>]|.*[/%°^µμ·²³].*|.*(units?|yy|hh|number|counts?|ions|ands)\b.*|-+"
    r"|[pnumcdhk]?(s|m|g|l|v|a|w|k|c|f|n|j|pa|hz|mol|bar|ohm|rad|deg|iu|ppm|rpm)"
    r"|(sec(ond)?|min(ute)?|h(ou)?r|day|week|wk|month|y(ea)?r)s?|[hdy]|mmhg|ts|a\.?u\.?"
)
_BELOW_LIMIT = re.compile(r"<?\s*(blq|bql|bl?oq|bdl|l?lo[qd]|n\.?d\.?|trace)")
_MAX_FOOTER_ROWS = 100
_VALUE = re.compile(r"(^\(?|[\s<>~=])[-+.,]?\d(?!/[^\W\d])")  # but "1/h" is a unit


def data_rows(
    text: str, layout: Layout, time: int | None, options: Reading, source: str
) -> pd.DataFrame:
    """The text of each cell, indexed by row number. `time` is the time column's position."""
    body = "".join(text.split("\n", layout.line + 1)[layout.line + 1 :])
    if time is None:
        body = _mark_empty_records(body, layout)
    cells = _split_cells(_without_comments(body), layout, source)
    empty_records = (cells[0] == _EMPTY_RECORD).to_numpy()
    cells.loc[empty_records, 0] = ""
    grid = cells.to_numpy()
    filled = (grid != "").any(axis=1)
    words = missing_markers(options) | set(SWITCHES)
    rows = np.flatnonzero(filled)
    if len(rows) > 1 and _is_units(grid[rows[0]], time, words):
        filled[rows[0]] = False
    for row in rows[:0:-1][:_MAX_FOOTER_ROWS].tolist():
        if not _is_footer(grid, row, time, words):
            break
        filled[row] = False
    if not filled.any():
        raise DataError(f"{source} has column names but no rows of data")

    _require_aligned(cells[filled], layout, source)
    first, last = np.flatnonzero(filled)[[0, -1]]
    gaps = first + np.flatnonzero(empty_records[first:last])
    if len(gaps) and options.empty_rows is None:
        raise DataError(
            f"{source}, row {cells.index[gaps[0]]} is empty, and with interval= that decides "
            "every later time. Pass empty_rows='missing' if it is a sample, or 'skip' if not"
        )
    filled[gaps] = options.empty_rows == "missing"
    return cells[filled]


def _require_aligned(cells: pd.DataFrame, layout: Layout, source: str) -> None:
    """Where white space separates cells, a short row puts its values under the wrong names."""
    short = cells[cells.columns[-1]] == ""
    if layout.separator == SPACES and short.any():
        raise DataError(
            f"{source}, row {short.idxmax()} has fewer cells than the header, and spaces do not "
            "show which is missing. Write NA in its place"
        )
    unnamed = [i for i, name in enumerate(layout.header) if i and not name]
    shifted = short & (cells[unnamed] != "").any(axis=1)
    if layout.separator == "\t" and layout.header[-1] and shifted.any():
        raise DataError(
            f"{source}, row {shifted.idxmax()} has a value under no name. If runs of tabs line "
            "the columns up, pass separator=' '"
        )


def _mark_empty_records(body: str, layout: Layout) -> str:
    """Tell a row whose cells are all empty from a blank line, which pandas reads alike."""
    mark = re.escape(layout.separator)
    if len(layout.header) == 1:
        return re.sub('^[ "]*$', _EMPTY_RECORD, body, flags=re.MULTILINE)
    if layout.separator == SPACES:
        return body
    return re.sub(f'^[ "]*{mark}[ "{mark}]*$', _EMPTY_RECORD, body, flags=re.MULTILINE)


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
    return cells.drop(index=layout.line + 1)


def _explain(message: str, layout: Layout, source: str) -> str:
    if wide := re.search(r"line (\d+), saw (\d+)", message):
        return (
            f"{source}, row {int(wide[1]) + layout.line} has {wide[2]} cells but the header has "
            f"{len(layout.header)}. Put quotes around a cell that contains {layout.separator!r}"
        )
    if unclosed := re.search(r"string starting at row (\d+)", message):
        return f"{source}, row {int(unclosed[1]) + layout.line + 1}: a quote is never closed"
    return f"{source} is not a table: {message.strip()}"


def _is_units(row: np.ndarray, time: int | None, words: frozenset[str]) -> bool:
    """`words` are the texts that a row of data may hold in place of numbers."""
    texts = [text.strip().casefold() for text in row]
    if any(map(_VALUE.search, texts)) or set(texts) <= words - {"-", "--"}:
        return False
    telling = [texts[time]] if time is not None and texts[time] else texts
    return any(map(_UNIT.fullmatch, telling)) and not any(map(_BELOW_LIMIT.fullmatch, texts))


def _is_footer(grid: np.ndarray, row: int, time: int | None, words: frozenset[str]) -> bool:
    used = np.flatnonzero(grid[row] != "")
    label = grid[row, used[0]].strip()
    if used.tolist() == [0] and grid.shape[1] > 1:  # a note, such as a source
        return label.casefold() not in words and not re.match(r"[-+<>.,]?\d", label)
    timed = time is not None and _VALUE.search(grid[row, time])
    summary = re.fullmatch(f"({_TOTAL}):?", label, re.I) if timed else SUMMARY.fullmatch(label)
    # A label that comes back is a series' id.
    return bool(summary) and (grid[:, used[0]] == label).sum() == 1
