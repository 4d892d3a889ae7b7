"""Datasets from arrays and DataFrames, and their padding."""

import datetime

import numpy as np
import pandas as pd
import pytest

from neuralode.data import DataError, from_arrays, from_frame

NAN = np.nan


@pytest.mark.parametrize(
    "make",
    [
        lambda: from_arrays([[2, 0, 1], [5]], [[3, 1, NAN], [7]]),
        lambda: from_arrays([[0, 1, 2], [5, NAN, NAN]], np.array([[1, None, 3], [7, NAN, NAN]])),
        lambda: from_arrays(
            np.array([[0, 1, 2], [5, 5, 5]]),
            np.array([[1, np.inf, 3], [7, 9, 9]]),
            mask=np.array([[1, 0, 1], [1, 1, 1]], bool),
            lengths=[3, 1],
        ),
        lambda: from_arrays([[0, 1, 2], [5]], [np.ma.masked_equal([1, 9, 3], 9), [7]]),
        lambda: from_frame(
            pd.DataFrame(
                {"id": [1, 0, 0, 0], "t": [5, 2, 1, 0], "y": pd.array([7, 3, None, 1])}
            ).set_index(["id", "t"]),
            id="id",
        ),
    ],
)
def test_every_layout_gives_the_same_dataset(make):
    data = make()
    assert data.ts.tolist() == [[0, 1, 2], [5, 5, 5]]
    assert data.ys[..., 0].tolist() == [[1, 0, 3], [7, 0, 0]]
    assert data.mask[..., 0].tolist() == [[True, False, True], [True, False, False]]
    assert data.lengths.tolist() == [3, 1]
    assert (data.ids, data.names) == ((0, 1), ("y",))
    assert (data.inputs.shape, data.covariates.shape) == ((2, 3, 0), (2, 0))
    assert data.ts.dtype == data.ys.dtype == np.float64


def test_shared_times_and_single_series():
    ys = np.arange(24.0).reshape(2, 3, 4)
    np.testing.assert_array_equal(from_arrays([0, 1, 2], ys).ys, ys)
    np.testing.assert_array_equal(from_arrays([0, 1, 2], ys[0]).ys, ys[:1])
    assert from_arrays(None, ys, interval=0.5).ts.tolist() == [[0, 0.5, 1]] * 2
    assert from_arrays([0, 1], pd.DataFrame({"hare": [1, 2], "lynx": [3, 4]})).names == (
        "hare",
        "lynx",
    )


def test_dates_and_durations():
    dates = pd.to_datetime(["2024-01-01 00:00", "2024-01-02 12:00"])
    for stamps in (dates, dates.tz_localize("Asia/Tokyo"), dates - dates[0]):
        assert from_frame(pd.Series([1, 2], stamps)).ts.tolist() == [[0, 1.5]]
        assert from_arrays(stamps, [1, 2]).ts.tolist() == [[0, 1.5]]
    for stamps in (
        [datetime.date(2024, 2, 1), datetime.date(2024, 3, 1)],
        [datetime.timedelta(0), datetime.timedelta(29)],
        pd.period_range("2024-02", periods=2, freq="M"),
    ):
        assert from_frame(pd.DataFrame({"t": stamps, "y": [1, 2]})).ts.tolist() == [[0, 29]]


def test_numbers_given_as_arrays_are_never_taken_for_dates():
    assert from_arrays([20240131, 20240201], [1, 2]).ts.tolist() == [[20240131, 20240201]]


@pytest.mark.parametrize("seed", range(5))
def test_gaps_in_inputs_are_filled_within_each_series(seed):
    rng = np.random.default_rng(seed)
    ts = [np.sort(rng.random(n)) for n in rng.integers(3, 12, 4)]
    us = [np.where((rng.random(len(t)) < 0.5) | (t == t[1]), rng.random(len(t)), NAN) for t in ts]
    linear, held = (from_arrays(ts, ts, inputs=us, fill_inputs=f) for f in ("linear", "previous"))
    for i, (t, u) in enumerate(zip(ts, us)):
        known = ~np.isnan(u)
        np.testing.assert_allclose(linear[i].inputs.ravel(), np.interp(t, t[known], u[known]))
        latest = np.maximum(np.cumsum(known) - 1, 0)
        np.testing.assert_array_equal(held[i].inputs.ravel(), u[known][latest])


def test_selecting_series():
    data = from_arrays([[0, 1, 2], [5], [3, 4]], [[1, 2, 3], [4], [5, 6]], covariates=[7, 8, 9])
    part = data[[2, 1]]
    assert part.ts.tolist() == [[3, 4], [5, 5]]
    assert part.ys[..., 0].tolist() == [[5, 6], [4, 0]]
    assert (part.ids, part.covariates.tolist()) == ((2, 1), [[9], [8]])
    assert data[1:].ids == data[data.lengths < 3].ids == (1, 2)


def test_very_uneven_series_are_read_but_not_padded_together():
    ids = np.concatenate([np.zeros(20_000, int), np.arange(1, 5001)])
    data = from_frame(pd.DataFrame({"id": ids, "y": 1.0}), id="id", interval=1)
    with pytest.raises(DataError, match=r"series 0 has 20,000 rows.*length_groups"):
        data.ys.sum()
    parts = [data[group] for group in data.length_groups()]
    assert sum(part.ys.sum() for part in parts) == len(ids)
    assert sum(part.ys.size for part in parts) < 2 * len(ids)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: from_arrays([0, 1, 2], np.ones((2, 3))), "3 rows in ts but 2 in ys"),
        (lambda: from_arrays([0, NAN], [1, 2]), "ts, row 1.*no time"),
        (lambda: from_arrays([[0], [0, 1]], [[1], [1, np.inf]]), r"row \(1, 1\).*not finite"),
        (lambda: from_arrays([0, 1], [1j, 2]), "complex"),
        (lambda: from_arrays([], []), "axis of time"),
        (lambda: from_arrays(None, [1, 2]), "interval="),
        (lambda: from_arrays([0, 1], [1, 2], mask=[0.5, 1]), "True or False"),
        (lambda: from_arrays([0, 1], [1, 2], names=["a", "b"]), "need 1 different"),
        (lambda: from_arrays([[0], [0]], [[1], [2]], covariates=[1]), "each of 2 series"),
        (lambda: from_frame("trial.csv"), "read_csv"),
        (lambda: from_frame(pd.DataFrame({"a": [1], "b": [2]})), "name the time column"),
        (lambda: from_frame(pd.DataFrame({"t": [0, 1], "y": [1, "x"]}, [7, 9])), "row 9.*'x'"),
    ],
)
def test_bad_input_names_the_cause(make, message):
    with pytest.raises(DataError, match=message):
        make()
