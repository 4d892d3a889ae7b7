"""Runs a model over many series, in chunks of similar length."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.core.failures import failure_reason
from neuralode.core.solution import SolveError
from neuralode.data import Dataset
from neuralode.fitting import split
from neuralode.fitting.model.ode import Drive, Model
from neuralode.fitting.model.scaling import Values
from neuralode.fitting.study import Study
from neuralode.fitting.windows import beginnings, padded_widths
from neuralode.settings.training import solve_options
from neuralode.settings.validation import SettingsError
from neuralode.training.compiling import jit_for_one_use
from neuralode.training.objective import take

ROWS_A_CHUNK = 100_000


def at_rows(study: Study, params: PyTree, data: Dataset, z0: np.ndarray) -> np.ndarray:
    """(rows, states): the state at every row of `data`, each series starting from `z0`."""
    data = split.starting_at(data, study.settings.start)
    states = np.empty((len(data.row_ts), z0.shape[1]))
    for series, width in _chunks(data, 0):
        windows = take(beginnings(data), series)
        drive = windows.drive(data, width)
        states[windows.rows(width)] = _solve(study, params, z0[series], drive.ts, drive)
    return states if study.settings.start is None else np.delete(states, data.starts, axis=0)


def at_times(
    study: Study, params: PyTree, data: Dataset, z0: np.ndarray, ts: np.ndarray
) -> np.ndarray:
    """(series, n, states) at `ts`, which is (n,) or (series, n), in any order."""
    data = split.starting_at(data, study.settings.start)
    ts = np.broadcast_to(ts, (len(data), ts.shape[-1]))
    elapsed = ts - data.row_ts[data.starts, None]
    if not (valid := np.isfinite(elapsed) & (elapsed >= 0)).all():
        series, position = np.argwhere(~valid)[0]
        raise SettingsError(
            f"cannot predict at t = {ts[series, position]:g}: series {data.ids[series]!r} starts "
            f"at {data.row_ts[data.starts[series]]:g}"
        )
    order = np.argsort(elapsed, axis=1)
    ordered = np.pad(np.take_along_axis(elapsed, order, axis=1), [(0, 0), (1, 0)])
    states = np.empty((*ts.shape, z0.shape[1]))
    for series, width in _chunks(data, ts.shape[1]):
        drive = take(beginnings(data), series).drive(data, width)
        solved = _solve(study, params, z0[series], ordered[series], drive)
        states[series[:, None], order[series]] = solved[:, 1:]
    return states


def _chunks(data: Dataset, outputs: int) -> Iterator[tuple[np.ndarray, int]]:
    widths = padded_widths(data.lengths)
    for width in np.unique(widths).tolist():
        group = np.flatnonzero(widths == width)
        count = -(-len(group) * (width + outputs) // ROWS_A_CHUNK)
        size = -(-len(group) // count)
        # Repeating series fills the last chunk, so that all share one compilation.
        for series in np.resize(group, (-(-len(group) // size), size)):
            yield series, width


def _solve(study: Study, params: PyTree, z0: Values, ts: Values, drive: Drive) -> np.ndarray:
    options = solve_options(study.settings, study.settings.solver, "adjoint")
    with study.precision():
        try:
            zs = np.asarray(_solve_batch(study.model, params, z0, ts, drive, options), float)
        except (RuntimeError, ValueError) as error:  # JAX wraps a callback's error in either
            raise SolveError(failure_reason(error)) from error
    return study.model.scaling.state.undo(zs)


@jit_for_one_use
def _solve_batch(
    model: Model, params: PyTree, z0: Values, ts: Values, drive: Drive, options: dict[str, Any]
) -> Array:
    return jax.vmap(lambda *series: model.solve(params, *series, **options))(z0, ts, drive)
