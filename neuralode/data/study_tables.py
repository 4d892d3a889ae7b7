"""Columns and rows that are no measurements, though they look like them: flags, counters, totals.

The flags are those of NONMEM and Monolix, in which most dosing studies are kept.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from neuralode.data.columns import Column, Header
from neuralode.data.dataset import DataError
from neuralode.data.labels import levels
from neuralode.data.numeric import NumberReader, missing_cells
from neuralode.data.rows import SUMMARY
from neuralode.settings.reading import Reading

FLAGS = ("mdv", "evid")
_ROW_NAMES = ("rownames", "Unnamed: 0", "index", "...1", "#", "row", "row number", "row id")
_NOT_MEASURED = ("id", "subject", "subj", "subject id", "patient", "patient id", "amt")
_QUANTITIES = (
    *("dvid", "cmt", "ytype", "variable", "quantity", "analyte", "compound", "species"),
    *("observable", "observable id", "measure", "parameter", "paramcd"),
)
_CENSORED = "marks a value beyond a limit. Write the measurement as <limit"
_REPEATED = "stands for further doses. Give each dose a row of its own"
_UNSUPPORTED = {"cens": _CENSORED, "blq": _CENSORED, "bql": _CENSORED}
_UNSUPPORTED_DOSING = {
    "addl": _REPEATED,
    "ss": _REPEATED,
    "rate": "makes the dose an infusion. Write its rate where it changes, and name it in inputs=",
    "dur": "makes the dose an infusion. Write its rate where it changes, and name it in inputs=",
}
_OR_IGNORE = ", or list the column in ignore=[...]"
_LEAST_ROWS_SUMMED = 4  # fewer add up by chance, as 0, 1, 2 and 3 do


def left_to_observe(header: Header, taken: set[int]) -> list[str]:
    """The columns without a role, less those whose names show that nothing was measured."""
    skipped = taken | header.matching_any([*FLAGS, *_ROW_NAMES])
    for position in header.matching_any(_NOT_MEASURED) - skipped:
        raise DataError(
            f"{header.source}: column {header.labels[position]!r} would be read as a measurement. "
            "Give it a role, such as id= or doses=, or name the measured columns with observe="
        )
    return [name for i, name in enumerate(header.labels) if name and i not in skipped]


def refuse_row_counter(column: Column) -> None:
    """For a first column that is about to be observed only because it has no other role."""
    if len(column.cells) >= _LEAST_ROWS_SUMMED and column.text[0] in ("0", "1"):
        numbers = pd.to_numeric(column.text, errors="coerce")
        if (np.diff(numbers) == 1).all():
            raise column.error(0, "begins a count of the rows. Name the measurements with observe=")


class Records:
    """Reads the columns that were given no role, but say what kind of record each row is."""

    def __init__(self, unused: Sequence[Column], numbers: NumberReader, options: Reading) -> None:
        self.unused, self.numbers, self.options = unused, numbers, options
        self.header = Header([column.name for column in unused], "")

    def named(self, *names: str) -> list[Column]:
        return [self.unused[i] for i in sorted(self.header.matching_any(names))]

    def measurements(self, column: Column, dosed: np.ndarray, first: np.ndarray) -> Column:
        """`column` without its placeholders. `first` marks the rows at their series' first time."""
        for flag in self.named("evid"):
            resets = (self.numbers.read(flag) >= 3) & ~first
            flag.refuse(resets, "resets the system. Give the rows from here on an id of their own")
        for flag in self.named(*FLAGS):
            column = column.blanked(self._is_set(flag))
        if not self.named(*FLAGS) and (dosed & ~first).any():
            zero = self.numbers.read_censored(column)[0] == 0
            column.refuse(
                dosed & zero[dosed].all(),
                "is on a dose's row, as every dose has a 0. If it is no measurement, empty the "
                "cell; an MDV column also settles it",
            )
        self._refuse_set(_UNSUPPORTED, ~missing_cells(column, self.options))
        return column

    def check_doses(self, dosed: np.ndarray) -> None:
        self._refuse_set(_UNSUPPORTED_DOSING, dosed)
        for column in self.named("cmt"):
            self._require_one(column, dosed, "Give each compartment's doses a column of their own")

    def check_one_quantity(self, measured: np.ndarray, series: np.ndarray) -> None:
        for column in self.named(*_QUANTITIES):
            advice = f"If it names what was measured, pass quantity={column.name!r}"
            self._require_one(column, measured, advice, series)

    def _require_one(
        self, column: Column, rows: np.ndarray, advice: str, series: np.ndarray | int = 0
    ) -> None:
        codes = pd.Series(levels(column, self.options)[0]).where(lambda x: rows & (x >= 0))
        first = codes.groupby(np.broadcast_to(series, len(rows))).transform("first")
        others = (codes.notna() & (codes != first)).to_numpy()
        column.refuse(others, f"differs from earlier rows. {advice}{_OR_IGNORE}")

    def _refuse_set(self, problems: dict[str, str], rows: np.ndarray) -> None:
        for name, problem in problems.items():
            for column in self.named(name):
                column.refuse(rows & self._is_set(column), problem + _OR_IGNORE)

    def _is_set(self, flag: Column) -> np.ndarray:
        return np.nan_to_num(self.numbers.read(flag)) != 0


def refuse_summary_rows(
    ids: Sequence[Column], clock: Column, ts: np.ndarray, values: np.ndarray
) -> None:
    """A series may be called Total or Max, if it has a course over the same times as the rest."""
    advice = "looks like a row of totals or statistics. Delete it"
    for column in ids:
        labels = [text for text in pd.unique(column.text) if SUMMARY.fullmatch(text)]
        others = ts[~np.isin(column.text, labels)]
        for label in labels if len(others) else ():
            own = ts[column.text == label]
            summed = own.max() > others.max() and label.casefold() not in ("max", "min")
            column.refuse((column.text == label) & (summed or np.ptp(own) == 0), advice)
    sums = [np.nansum(part[:-1], axis=0) for part in (ts, values)]
    adds_up = all(np.allclose(part[-1], x, 1e-6, 0) for part, x in zip((ts, values), sums))
    if len(ts) > _LEAST_ROWS_SUMMED and adds_up and np.any(sums[1]):
        raise clock.error(len(ts) - 1, advice)
