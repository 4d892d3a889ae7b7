"""What the caller asked for, checked before any data is read."""

import dataclasses
import math
import numbers
from collections.abc import Iterable
from typing import Any

from neuralode.core.choices import unknown_choice
from neuralode.data.dataset import DataError

Names = str | Iterable[str] | None

TIME_NAMES = ("time", "t", "date", "datetime", "timestamp", "year", "day", "hour")
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "decimal": (None, ".", ","),
    "dayfirst": (None, True, False),
    "time_unit": ("days", "hours", "minutes", "seconds"),
    "fill_inputs": ("linear", "previous", "zero"),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """How cells are read; `read_csv` describes each."""

    missing: Any = ()
    decimal: str | None = None
    dayfirst: bool | None = None
    date_format: str | None = None
    origin: Any = None
    time_unit: str = "days"
    fill_inputs: str = "linear"

    @classmethod
    def checked(cls, given: dict[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        for key, value in given.items():
            if key not in known:
                keywords = ["time", "observe", "id", "covariates", "inputs", "interval", *known]
                raise DataError(unknown_choice("option", key, keywords))
            if key in _ALLOWED:
                check_choice(key, value, _ALLOWED[key])
        return cls(**given)


@dataclasses.dataclass(frozen=True)
class Roles:
    """Which column plays which part. An empty `observe` means every column without another."""

    time: tuple[str, ...]  # none, one, or a date and a time of day
    observe: tuple[str, ...]
    id: tuple[str, ...]
    covariates: tuple[str, ...]
    inputs: tuple[str, ...]
    interval: float | str | None

    @classmethod
    def checked(
        cls,
        time: Names,
        observe: Names,
        id: Names,
        covariates: Names,
        inputs: Names,
        interval: float | str | None,
    ) -> "Roles":
        if time is not None and interval is not None:
            raise DataError("give either time= (a column) or interval= (a fixed step), not both")
        if not isinstance(interval, str | None):
            check_interval(interval)
        return cls(
            as_names(time),
            as_names(observe),
            as_names(id),
            as_names(covariates),
            as_names(inputs),
            interval,
        )

    @property
    def named(self) -> tuple[str, ...]:
        """Every column that was asked for by name."""
        step = [self.interval] if isinstance(self.interval, str) else []
        return (*self.time, *step, *self.observe, *self.id, *self.covariates, *self.inputs)


def as_names(names: Any) -> tuple[str, ...]:
    """One name, several or none, as a tuple."""
    if names is None:
        return ()
    several = isinstance(names, Iterable) and not isinstance(names, str)
    return tuple(map(str, names)) if several else (str(names),)


def check_choice(key: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        valid = [str(choice) for choice in allowed if choice is not None]
        raise DataError(unknown_choice(key, str(value), valid))


def check_interval(interval: Any) -> None:
    if not (isinstance(interval, numbers.Real) and 0 < float(interval) < math.inf):
        raise DataError(f"interval must be a positive number, not {interval!r}")
