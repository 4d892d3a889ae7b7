"""The per-step record of a run: a CSV file, curves, and TensorBoard events."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neuralode.storage.files import atomic_write
from neuralode.training.checkpoint import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def metrics_table(history: History) -> pd.DataFrame:
    """A row a step. `seconds` is the training time so far, without compilation or audits."""
    table = pd.DataFrame({"loss": history.loss, "seconds": np.cumsum(history.seconds)})
    errors = {step: found["gradient_error"] for step, found in history.probes.items()}
    table["gradient_error"] = pd.Series(errors, dtype=float)
    return table.rename_axis("step")


@contextmanager
def metrics_writer(folder: Path, tensorboard: bool) -> Iterator[Any]:
    """Gives a function that brings the folder's metrics up to date with a history."""
    board, logged = None, 0
    if tensorboard:
        from tensorboardX import SummaryWriter

        # Every step is logged again on resuming, so the earlier events are superseded.
        for old in (folder / "tensorboard").glob("events.out.tfevents.*"):
            old.unlink()
        board = SummaryWriter(str(folder / "tensorboard"))

    def write(history: History) -> None:
        nonlocal logged
        table = metrics_table(history)
        with atomic_write(folder / "metrics.csv") as file:
            file.write(table.to_csv(float_format="%.8g").encode())
        if board is not None:
            for name in ("loss", "gradient_error"):
                for step, value in table[name].iloc[logged:].dropna().items():
                    board.add_scalar(name, value, step)
            logged = len(table)
            board.flush()

    try:
        yield write
    finally:
        if board is not None:
            board.close()


def curve_figures(histories: Mapping[str, History]) -> dict[str, "Figure"]:
    from neuralode.fitting.results.plotting import plot_curves

    tables = {method: metrics_table(history) for method, history in histories.items()}
    by_step = {method: (table.index, table["loss"]) for method, table in tables.items()}
    by_time = {method: (table["seconds"], table["loss"]) for method, table in tables.items()}
    errors = {
        method: (list(history.probes), [p["gradient_error"] for p in history.probes.values()])
        for method, history in histories.items()
        if history.probes
    }
    figures = {
        "loss_by_step": plot_curves(by_step, "step", "training loss"),
        "loss_by_time": plot_curves(by_time, "seconds of training", "training loss"),
    }
    if errors:
        figures["gradient_error"] = plot_curves(errors, "step", "relative error of the gradient")
    return figures


def save_figure(figure: "Figure", path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    with atomic_write(path) as file:
        file.write(picture.getvalue())
