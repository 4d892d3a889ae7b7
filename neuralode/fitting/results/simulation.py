"""Runs a model over many series, in chunks of similar length."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.core.failures import failure_reason
from neuralode.core.solution import SolveError
from neuralode.data import Dataset
from neuralode.fitting.model.ode import Drive, Model, Weights
from neuralode.fitting.study import Study
from neuralode.fitting.windows import beginnings, padded_widths
from neuralode.settings.training import solve_options
from neuralode.settings.validation import SettingsError
from neuralode.training.compiling import jit_for_one_use
from neuralode.training.objective import take

ROWS_A_CHUNK = 100_000
# Small jobs are padded to one shape, so that scores, plots and predictions share a compilation.
FEW_SERIES, USUAL_SERIES, USUAL_TIMES = 256, 32, 300


class Subjects(NamedTuple):
    """Series to run, each from its first row, with its scaled start and its own parameters."""

    data: Dataset
    z0: np.ndarray
    own: dict[str, np.ndarray]

    def at(self, positions: np.ndarray | list[int]) -> "Subjects":
        return Subjects(self.data[positions], *take((self.z0, self.own), np.array(positions)))


class Course(NamedTuple):
    """In the units of the data."""

    states: np.ndarray
    columns: np.ndarray


def at_rows(study: Study, params: PyTree, subjects: Subjects) -> Course:
    """(rows, ...): the model at every row of the data."""
    data, sizes = subjects.data, (subjects.z0.shape[1], len(study.data.names))
    course = Course(*(np.empty((len(data.row_ts), size)) for size in sizes))
    for series, width, outputs in _chunks(study, data, 0):
        windows = take(beginnings(data), series)
        rows, drive = windows.rows(outputs), windows.drive(data, width)
        solved = _solve(study, params, subjects, series, windows.drive(data, outputs).ts, drive)
        course.states[rows], course.columns[rows] = solved
    return course


def at_times(
    study: Study, params: PyTree, subjects: Subjects, ts: np.ndarray, throw: bool = True
) -> Course:
    """(series, n, ...) at `ts`, which is (n,) or (series, n), in any order."""
    data, count = subjects.data, ts.shape[-1]
    ts = np.broadcast_to(ts, (len(data), count))
    elapsed = ts - data.row_ts[data.starts, None]
    if not (valid := np.isfinite(elapsed) & (elapsed >= 0)).all():
        first, position = np.argwhere(~valid)[0]
        raise SettingsError(
            f"cannot predict at t = {ts[first, position]:g}: series {data.ids[first]!r} starts "
            f"at {data.row_ts[data.starts[first]]:g}"
        )
    order = np.argsort(elapsed, axis=1)
    ordered = np.pad(np.take_along_axis(elapsed, order, axis=1), [(0, 0), (1, 0)])
    sizes = subjects.z0.shape[1], len(study.data.names)
    course = Course(*(np.empty((*ts.shape, size)) for size in sizes))
    for series, width, outputs in _chunks(study, data, count + 1):
        drive = take(beginnings(data), series).drive(data, width)
        times = ordered[series][:, np.minimum(np.arange(outputs), count)]
        for whole, part in zip(
            course, _solve(study, params, subjects, series, times, drive, throw)
        ):
            whole[series[:, None], order[series]] = part[:, 1 : count + 1]
    return course


def _chunks(study: Study, data: Dataset, outputs: int) -> Iterator[tuple[np.ndarray, int, int]]:
    """Series, the rows to pad each to, and how many times to save. No `outputs` means each row."""
    widths, longest = padded_widths(data.lengths), int(study.data.lengths.max()) + 1
    small = len(data) <= FEW_SERIES and max(widths.max(), longest, outputs) <= USUAL_TIMES + 1
    widths = np.full_like(widths, max(widths.max(), longest)) if small else widths
    for width in np.unique(widths).tolist():
        group = np.flatnonzero(widths == width)
        count = -(-len(group) * (width + outputs) // ROWS_A_CHUNK)
        size = min(len(study.data), USUAL_SERIES) if small else -(-len(group) // count)
        # Repeating series fills the last chunk, so that all share one compilation.
        for series in np.resize(group, (-(-len(group) // size), size)):
            yield series, width, USUAL_TIMES + 1 if small else outputs or width


def _solve(
    study: Study,
    params: PyTree,
    subjects: Subjects,
    series: np.ndarray,
    ts: np.ndarray,
    drive: Drive,
    throw: bool = True,
) -> Course:
    options = solve_options(study.settings, study.settings.solver, "adjoint")
    z0, own = take((subjects.z0, subjects.own), series)
    model, arguments = study.model, (study.weights(params, {}), own, z0, ts, drive)
    with study.precision():
        zs, columns = jax.device_get(_run_all(model, *arguments, options | {"throw": False}))
        if throw and np.isnan(zs).any():
            try:
                jax.block_until_ready(_run_all(model, *arguments, options))
            except (RuntimeError, ValueError) as error:  # JAX wraps a callback's error in either
                raise SolveError(failure_reason(error)) from error
    return Course(
        model.scaling.state.undo(zs.astype(float)), model.columns.undo(columns.astype(float))
    )


@jit_for_one_use
def _run_all(
    model: Model,
    shared: Weights,
    own: PyTree,
    z0: Array,
    ts: Array,
    drive: Drive,
    options: dict[str, Any],
) -> tuple[Array, Array]:
    def run(own: PyTree, *series: Any) -> tuple[Array, Array]:
        return model.run(shared._replace(named=shared.named | own), *series, **options)

    return jax.vmap(run)(own, z0, ts, drive)
