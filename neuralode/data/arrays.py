"""Arrays, padded or ragged, to a `Dataset`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuralode.data.columns import Column, Labels
from neuralode.data.dataset import DataError, Dataset
from neuralode.data.frame import evenly_spaced
from neuralode.data.numeric import NumberReader
from neuralode.data.series import Parts, assemble
from neuralode.data.times import read_times, unrolled
from neuralode.settings.reading import Reading
from neuralode.settings.validation import validate


def from_arrays(
    ts: Any,
    ys: Any,
    mask: Any = None,
    *,
    inputs: Any = None,
    covariates: Any = None,
    doses: Any = None,
    interval: float | None = None,
    lengths: Any = None,
    ids: Sequence[Any] | None = None,
    names: Labels = None,
    input_names: Labels = None,
    covariate_names: Labels = None,
    **options: Any,
) -> Dataset:
    """Series from arrays.

    Args:
        ts: (n,) times, shared if there are several series; (series, n); a list with one array a
            series; or None with `interval`. Numbers, dates or durations.
        ys: (n,) or (n, observed) for one series. For several, (series, n, observed) or a list
            with one array a series; with times for each series the last axis is optional.
            NaN is a missing value.
        mask: False where a value is missing; shaped like `ys`, with or without its last axis.
        inputs: u(t) at `ts`, laid out like `ys`.
        covariates: (series,) or (series, covariates).
        doses: amounts given at `ts`, laid out like `ys`.
        interval: a fixed step between rows, in place of `ts`.
        lengths: how many rows of each series are real, if the arrays are padded.
        ids, names, input_names, covariate_names: labels.
        **options: as for `read_csv`.
    """
    cell_options = validate(Reading, options | {"interval": interval}, DataError)
    if cell_options.named:
        raise DataError("arrays have no columns to name; label them with names= and ids=")
    if (ts is None) == (interval is None):
        raise DataError("give either the times ts or, with ts=None, a fixed interval=")
    own_times = ts is not None and _depth(ts) > 1
    several = own_times or _depth(ys) > 2 or _is_ragged(ys)

    values, sizes = _rows(ys, several, "ys")
    series = np.repeat(np.arange(len(sizes)), sizes)
    position = pd.Series(series).groupby(series).cumcount().to_numpy()
    if mask is not None:
        present = _rows(mask, several, "mask", sizes)[0]
        if present.shape[1] not in (1, values.shape[1]) or not np.isin(present, (0, 1)).all():
            raise DataError("mask must hold True or False for each value of ys, or for each row")
        values = pd.DataFrame(values).where(np.broadcast_to(present != 0, values.shape)).to_numpy()

    keep = np.ones(len(series), bool)
    if lengths is not None:
        real = np.ravel(lengths)
        if real.shape != sizes.shape or (real > sizes).any():
            raise DataError(f"lengths must give, for each of {len(sizes)} series, its real rows")
        keep = position < real[series]
    if ts is not None:
        stamps = _rows(ts if own_times else [ts] * len(sizes), True, "ts", sizes)[0]
        if stamps.shape[1] != 1:
            raise DataError("ts must hold one time a row: (n,) or (series, n)")
        keep &= ~(pd.isna(stamps[:, 0]) & pd.isna(values).all(axis=1))  # padding with NaN
    if not (counts := np.bincount(series[keep], minlength=len(sizes))).all():
        raise DataError(f"series {counts.argmin()} has no rows")

    def columns(array: np.ndarray, what: str, labels: Labels, stem: str) -> dict[str, Column]:
        width = array.shape[1]
        defaults = [stem] if width == 1 else [f"{stem}{i}" for i in range(width)]
        given = validate(Reading, {"observe": labels}, DataError).observe
        chosen = _labels(given or defaults, width, f"columns of {what}")
        return {
            name: Column(what, name, pd.Series(array[keep, i], index))
            for i, name in enumerate(chosen)
        }

    index = pd.MultiIndex.from_arrays([series[keep], position[keep]]) if several else position[keep]
    nothing = np.empty((len(series), 0))
    us = nothing if inputs is None else _rows(inputs, several, "inputs", sizes)[0]
    amounts = nothing if doses is None else _rows(doses, several, "doses", sizes)[0]
    constants = nothing if covariates is None else _covariates(covariates, len(sizes))[series]
    numbers = NumberReader((), cell_options, expect_commas=False)
    if ts is None:
        times = evenly_spaced(series[keep], interval, cell_options)
    else:
        clock = columns(stamps, "ts", None, "t")["t"]
        times = read_times(clock, numbers, cell_options, coded_dates=False)
        times = unrolled(times, clock, [series[keep]], cell_options)
    parts = Parts(
        columns(values, "ys", getattr(ys, "columns", None) if names is None else names, "y"),
        columns(us, "inputs", input_names, "u"),
        columns(constants, "covariates", covariate_names, "c"),
        columns(amounts, "doses", None, "dose"),
    )
    labels = _labels(range(len(sizes)) if ids is None else ids, len(sizes), "series")
    return assemble(series[keep], labels, times, parts, numbers, cell_options)


def _depth(array: Any) -> int:
    """The number of axes, which `np.ndim` refuses to count for ragged lists."""
    if isinstance(array, list | tuple):
        return 1 + (_depth(array[0]) if array else 0)
    return np.ndim(array)


def _is_ragged(array: Any) -> bool:
    return isinstance(array, list | tuple) and len({np.shape(part)[:1] for part in array}) > 1


def _as_array(array: Any, what: str) -> np.ndarray:
    if isinstance(array, np.ma.MaskedArray):
        return np.ma.filled(array.astype(float), np.nan)
    try:
        return np.asarray(array)
    except ValueError:
        raise DataError(f"{what} has rows of different lengths") from None


def _rows(
    array: Any, several: bool, what: str, expected: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """All the series end to end as (rows, columns), and the number of rows in each."""
    if not isinstance(array, list | tuple):
        array = _as_array(array, what)
    if _depth(array) < 1 + several or not len(array):
        raise DataError(f"{what} needs an axis of time{', for each series' * several}")
    parts = [_as_array(part, what) for part in (array if several else [array])]
    parts = [part[:, None] if part.ndim == 1 else part for part in parts]
    for i, part in enumerate(parts):
        if part.ndim != 2 or part.shape[1] != parts[0].shape[1]:
            raise DataError(
                f"series {i} of {what} has shape {part.shape}. Each must be (n,) or (n, columns), "
                "with the same columns"
            )
    sizes = np.array([len(part) for part in parts])
    if expected is not None and len(sizes) != len(expected):
        raise DataError(f"{what} has {len(sizes)} series but ys has {len(expected)}")
    if expected is not None and (sizes != expected).any():
        i = (sizes != expected).argmax()
        raise DataError(
            f"series {i} has {sizes[i]} rows in {what} but {expected[i]} in ys. Time comes before "
            "the observed quantities: ys is (n, observed) or (series, n, observed)"
        )
    if expected is None and not parts[0].shape[1]:
        raise DataError(f"{what} has no columns")
    return np.concatenate(parts), sizes


def _covariates(covariates: Any, series: int) -> np.ndarray:
    array = _as_array(covariates, "covariates")
    if array.ndim < 2:
        array = array.reshape((1, -1) if series == 1 else (-1, 1))
    if array.ndim != 2 or len(array) != series:
        raise DataError(
            f"covariates has shape {array.shape}, not one row for each of {series} series"
        )
    return array


def _labels(labels: Any, count: int, what: str) -> tuple[Any, ...]:
    chosen = tuple(labels.tolist() if isinstance(labels, np.ndarray) else labels)
    if len(chosen) != count or len(set(chosen)) != count:
        raise DataError(f"the {count} {what} need {count} different labels, not {chosen[:10]}")
    return chosen
