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

    @cached_property
    def ts(self) -> np.ndarray:
        """(series, n) times, padded by repeating the last."""
        return self.row_ts[self._padded_rows()]

    @cached_property
    def mask(self) -> np.ndarray:
        """(series, n, observed): True where there is a measurement."""
        rows = self._padded_rows()
        real = np.arange(rows.shape[1]) < self.lengths[:, None]
        return ~np.isnan(self.row_ys)[rows] & real[..., None]

    @cached_property
    def ys(self) -> np.ndarray:
        """(series, n, observed) measurements; 0 where masked, since a NaN spoils gradients."""
        return np.where(self.mask, self.row_ys[self._padded_rows()], 0.0)

    @cached_property
    def inputs(self) -> np.ndarray:
        """(series, n, inputs) values of u(t) at `ts`, padded by repeating the last."""
        return self.row_inputs[self._padded_rows()]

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
        return dataclasses.replace(
            self,
            row_ts=self.row_ts[rows],
            row_ys=self.row_ys[rows],
            row_inputs=self.row_inputs[rows],
            covariates=self.covariates[chosen],
            lengths=lengths,
            ids=tuple(self.ids[position] for position in chosen),
        )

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
        ]:
            if names:
                parts.append(f"{label} {list(names)}")
        return f"Dataset({', '.join(parts)}, {np.isnan(self.row_ys).sum():,} missing)"

    def _calendar(self) -> tuple[pd.Timestamp, pd.Timedelta]:
        if self.origin is None:
            raise DataError("these times were read as numbers, so they have no calendar dates")
        return self.origin, pd.Timedelta(1, self.time_unit)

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
