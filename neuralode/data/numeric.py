"""Cells to numbers, in either decimal convention, never guessing between the two."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from neuralode.data.columns import Column
from neuralode.settings.reading import Reading

_MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "missing"}
    | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "?"}
)
SWITCHES = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH FULL STOP}dD", "--.ee")
_BELOW = re.compile(r"^(<=?|\N{LESS-THAN OR EQUAL TO})\s*(?=[-+.,]?\d)")
_GROUP_MARKS = r"\s'\N{RIGHT SINGLE QUOTATION MARK}"


def _grammar(point: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group}{_GROUP_MARKS}]\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?")


_NUMBER = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_GROUPING = {".": re.compile(f"[,{_GROUP_MARKS}]"), ",": re.compile(f"[.{_GROUP_MARKS}]")}


def is_number(text: str) -> bool:
    """Whether `text` is a number in either convention."""
    return any(grammar.fullmatch(text.translate(_SIGNS)) for grammar in _NUMBER.values())


def missing_markers(options: Reading) -> frozenset[str]:
    """The texts, in lower case, that mean no value."""
    return _MISSING | {marker.strip().casefold() for marker in map(str, options.missing)}


def missing_cells(column: Column, options: Reading) -> np.ndarray:
    """True where a cell is null, empty or marked as missing."""
    if column.cells.dtype.kind != "O":
        return column.cells.isna().to_numpy()
    markers = missing_markers(options)
    return np.array([text.casefold() in markers for text in column.text], bool)


class NumberReader:
    """Reads the numeric columns of one table, which between them settle what "1,234" means.

    `expect_commas` says that the table comes from where decimal commas are usual, so that even
    "1.234" needs evidence.
    """

    def __init__(self, columns: Sequence[Column], options: Reading, expect_commas: bool) -> None:
        self._columns = columns
        self._options = options
        self._expect_commas = expect_commas
        self._sentinels = [_float(marker, ".") for marker in map(str, options.missing)]

    def read(self, column: Column) -> np.ndarray:
        """The column as float64, NaN where missing."""
        if column.cells.dtype.kind == "c":
            raise column.error(0, "is complex. Give the real and imaginary parts as two columns")
        if column.cells.dtype.kind in "biuf":
            values = column.cells.to_numpy(float, na_value=np.nan)
        else:
            values = self._parse(column)
        values = np.where(np.isin(values, self._sentinels), np.nan, values)
        column.refuse(np.isinf(values), "is not finite. Correct it or leave the cell empty")
        return values

    def read_censored(self, column: Column) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the limits of the cells that only say `<limit`; NaN where not."""
        below = np.zeros(len(column.cells), bool)
        if column.cells.dtype.kind == "O" and re.search("[<≤]", "".join(column.text)):
            below = np.array([bool(_BELOW.match(text)) for text in column.text])
            below &= ~missing_cells(column, self._options)
            bare = [_BELOW.sub("", text) if cut else text for text, cut in zip(column.text, below)]
            column = dataclasses.replace(column, cells=pd.Series(bare, column.cells.index, object))
        values = self.read(column)
        return np.where(below, np.nan, values), np.where(below, values, np.nan)

    def _parse(self, column: Column) -> np.ndarray:
        present = ~missing_cells(column, self._options)
        mark = self._options.decimal or self._decimal_mark(column)
        values = np.full(len(present), np.nan)
        values[present] = _floats(column.text[present], mark)
        bad = present & np.isnan(values)
        if bad.any() and is_number(column.text[bad.argmax()]):
            column.refuse(bad, f"does not fit the decimal mark {mark!r}. Use one mark throughout")
        column.refuse(
            bad, "is not a number. Correct it or, if it means no value, list it in missing=[...]"
        )
        return values

    @cached_property
    def _proven_marks(self) -> list[str]:
        return list({mark for column in self._columns if (mark := _proven_mark(column))})

    def _decimal_mark(self, column: Column) -> str:
        if mark := _proven_mark(column):
            return mark
        unclear = np.array([("," in t or "." in t) and is_number(t) for t in column.text], bool)
        if not unclear.any():
            return "."
        if len(self._proven_marks) == 1:
            return self._proven_marks[0]
        if self._expect_commas or any("," in text for text in column.text[unclear]):
            raise column.error(
                unclear.argmax(),
                "could have a decimal mark or a thousands mark. Pass decimal='.' or decimal=','",
            )
        return "."


def _proven_mark(column: Column) -> str | None:
    """The decimal mark of the first cell that is a number in only one convention."""
    if column.cells.dtype.kind != "O":
        return None
    for text in column.text:
        if "." in text or "," in text:
            fits = [mark for mark in ".," if _NUMBER[mark].fullmatch(text.translate(_SIGNS))]
            if len(fits) == 1:
                return fits[0]
    return None


def _floats(texts: np.ndarray, mark: str) -> np.ndarray:
    """Each text as a correctly rounded float, NaN where it is not a number."""
    joined = "\0".join(texts)
    if len(texts) and not re.search(rf"[^\d\0eE+\-{mark}]", joined):
        # Plain digits need no grammar, which is ten times slower.
        with contextlib.suppress(ValueError):
            return np.array(joined.replace(mark, ".").split("\0"), object).astype(float)
    codes, distinct = pd.factorize(texts)
    return np.array([_float(text, mark) for text in distinct], float)[codes]


def _float(text: str, mark: str) -> float:
    if re.fullmatch(r"[-+]?(inf|infinity|∞)", text, re.IGNORECASE):
        return np.inf
    text = SWITCHES.get(text.casefold(), text).translate(_SIGNS)
    if not _NUMBER[mark].fullmatch(text):
        return np.nan
    return float(_GROUPING[mark].sub("", text).replace(mark, "."))
