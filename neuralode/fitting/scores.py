"""How far a fit is from the measurements, beside two naive baselines."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from neuralode.data import Dataset
from neuralode.fitting.split import series_of_rows


class Score(NamedTuple):
    """Errors in the units of the data."""

    rmse: float
    sum_of_squares: float
    measurements: int
    mean_rmse: float  # of always predicting the mean of the fitted data
    last_value_rmse: float  # of repeating the last value that the model was given
    rmse_by_column: dict[str, float]

    @property
    def baseline_rmse(self) -> float:
        return min(self.mean_rmse, self.last_value_rmse)

    def __str__(self) -> str:
        return (
            f"RMSE {self.rmse:.5g} on {self.measurements:,} measurements (naive: mean "
            f"{self.mean_rmse:.4g}, last value {self.last_value_rmse:.4g})"
        )


def score_rows(
    data: Dataset, predicted: np.ndarray, rows: np.ndarray, known: np.ndarray, means: np.ndarray
) -> Score | None:
    """Scores the chosen `rows`. The baseline may use the `known` rows and each first value."""
    measured = ~np.isnan(data.row_ys) & rows[:, None]
    if not measured.any():
        return None
    series = series_of_rows(data)
    first = pd.DataFrame(data.row_ys).groupby(series).first()
    last = pd.DataFrame(np.where(known[:, None], data.row_ys, np.nan)).groupby(series).last()

    def squares(guess: np.ndarray) -> np.ndarray:
        return np.where(measured, (guess - data.row_ys) ** 2, 0.0).sum(axis=0)

    def rmse(guess: np.ndarray) -> float:
        return float(np.sqrt(squares(guess).sum() / measured.sum()))

    columns = zip(data.names, squares(predicted), measured.sum(axis=0))
    return Score(
        rmse(predicted),
        float(squares(predicted).sum()),
        int(measured.sum()),
        rmse(means),
        rmse(last.fillna(first).to_numpy()[series]),
        {name: float(np.sqrt(total / count)) for name, total, count in columns if count},
    )
