"""How far a fit is from the measurements, beside three naive baselines."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from neuralode.data import Dataset
from neuralode.fitting.model.scaling import column_scale


class Score(NamedTuple):
    """Errors in the units of the data."""

    rmse: float
    sum_of_squares: float
    measurements: int
    mean_rmse: float  # of always predicting the mean of the fitted data
    last_value_rmse: float  # of repeating the last value that the model was given
    rmse_by_column: dict[str, float]
    line_rmse: float  # of a straight line through what the model was given

    @property
    def baseline_rmse(self) -> float:
        return min(self.mean_rmse, self.last_value_rmse, self.line_rmse)

    def __str__(self) -> str:
        return (
            f"RMSE {self.rmse:.5g} on {self.measurements:,} measurements (naive: mean "
            f"{self.mean_rmse:.4g}, last value {self.last_value_rmse:.4g}, "
            f"line {self.line_rmse:.4g})"
        )


def score_rows(
    data: Dataset, predicted: np.ndarray, rows: np.ndarray, known: np.ndarray, fitted: Dataset
) -> Score | None:
    """Scores the chosen `rows`. The baseline may use the `known` rows and each first value."""
    measured = ~np.isnan(data.row_ys) & rows[:, None]
    if not measured.any():
        return None
    series, means = data.row_series, column_scale(fitted).shift
    first = pd.DataFrame(data.row_ys).groupby(series).first()
    last = pd.DataFrame(np.where(known[:, None], data.row_ys, np.nan)).groupby(series).last()

    def squares(guess: np.ndarray) -> np.ndarray:
        return np.where(measured, (guess - data.row_ys) ** 2, 0.0).sum(axis=0)

    def rmse(guess: np.ndarray) -> float:
        return float(np.sqrt(squares(guess).sum() / measured.sum()))

    own_line = _lines(
        data, np.where(known[:, None], data.row_ys, np.nan), series, data.row_ts, series
    )
    pooled = _lines(fitted, fitted.row_ys, 0 * fitted.row_series, data.row_ts, 0 * series)
    columns = zip(data.names, squares(predicted), measured.sum(axis=0))
    return Score(
        rmse(predicted),
        float(squares(predicted).sum()),
        int(measured.sum()),
        rmse(means),
        rmse(last.fillna(first).to_numpy()[series]),
        {name: float(np.sqrt(total / count)) for name, total, count in columns if count},
        rmse(np.where(np.isnan(own_line), np.where(np.isnan(pooled), means, pooled), own_line)),
    )


def _lines(
    data: Dataset, values: np.ndarray, groups: np.ndarray, at: np.ndarray, of: np.ndarray
) -> np.ndarray:
    """Each group's regression on time, at times `at` in groups `of`; NaN without two times."""

    def mean(table: np.ndarray) -> np.ndarray:
        return pd.DataFrame(table).groupby(groups).mean().to_numpy()

    ts = np.where(np.isnan(values), np.nan, data.row_ts[:, None])
    middle, level = mean(ts), mean(values)
    since = ts - middle[groups]
    spread = mean(since**2)
    slope = mean(since * (values - level[groups])) / np.where(spread > 0, spread, np.nan)
    return level[of] + slope[of] * (at[:, None] - middle[of])
