"""Series that were not fitted: one made from covariates and doses, and where any of them starts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import PyTree

from neuralode.data import Dataset, from_arrays
from neuralode.fitting import preparing
from neuralode.fitting.model.states import first_measurements
from neuralode.fitting.results.simulation import Subjects, at_times
from neuralode.fitting.study import Study
from neuralode.settings.validation import SettingsError, find_name

NEWTON_STEPS = 20


def design(
    study: Study,
    like: Dataset | None,
    covariates: Mapping[str, Any] | None,
    doses: Any,
    inputs: Mapping[str, Any] | None,
) -> Dataset:
    """One series without measurements. What is not given is taken from the series `like`."""
    data = study.data
    by_column = isinstance(doses, Mapping) and bool(doses) and set(doses) <= set(data.dose_names)
    if doses is not None and not by_column and len(data.dose_names) != 1:
        raise SettingsError(f"give doses by column; the model has {list(data.dose_names)}")
    records: dict[str, Any] = {name: {} for name in data.dose_names}
    if like:
        records = dict(zip(data.dose_names, (zip(like.row_ts, x) for x in like.row_doses.T)))
        records |= dict(zip(data.input_names, (zip(like.row_ts, x) for x in like.row_inputs.T)))
    if doses is not None:
        records |= doses if by_column else {data.dose_names[0]: doses}
    source = like or study.fitted
    start = source.row_ts[source.starts].min()
    for name, given in (inputs or {}).items():
        name = data.input_names[find_name(name, data.input_names, "one of the inputs")]
        records[name] = {start: given} if np.isscalar(given) else given
    rows = [{"": start}] + [
        {"": float(preparing.as_times(data, t)), name: value}
        for name, pairs in records.items()
        for t, value in (pairs.items() if isinstance(pairs, Mapping) else pairs)
    ]
    frame = pd.DataFrame(rows, columns=["", *data.input_names, *data.dose_names], dtype=float)

    known = dict(zip(data.covariate_names, like.covariates[0])) if like else {}
    for name, value in (covariates or {}).items():
        if isinstance(value, str):
            known |= {
                x: 0.0 for x in data.covariate_names if x.lower().startswith(f"{name}=".lower())
            }
            name, value = f"{name}={value}", 1.0
        known[data.covariate_names[find_name(name, data.covariate_names, "a covariate")]] = value
    for name in {*data.covariate_names, *data.input_names} - {*known, *records}:
        raise SettingsError(
            f"a new series needs {name.partition('=')[0]!r}, in covariates= or inputs="
        )

    ts, us, amounts = np.split(frame.to_numpy(), [1, 1 + len(data.input_names)], axis=1)
    made = from_arrays(ts[:, 0], 0 * ts, inputs=us, doses=amounts, input_names=data.input_names)
    blank = np.full((len(made.row_ts), len(data.names)), np.nan)
    return made.with_rows(
        np.arange(len(blank)),
        row_ys=blank,
        row_limits=blank,
        names=data.names,
        dose_names=data.dose_names,
        covariates=np.array([[known[name] for name in data.covariate_names]], float),
        covariate_names=data.covariate_names,
        ids=like.ids if like else ("new",),
    )


def through_first_measurements(study: Study, params: PyTree, subjects: Subjects) -> Subjects:
    """Moves the starts until the model meets each column's first measurement, at its own time."""
    data, model = subjects.data, study.model
    ts, ys = first_measurements(data)
    began, free = data.row_ts[data.starts, None], model.states.from_data
    wanted = ~np.isnan(ys)
    if not model.observation:
        wanted &= np.isin(model.states.observed, free)
    if not len(free) or not (wanted & ((ts > began) | bool(model.observation))).any():
        return subjects

    def misses(z0: np.ndarray) -> np.ndarray:
        times = np.where(wanted, ts, began)
        columns = at_times(study, params, subjects._replace(z0=z0), times, throw=False).columns
        return np.where(wanted, np.diagonal(columns, axis1=1, axis2=2) - ys, 0) / model.columns.unit

    accuracy = max(
        study.settings.rtol or 0, 1e-7 if study.settings.precision == "float32" else 1e-14
    )
    moves, nudge = np.eye(len(model.states.names))[free], accuracy**0.5
    z0, miss, reach = subjects.z0, misses(subjects.z0), np.ones((len(data), 1))
    for _ in range(NEWTON_STEPS):
        if not (np.abs(miss) > 10 * accuracy).any() or reach.max() < 0.1:
            break
        slopes = np.stack([misses(z0 + nudge * move) - miss for move in moves], axis=-1) / nudge
        inverse = np.linalg.pinv(np.nan_to_num(slopes), nudge)
        trial = z0 - reach * (inverse @ np.nan_to_num(miss)[..., None])[..., 0] @ moves
        found = misses(trial)
        better = (found**2).sum(1, keepdims=True) < (miss**2).sum(1, keepdims=True)
        z0, miss = np.where(better, trial, z0), np.where(better, found, miss)
        reach = np.where(better, 1, reach / 2)
    return subjects._replace(z0=z0)
