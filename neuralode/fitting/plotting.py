"""Figures of fits, learned fields and training curves. None of them touches pyplot's state."""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from neuralode.data import Dataset
from neuralode.fitting.prediction import Predictor

MAX_PANELS = 12
MAX_COLUMNS = 4
MAX_POINTS = 2000  # drawn for one series
CURVE_POINTS = 300
STYLES = ("-", "--", ":", "-.")


class NotebookFigure(Figure):
    """Shows itself as the value of a cell, which a plain figure does only after pyplot is used."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


class _Shown(NamedTuple):
    """A series to draw: how many of its rows were fitted, and each model's states along `ts`."""

    data: Dataset
    fitted: int
    ts: np.ndarray
    curves: dict[str, np.ndarray]


def plot_fits(fits: Mapping[str, Predictor]) -> Figure:
    """Measurements and models against time, a panel for each series and measured column."""
    first = next(iter(fits.values()))
    names = first.data.names[:MAX_COLUMNS]
    shown = _choose_series(fits)
    panels = [(series, column) for series in shown for column in range(len(names))]
    long = first.data.lengths.max() > 200 and len(panels) <= 4
    across = 1 if long else min(4 // len(names) * len(names), len(panels))
    figure, axes = _grid(len(panels), across, (9, 2.8) if long else (3.6, 2.7))
    for ax, (series, column) in zip(axes, panels):
        data, state = series.data, first.study.model.states.observed[column]
        clock: Any = np.asarray if data.origin is None else data.to_dates
        every = -(-len(data.row_ts) // MAX_POINTS)
        for rows, label, face in [
            (slice(0, series.fitted, every), "fitted data", "0.25"),
            (slice(series.fitted, None, every), "held out", "none"),
        ]:
            if len(data.row_ts[rows]):
                points = clock(data.row_ts[rows]), data.row_ys[rows, column]
                ax.plot(*points, "o", ms=2 if long else 4, c="0.25", mfc=face, mew=0.6, label=label)
        for number, (label, ys) in enumerate(series.curves.items()):
            ax.plot(clock(series.ts), ys[:, state], label=_literal(label), **_style(number))
        if data.origin is not None:
            ax.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
        title = f"series {data.ids[0]}" if len(first.data) > 1 else ""
        title += "" if series.fitted else " (held out)" if title else "held out"
        ax.set(xlabel="time", ylabel=_literal(names[column]), title=_literal(title))
    _legend(figure)
    return figure


def plot_fields(fits: Mapping[str, Predictor]) -> Figure:
    """Each model's field over its first two states, or its rate against its only state.

    Time, further states, inputs and covariates are held at their means.
    """
    figure, axes = _grid(len(fits), min(len(fits), 3), (4.4, 4))
    shown = _choose_series(fits)
    for ax, (label, fit) in zip(axes, fits.items()):
        paths = [series.curves[label] for series in shown]
        visited = np.concatenate(paths)
        margin = 0.1 * np.where(np.ptp(visited, axis=0) > 0, np.ptp(visited, axis=0), 1)
        ticks = np.linspace(visited.min(axis=0) - margin, visited.max(axis=0) + margin, 19).T
        mesh = np.stack(np.meshgrid(*ticks[:2]), axis=-1).reshape(-1, len(ticks[:2]))
        ys = np.tile(visited.mean(axis=0), (len(mesh), 1))
        ys[:, :2] = mesh
        rates = _rates(fit, ys)
        names = [_literal(name) for name in fit.states]
        if len(names) == 1:
            ax.axhline(0, c="0.7", lw=0.8)
            ax.plot(ys[:, 0], rates[:, 0])
            ax.set(xlabel=names[0], ylabel=f"rate of {names[0]}", title=_literal(label))
            continue
        speed = np.hypot(*(rates[:, :2] / margin[:2]).T)[:, None]
        arrows = 0.5 * rates[:, :2] / np.where(speed > 0, speed, 1)
        ax.quiver(*mesh.T, *arrows.T, angles="xy", scale_units="xy", scale=1, color="0.65")
        for path in paths:
            ax.plot(path[:, 0], path[:, 1], c="C0", lw=1.2, marker="o", ms=4, markevery=[0])
        ax.set(xlabel=names[0], ylabel=names[1], title=_literal(label))
    return figure


def plot_curves(
    curves: Mapping[str, tuple[ArrayLike, ArrayLike]], xlabel: str, ylabel: str
) -> Figure:
    """Curves such as the loss, on a logarithmic axis where their values allow one."""
    figure, (ax,) = _grid(1, 1, (6.4, 4))
    for number, (label, (x, y)) in enumerate(curves.items()):
        marker = "o" if np.size(x) <= 30 else None
        ax.plot(x, y, label=_literal(label), marker=marker, ms=4, **_style(number))
    values = np.concatenate([np.zeros(0), *(np.ravel(y) for _, y in curves.values())])
    if (values > 0).any() and not (values < 0).any():
        ax.set_yscale("log")
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.grid(alpha=0.3)
    _legend(figure)
    return figure


def _choose_series(fits: Mapping[str, Predictor]) -> list[_Shown]:
    """The first few series, of which up to half are held out."""
    study = next(iter(fits.values())).study
    room = MAX_PANELS // min(len(study.data.names), MAX_COLUMNS)
    tests = min(len(study.test or ()), room // 2)
    held = np.flatnonzero(study.fitted_lengths == 0)[: room // 2]
    kept = np.flatnonzero(study.fitted_lengths)[: room - tests - len(held)]
    sources = [(study.data, i, study.fitted_lengths[i]) for i in [*kept, *held]]
    sources += [(study.test, i, 0) for i in range(tests) if study.test]
    shown = []
    for data, position, fitted in sources:
        series = data[position]
        points = min(max(CURVE_POINTS, int(data.lengths.max())), MAX_POINTS)
        ts = np.linspace(series.row_ts[0], series.row_ts[-1], points)
        curves = {
            label: fit.predict(ts, series=series.ids[0], data=data, hidden=True)
            for label, fit in fits.items()
        }
        shown.append(_Shown(series, int(fitted), ts, curves))
    return shown


def _rates(fit: Predictor, ys: np.ndarray) -> np.ndarray:
    model = fit.study.model
    measured = model.measured(model.scaling.inputs.shift, model.scaling.covariates.shift)
    time = model.scaling.clock.shift[0]
    with fit.study.precision():
        return np.asarray(jax.jit(jax.vmap(lambda y: fit.field(time, y, measured)))(ys))


def _grid(count: int, across: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    down = math.ceil(count / across)
    inches = max(size[0] * across, 5.5), max(size[1] * down + 0.4, 4)
    figure = NotebookFigure(figsize=inches, layout="constrained")
    return figure, [figure.add_subplot(down, across, number + 1) for number in range(count)]


def _legend(figure: Figure) -> None:
    lines = {str(line.get_label()): line for ax in figure.axes for line in ax.get_lines()}
    if lines:
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=5, frameon=False)


def _style(number: int) -> dict[str, Any]:
    """Methods that agree lie on top of each other, so they differ in dashes as well as colour."""
    return {"color": f"C{number}", "linestyle": STYLES[number % len(STYLES)], "linewidth": 1.5}


def _literal(text: str) -> str:
    """Keeps Matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")
