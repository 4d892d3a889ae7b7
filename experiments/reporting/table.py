"""The table that ends a run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("train\nloss", "train_loss", "{:.5g}".format),
    ("test\nloss", "test_loss", "{:.4g}".format),
    ("gradient\nerror", "gradient_error", "{:.1e}".format),
    ("forward\nevals", "forward_evaluations", "{:.0f}".format),
    ("backward\nevals", "backward_evaluations", "{:.0f}".format),
    ("compile\ns", "compile_seconds", "{:.1f}".format),
    ("step\nms", "step_seconds", lambda seconds: f"{1e3 * seconds:.2f}"),
    ("memory\nMB", "memory_bytes", lambda size: f"{size / 1e6:.2f}"),
]


def print_summary(summary: Mapping[str, Any], folder: Path) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, 100)  # a wrapped line is better than a shortened number
    table = Table("method", box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for title, _, _ in _COLUMNS:
        table.add_column(title, justify="right")
    table.add_column("status")
    for method, row in {"untrained": summary["untrained"], **summary["methods"]}.items():
        cells = ["-" if row.get(key) is None else show(row[key]) for _, key, show in _COLUMNS]
        table.add_row(method, *cells, row.get("status", ""))
    console.print(table)
    for method, row in summary["methods"].items():
        for line in _notes(row):
            console.print(f"{method}: {printable(line)}", soft_wrap=True)
    console.print(f"Results are in {folder}", soft_wrap=True)


def _notes(row: Mapping[str, Any]) -> list[str]:
    if row["failure"]:
        return [f"failed {row['failure']}"]
    scores = [
        f"{part} RMSE {row[f'{part}_rmse']:.5g} (naive {row[f'{part}_baseline_rmse']:.4g})"
        for part in ("train", "test")
        if row.get(f"{part}_rmse") is not None
    ]
    if row.get("parameters") and scores:
        scores.append(f"sum of squares {row['train_sum_of_squares']:.5g}")
    values = [f"{name} = {_numbers(value)}" for name, value in row.get("parameters", {}).items()]
    findings = [f"{name} = {_numbers(value)}" for name, value in row.get("findings", {}).items()]
    return [", ".join(parts) for parts in (scores, values) if parts] + findings


def _numbers(value: Any) -> str:
    if value is None:  # as JSON holds a value that is not finite
        return "-"
    return f"[{', '.join(map(_numbers, value))}]" if isinstance(value, list) else f"{value:.5g}"


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
