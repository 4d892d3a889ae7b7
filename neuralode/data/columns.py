"""Columns of cells that know where they came from, and finding one by name."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from neuralode.core.choices import unknown_choice
from neuralode.data.dataset import DataError

MAX_COLUMNS = 20_000

Labels = str | Iterable[str] | None

_UNIT = re.compile(r"[(\[].*[)\]]\s*$|, .*")
# From strict to loose, so that "t" and "T" can still be two columns.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str.strip,
    lambda name: name.strip().casefold(),
    lambda name: re.sub(r"[\s_.-]+", "", name.casefold()),
)


@dataclasses.dataclass(frozen=True)
class Column:
    """The cells of one column. Their index holds the row labels that the user would recognise."""

    source: str
    name: str
    cells: pd.Series

    @cached_property
    def text(self) -> np.ndarray:
        """Each cell as a trimmed string, empty where the cell is null."""
        cells = self.cells.to_numpy(object, na_value="")
        return np.array([str(cell).strip() for cell in cells], object)

    def blanked(self, rows: np.ndarray) -> "Column":
        """The column with the cells of these rows emptied."""
        cells = self.cells.astype(float) if self.cells.dtype.kind in "biu" else self.cells
        return dataclasses.replace(self, cells=cells.mask(rows)) if rows.any() else self

    def error(self, position: Any, problem: str) -> DataError:
        """An error about the cell at `position`, which `problem` continues as a sentence."""
        row, text = self.cells.index[[position]].tolist()[0], self.text[position]
        shown = repr(text[:60]) if text else "the empty cell"
        return DataError(f"{self.source}, row {row}, column {self.name!r}: {shown} {problem}")

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raise about the first cell marked in `bad`, if there is one."""
        if others := int(bad.sum()):
            more = f" ({others - 1:,} more in this column)" if others > 1 else ""
            raise self.error(bad.argmax(), problem + more)


def check_width(columns: int, source: str) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(
            f"{source} has {columns:,} columns, over the limit of {MAX_COLUMNS:,}. A table needs "
            "one row a sample; for series that run along rows, use from_arrays"
        )


class Header:
    """The column names of a table, indexed so that a wide table is no slower to search."""

    def __init__(self, labels: Sequence[str], source: str) -> None:
        self.labels, self.source = labels, source
        self._indexes = []
        for forms in (labels, [_UNIT.sub("", label) for label in labels]):
            for spell in _SPELLINGS:
                index: dict[str, list[int]] = {}
                for position, label in enumerate(forms):
                    index.setdefault(spell(label), []).append(position)
                index.pop("", None)
                self._indexes.append((spell, index))

    @property
    def listed(self) -> list[str]:
        """The names, made safe to print in one line."""
        return [repr(label[:40])[1:-1] for label in self.labels if label]

    def matching(self, name: str) -> list[int]:
        """The positions of the columns that `name` matches best."""
        return next(
            (index[spell(name)] for spell, index in self._indexes if spell(name) in index), []
        )

    def matching_any(self, names: Iterable[str]) -> set[int]:
        return {position for name in names for position in self.matching(name)}

    def find(self, name: str) -> int:
        """The position of the one column called `name`."""
        found = self.matching(name)
        if not found:
            raise DataError(f"{self.source}: {unknown_choice('column', name, self.listed)}")
        if len(found) > 1:
            rivals = " and ".join(f"{i + 1} ({self.labels[i]!r})" for i in found[:5])
            raise DataError(
                f"{self.source}: {name!r} could be columns {rivals}. Rename all but one"
            )
        return found[0]
