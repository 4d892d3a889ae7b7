"""Several series of measurements, stored end to end and padded on demand."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

# Padding is refused only when it is both large and mostly waste.
MAX_PADDED_VALUES = 50_000_000
MAX_PADDING_RATIO = 10


class DataError(ValueError):
    """The data cannot be read as asked. The message says where and why."""


def _absent() -> np.ndarray:
    return np.empty(0)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Series of measurements, each with its own times.

    `ts`, `ys`, `mask` and `inputs` have the series on the first axis and are padded to the longest
    one when first used. The `row_` arrays hold the same values end to end, in order of series and
    then time, so storage is proportional to the data however uneven the series are.
    """

    row_ts: np.ndarray  # (rows,)
    row_ys: np.ndarray  # (rows, observed), NaN where missing
    row_inputs: np.ndarray  # (rows, inputs)
    covariates: np.ndarray  # (series, covariates)
    lengths: np.ndarray  # (series,), the rows of each series
    ids: tuple[Any, ...]
    names: tuple[str, ...]
    input_names: tuple[str, ...] = ()
    covariate_names: tuple[str, ...] = ()
    origin: pd.Timestamp | None = None  # the date at t = 0, if the times were dates
    time_unit: str | None = None  # the unit of `ts`, if the times were dates or durations
    row_doses: np.ndarray = dataclasses.field(
        default_factory=_absent
    )  # (rows, doses), 0 where none is given
    dose_names: tuple[str, ...] = ()
    row_limits: np.ndarray = dataclasses.field(
        default_factory=_absent
    )  # like `row_ys`: x where a cell says "<x", else NaN
    row_gaps: np.ndarray = dataclasses.field(
        default_factory=_absent
    )  # like `row_inputs`: True where `fit` may fill in its own way

    def __post_init__(self) -> None:
        for name, shape, nothing in [
            ("row_doses", (len(self.row_ts), 0), 0.0),
            ("row_limits", self.row_ys.shape, np.nan),
            ("row_gaps", self.row_inputs.shape, False),
        ]:
            if getattr(self, name).ndim < 2:
                object.__setattr__(self, name, np.broadcast_to(nothing, shape))

    @cached_property
    def ts(self) -> np.ndarray:
        """(series, n) times, padded by repeating the last."""
        return self.row_ts[self._padded_rows()]

    @cached_property
    def mask(self) -> np.ndarray:
        """(series, n, observed): True where there is a measurement."""
        return self._padded_with_zeros(~np.isnan(self.row_ys))

    @cached_property
    def ys(self) -> np.ndarray:
        """(series, n, observed) measurements; 0 where masked, since a NaN spoils gradients."""
        return np.where(self.mask, self.row_ys[self._padded_rows()], 0.0)

    @cached_property
    def inputs(self) -> np.ndarray:
        """(series, n, inputs) values of u(t) at `ts`, padded by repeating the last."""
        return self.row_inputs[self._padded_rows()]

    @cached_property
    def doses(self) -> np.ndarray:
        """(series, n, doses) amounts given at `ts`, and 0 elsewhere."""
        return self._padded_with_zeros(self.row_doses)

    @cached_property
    def row_series(self) -> np.ndarray:
        """The position of each row's series."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each series begins in the `row_` arrays."""
        return np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, positions: int | slice | ArrayLike) -> "Dataset":
        """The series at these positions, padded only to the longest among them."""
        index = positions if isinstance(positions, slice) else np.asarray(positions)
        chosen = np.atleast_1d(np.arange(len(self))[index])
        lengths = self.lengths[chosen]
        shifts = self.starts[chosen] - (np.cumsum(lengths) - lengths)
        rows = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        ids = tuple(self.ids[position] for position in chosen)
        return self.with_rows(rows, lengths=lengths, covariates=self.covariates[chosen], ids=ids)

    def with_rows(self, rows: np.ndarray, **changes: Any) -> "Dataset":
        """A copy with these rows of every `row_` array, and then the `changes`."""
        names = (field.name for field in dataclasses.fields(self))
        taken = {name: getattr(self, name)[rows] for name in names if name.startswith("row_")}
        return dataclasses.replace(self, **taken | changes)

    def length_groups(self) -> list[np.ndarray]:
        """Positions of series whose lengths are within a factor of two, shortest group first.

        `data[group]` is then less than half padding.
        """
        octaves = np.frexp(self.lengths)[1]
        return [np.flatnonzero(octaves == octave) for octave in np.unique(octaves)]

    def to_times(self, dates: Any) -> np.ndarray:
        """Calendar dates as times on the axis of `ts`."""
        origin, unit = self._calendar()
        stamps = pd.to_datetime(np.ravel(dates), format="ISO8601", utc=True).tz_localize(None)
        return np.asarray((stamps - origin) / unit).reshape(np.shape(dates))

    def to_dates(self, ts: ArrayLike) -> np.ndarray:
        """Times on the axis of `ts` as calendar dates, to the microsecond."""
        origin, unit = self._calendar()
        microseconds = np.round(np.asarray(ts, float) * (unit.total_seconds() * 1e6))
        return origin.as_unit("us").to_datetime64() + microseconds.astype("timedelta64[us]")

    def __repr__(self) -> str:
        parts = [f"{len(self):,} series", f"{len(self.row_ts):,} rows"]
        if len(self):
            parts.append(f"t from {self.row_ts.min():g} to {self.row_ts.max():g}")
        if self.origin is not None:
            parts[-1] += f" {self.time_unit} since {self.origin}"
        for label, names in [
            ("observed", self.names),
            ("inputs", self.input_names),
            ("covariates", self.covariate_names),
            ("doses", self.dose_names),
        ]:
            if names:
                parts.append(f"{label} {list(names)}")
        if censored := np.isfinite(self.row_limits).sum():
            parts.append(f"{censored:,} below a limit")
        return f"Dataset({', '.join(parts)}, {np.isnan(self.row_ys).sum() - censored:,} missing)"

    def _calendar(self) -> tuple[pd.Timestamp, pd.Timedelta]:
        if self.origin is None:
            raise DataError("these times were read as numbers, so they have no calendar dates")
        return self.origin, pd.Timedelta(1, self.time_unit)

    def _padded_with_zeros(self, values: np.ndarray) -> np.ndarray:
        rows = self._padded_rows()
        return values[rows] * (np.arange(rows.shape[1]) < self.lengths[:, None])[..., None]

    def _padded_rows(self) -> np.ndarray:
        longest = int(self.lengths.max(initial=0))
        cells = len(self) * longest
        values = cells * (1 + len(self.names) + len(self.input_names))
        if values > MAX_PADDED_VALUES and cells > MAX_PADDING_RATIO * len(self.row_ts):
            raise DataError(
                f"series {self.ids[self.lengths.argmax()]!r} has {longest:,} rows and the median "
                f"series {np.median(self.lengths):,.0f}, so padding all {len(self):,} would take "
                f"{values * 8 / 1e9:.1f} GB for {len(self.row_ts):,} rows. Take series of similar "
                "length together: [data[group] for group in data.length_groups()]"
            )
        return self.starts[:, None] + np.minimum(np.arange(longest), self.lengths[:, None] - 1)
