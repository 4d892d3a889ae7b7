"""The figures of the benchmarks."""

import pandas as pd
from matplotlib.figure import Figure


def curves(rows: pd.DataFrame, panel: str, x: str, ys: list[str]) -> Figure:
    """One line a contender on logarithmic axes, with a column for each value of `panel`."""
    groups = rows.groupby(panel, sort=False)
    figure = Figure(figsize=(3.6 * len(groups), 3.2 * len(ys)), layout="constrained")
    colours = {name: f"C{i}" for i, name in enumerate(rows.contender.unique())}
    grid = figure.subplots(len(ys), len(groups), squeeze=False)
    for y, row_of_axes in zip(ys, grid):
        for (title, group), axes in zip(groups, row_of_axes):
            for name, line in group.groupby("contender", sort=False):
                axes.loglog(line[x], line[y], "o-", color=colours[name], label=name)
            axes.set(title=title, xlabel=x, ylabel=y.replace("_", " "))
    grid[0, 0].legend(fontsize="small")
    return figure


def bars(ratios: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(6, 1 + 0.22 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    labels = ratios.workload + ", " + ratios["mode"] + ", " + ratios.precision
    axes.barh(
        labels, ratios.speed - 1, left=1, color=["C0" if x > 1 else "C3" for x in ratios.speed]
    )
    axes.set_xscale("log", base=2)
    axes.set(xlabel="fastest peer's time over ours")
    axes.invert_yaxis()
    return figure
