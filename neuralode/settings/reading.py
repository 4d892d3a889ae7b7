"""How a table is read: the keywords of `read_csv`, which describes each, and keys of a config."""

import datetime
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from neuralode.settings.validation import Names, OneOrMany, Positive, Section

TIME_NAMES = ("time", "t", "date", "datetime", "timestamp", "year", "day", "hour")


def _iso(date: object) -> str:
    return datetime.datetime.fromisoformat(str(date)).isoformat()


class Reading(Section):
    time: Names = []  # none, one, or a date and a time of day
    observe: Names = []  # none means every column without another role
    id: Names = []
    covariates: Names = []
    inputs: Names = []
    doses: Names = []
    interval: Positive | str | None = None
    quantity: str | None = None
    quantities: Names = []
    ignore: Names = []

    separator: str | None = None
    encoding: str = "utf-8-sig"
    empty_rows: Literal["missing", "skip"] | None = None

    missing: Annotated[list[str | int | float], OneOrMany] = []
    decimal: Literal[".", ","] | None = None
    dayfirst: bool | None = None
    date_format: str | None = None
    origin: Annotated[str, BeforeValidator(_iso)] | None = None
    time_unit: Literal["days", "hours", "minutes", "seconds"] = "days"
    fill_inputs: Literal["linear", "previous", "zero"] | None = None
    fill_covariates: bool = False
    rollover: bool | None = None
    similar_labels: Literal["merge", "keep"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _none_is_the_default(cls, given: object) -> object:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.time and self.interval is not None:
            raise ValueError("give either time= (a column) or interval= (a fixed step), not both")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ValueError(
                f"separator must be one character, such as ';', not {self.separator!r}"
            )
        if self.quantity and self.interval is not None:
            raise ValueError("a table with quantity= needs a time column, and not interval=")
        if self.quantities and not self.quantity:
            raise ValueError("quantities= chooses among the values of the column quantity=")
        return self

    @property
    def numeric(self) -> list[str]:
        """The columns that hold a row's time and values."""
        step = [self.interval] if isinstance(self.interval, str) else []
        return [*self.time, *step, *self.observe, *self.covariates, *self.inputs, *self.doses]

    @property
    def named(self) -> list[str]:
        """Every column that was asked for by name."""
        return [*self.numeric, *self.id, *self.ignore, *filter(None, [self.quantity])]
