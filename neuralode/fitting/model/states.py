"""The states of a model: their names, which are measured or dosed, and where each series starts."""

from dataclasses import dataclass

import numpy as np

from neuralode.data import Dataset
from neuralode.settings.fitting import ModelSettings
from neuralode.settings.validation import SettingsError, find_name


@dataclass(frozen=True)
class States:
    names: tuple[str, ...]
    observed: np.ndarray  # the state that each column shows; empty if a function gives the columns
    dosed: np.ndarray  # the state that each column of doses goes into
    given: dict[int, float | str]  # a state's starting value, or the name of its covariate
    parameters: dict[int, str]  # the parameter that is a state's start; `given` has its guess
    learned: np.ndarray  # the states whose start is learned for each series
    only_if_late: np.ndarray  # of those, the ones learned only where no measurement gives it

    @classmethod
    def describe(cls, data: Dataset, settings: ModelSettings, direct: bool) -> "States":
        """`direct` says that each column shows a state."""
        hidden = [f"hidden{number + 1}" for number in range(settings.hidden or 0)]
        names = (*(settings.states or (data.names if direct else ())), *hidden)
        if not names:
            raise SettingsError("with an observation function, name the states in states")
        if len(set(names)) < len(names):
            raise SettingsError(f"the states {list(names)} must have different names")

        def state(name: str) -> int:
            return find_name(name, names, "one of the states")

        observed = np.array([state(name) for name in data.names if direct], int)
        dosed = np.array([state(name) for name in _dose_targets(data, settings, names)], int)
        given: dict[int, float | str] = {int(s): 0.0 for s in dosed if s not in observed}
        parameters = {}
        numbers = settings.constants | settings.params
        sources = [*data.covariate_names, *numbers]
        for name, value in settings.initial.items():
            if isinstance(value, str):
                value = sources[find_name(value, sources, "among covariates, params and constants")]
                if value in settings.params:
                    parameters[state(name)] = value
            number = numbers.get(value, value) if isinstance(value, str) else value
            if isinstance(number, list):
                raise SettingsError(f"{name} starts from {value}, which must then be one number")
            given[state(name)] = number

        if isinstance(settings.learn_initial, list):
            learned = sorted({state(name) for name in settings.learn_initial})
        elif settings.learn_initial is None:
            learned = [index for index in range(len(names)) if index not in given]
        else:
            learned = list(range(len(names))) if settings.learn_initial else []
        is_late = first_measurements(data)[0] != data.row_ts[data.starts, None]
        late = [s for s, x in zip(observed, is_late.T) if x.any() and s not in [*given, *learned]]
        free = np.array(learned + late, int)
        return cls(names, observed, dosed, given, parameters, free, np.isin(free, late))

    @property
    def from_data(self) -> np.ndarray:
        """The learned states that a new series takes from its own first measurements."""
        shown = self.observed if len(self.observed) else self.learned
        return np.array([s for s in self.learned if s in shown and s not in self.given], int)

    def first_guess(self, data: Dataset, means: np.ndarray) -> np.ndarray:
        """Each series' start: what was given, else its first measurement, else zero."""
        guess = np.zeros((len(data), len(self.names)))
        if len(self.observed):
            firsts = first_measurements(data)[1]
            guess[:, self.observed] = np.where(np.isnan(firsts), means, firsts)
        covariates = dict(zip(data.covariate_names, data.covariates.T))
        for state, value in self.given.items():
            guess[:, state] = covariates[value] if isinstance(value, str) else value
        return guess

    def freedom(self, data: Dataset) -> np.ndarray:
        """(series, learned): whether that start is learned for that series."""
        late = np.ones((len(data), len(self.names)), bool)
        if len(self.observed):
            late[:, self.observed] = first_measurements(data)[0] != data.row_ts[data.starts, None]
        return late[:, self.learned] | ~self.only_if_late


def first_measurements(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """(series, columns): the time and the value of each first measurement, or NaN."""
    ts, ys = np.full((2, len(data), len(data.names)), np.nan)
    for column, values in enumerate(data.row_ys.T):
        rows = np.flatnonzero(~np.isnan(values))
        series, first = np.unique(data.row_series[rows], return_index=True)
        ts[series, column], ys[series, column] = data.row_ts[rows[first]], values[rows[first]]
    return ts, ys


def _dose_targets(data: Dataset, settings: ModelSettings, states: tuple[str, ...]) -> list[str]:
    into, columns = settings.dose_into, data.dose_names
    if into and not columns:
        raise SettingsError("dose_into is set, but the data has no doses; read them with doses=")
    if isinstance(into, dict):
        targets = {find_name(name, columns, "a column of doses"): into[name] for name in into}
    else:
        only = into or (states[0] if len(states) == 1 else None)
        targets = dict.fromkeys(range(len(columns)), only) if only else {}
    for position in set(range(len(columns))) - set(targets):
        raise SettingsError(
            f"say with dose_into which of the states {list(states)} {columns[position]!r} goes into"
        )
    return [targets[position] for position in range(len(columns))]
