"""A sweep's results over seeds: a table in the terminal and in files, a plot and a page."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.reporting import page
from experiments.reporting.table import printable
from experiments.running.metrics import save_figure
from experiments.sweeping.grid import Grid, describe, parse_value
from neuralode.storage.files import atomic_write

MAX_FAILURES_SHOWN = 10
MAX_LEGEND_ENTRIES = 24
_MARKERS = "os^Dv"


class Measure(NamedTuple):
    key: str
    title: str
    factor: float = 1.0


MEASURES = (
    Measure("train_loss", "train loss"),
    Measure("test_loss", "test loss"),
    Measure("gradient_error", "gradient error"),
    Measure("step_seconds", "step, ms", 1e3),
    Measure("memory_bytes", "memory, MB", 1e-6),
)


def write_results(folder: Path, grid: Grid, rows: list[dict[str, Any]]) -> None:
    """`rows` has one entry for each run and gradient method."""
    labels = [*grid.swept, "method", "run", "failure"]
    numbers = pd.json_normalize(rows).drop(columns=labels).select_dtypes("number")
    runs = pd.concat([pd.DataFrame(rows)[labels], numbers], axis=1)
    groups = [*grid.compared, "method"]
    summary = spread_over_seeds(runs, groups, list(numbers))
    _write_csv(folder / "runs.csv", runs)
    _write_csv(folder / "summary.csv", summary)

    finished = runs[runs["failure"].isna()]
    measures = [m for m in MEASURES if m.key in numbers and finished[m.key].notna().any()]
    header = [*groups, "finished", *(measure.title for measure in measures)]
    table = [
        [
            *(printable(row[key]) for key in groups),
            f"{row['finished']}/{row['runs']}",
            *(_mean_and_spread(row, measure) for measure in measures),
        ]
        for row in summary.to_dict("records")
    ]
    failures = [
        f"{describe({key: row[key] for key in [*grid.swept, 'method']})} failed: {row['failure']}"
        for row in rows
        if row["failure"]
    ]
    if len(failures) > MAX_FAILURES_SHOWN:
        failures[MAX_FAILURES_SHOWN:] = [f"runs.csv lists all {len(failures):,} failures"]
    legend = "Mean ± standard deviation over the seeds that finished."

    parts = [page.table(header, table), page.paragraph(legend)]
    parts += [page.paragraph(failure, problem=True) for failure in failures]
    (folder / "sweep.png").unlink(missing_ok=True)
    if measures:
        save_figure(_plot(finished, grid, measures), folder / "sweep.png")
        parts.append(page.picture(folder / "sweep.png", "Each seed, their mean and their range"))
    given = [(key, ", ".join(texts)) for key, texts in grid.axes.items()]
    parts += [page.heading("Keys"), page.table(["key", "values"], given, numbers=False)]
    page.write_page(folder / "report.html", f"Sweep {folder.resolve().name}", parts)

    text = pd.DataFrame(table, columns=header).to_string(index=False)
    lines = ["", text, legend, *map(printable, failures), f"Results are in {folder}"]
    print("\n".join(lines))


def spread_over_seeds(runs: pd.DataFrame, groups: list[str], keys: list[str]) -> pd.DataFrame:
    """A row for each group. A failed run is counted, but its numbers are left out."""
    finished = runs["failure"].isna()
    by = [runs[key] for key in groups]
    counts = finished.groupby(by, sort=False).agg(runs="size", finished="sum")
    if not keys:
        return counts.reset_index()
    spread = runs[keys].where(finished).groupby(by, sort=False).agg(["mean", "std", "min", "max"])
    spread.columns = [f"{key}_{statistic}" for key, statistic in spread.columns]
    return pd.concat([counts, spread], axis=1).reset_index()


def _mean_and_spread(row: dict[Any, Any], measure: Measure) -> str:
    mean, deviation = (row[f"{measure.key}_{name}"] * measure.factor for name in ("mean", "std"))
    if math.isnan(mean):
        return "-"
    rounded = float(f"{deviation:.2g}")  # so that 340 is not written 3.4e+02
    return f"{mean:.4g}" if math.isnan(deviation) else f"{mean:.4g} ± {rounded:g}"


def _plot(runs: pd.DataFrame, grid: Grid, measures: list[Measure]) -> Figure:
    """The first compared key runs along the axis; the others and the method each get a line."""
    across, *others = [*grid.compared, "method"]
    ticks = grid.axes.get(across) or list(runs[across].unique())
    values = [parse_value(tick) for tick in ticks]
    ordered = all(isinstance(value, int | float) for value in values)
    if ordered:
        ticks = sorted(ticks, key=parse_value)
    positions = runs[across].map({tick: i for i, tick in enumerate(ticks)})
    lines = list(runs.groupby(others, sort=False)) if others else [((), runs)]

    columns = 2 if len(measures) == 4 else min(len(measures), 3)
    down = math.ceil(len(measures) / columns)
    legend_inches = 0.12 * min(len(lines), MAX_LEGEND_ENTRIES)
    inches = max(3.8 * columns, 6), 3 * down + 0.4 + legend_inches
    figure = Figure(figsize=inches, layout="constrained")
    for panel, measure in enumerate(measures, 1):
        ax = figure.add_subplot(down, columns, panel)
        for number, (key, line) in enumerate(lines):
            label = ", ".join(v if k == "method" else f"{k}={v}" for k, v in zip(others, key))
            shift = 0.3 * ((number + 0.5) / len(lines) - 0.5)  # or equal results hide each other
            xs, ys = positions[line.index] + shift, line[measure.key] * measure.factor
            _draw_line(ax, xs, ys, number, label, ordered)
        low, high = runs[measure.key].min(), runs[measure.key].max()
        if low > 0 and high > 10 * low:
            ax.set_yscale("log")
        shown = range(0, len(ticks), math.ceil(len(ticks) / 12))
        names = [printable(ticks[i])[-24:] for i in shown]
        tilt: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 30 else {}
        ax.set_xticks(shown, names, parse_math=False, **tilt)
        ax.set_xlabel(printable(across), parse_math=False)
        ax.set(ylabel=measure.title, xlim=(-0.5, len(ticks) - 0.5))
        ax.grid(alpha=0.3, axis="y")
    if others:
        _legend(figure, characters=40 * columns)
    return figure


def _legend(figure: Figure, characters: int) -> None:
    handles, names = figure.axes[0].get_legend_handles_labels()
    legend = figure.legend(
        handles[:MAX_LEGEND_ENTRIES],
        names[:MAX_LEGEND_ENTRIES],
        loc="outside upper center",
        ncols=max(1, characters // (max(map(len, names)) + 8)),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _draw_line(ax: Axes, xs: pd.Series, ys: pd.Series, number: int, label: str, join: bool) -> None:
    colour, marker = f"C{number}", _MARKERS[(number + number // 10) % len(_MARKERS)]
    spread = ys.groupby(xs).agg(["mean", "min", "max"])
    ax.plot(xs, ys, "_", color=colour, alpha=0.7)
    ax.vlines(spread.index, spread["min"], spread["max"], color=colour, alpha=0.5)
    style = "-" if join else "none"
    ax.plot(spread["mean"], color=colour, marker=marker, ms=5, ls=style, label=printable(label))


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    with atomic_write(path) as file:
        file.write(table.map(_inert).rename(columns=_inert).to_csv(index=False).encode())


def _inert(cell: Any) -> Any:
    """Keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str) or not cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell
    return cell if isinstance(parse_value(cell), int | float) else f"'{cell}"
