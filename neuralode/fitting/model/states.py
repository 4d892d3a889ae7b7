"""The states of a model: their names, which are measured, and where each series starts."""

from dataclasses import dataclass

import numpy as np

from neuralode.data import Dataset
from neuralode.fitting.split import series_of_rows
from neuralode.settings.fitting import ModelSettings
from neuralode.settings.validation import SettingsError, find_name


@dataclass(frozen=True)
class States:
    names: tuple[str, ...]
    observed: np.ndarray  # the state that each measured column shows
    given: dict[int, float | int]  # a state's starting value, or the position of its covariate
    learned: np.ndarray  # the states whose start is learned for each series

    @classmethod
    def describe(cls, data: Dataset, settings: ModelSettings) -> "States":
        hidden = [f"hidden{number + 1}" for number in range(settings.hidden or 0)]
        names = (*(settings.states or data.names), *hidden)
        if len(set(names)) < len(names):
            raise SettingsError(f"the states {list(names)} must have different names")

        def state(name: str) -> int:
            return find_name(name, names, "one of the states")

        given = {
            state(name): find_name(value, data.covariate_names, "one of the covariates")
            if isinstance(value, str)
            else float(value)
            for name, value in settings.initial.items()
        }
        if isinstance(settings.learn_initial, list):
            learned = sorted({state(name) for name in settings.learn_initial})
        elif settings.learn_initial is None:
            learned = [index for index in range(len(names)) if index not in given]
        else:
            learned = list(range(len(names))) if settings.learn_initial else []
        observed = np.array([state(name) for name in data.names])
        return cls(names, observed, given, np.array(learned, int))

    def first_guess(self, data: Dataset, means: np.ndarray) -> np.ndarray:
        """Each series' start: what was given, else its first measurement, else zero."""
        guess = np.zeros((len(data), len(self.names)))
        guess[:, self.observed] = means
        series = series_of_rows(data)
        for column, state in enumerate(self.observed):
            rows = np.flatnonzero(~np.isnan(data.row_ys[:, column]))
            measured, first = np.unique(series[rows], return_index=True)
            guess[measured, state] = data.row_ys[rows[first], column]
        for state, value in self.given.items():
            guess[:, state] = data.covariates[:, value] if isinstance(value, int) else value
        return guess

    def offset_for_new_series(self, offsets: np.ndarray) -> np.ndarray:
        """The mean learned offset, except for states that start at a series' own measurement."""
        measured = [s in self.observed and s not in self.given for s in self.learned]
        return np.where(measured, 0.0, offsets.mean(axis=0))
