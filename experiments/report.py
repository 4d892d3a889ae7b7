"""A run's report, made from its folder alone: `python -m experiments.report DIR`."""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from experiments.reporting import page
from neuralode.settings.validation import SettingsError

REPORT = "report.html"
MAX_VALUES_SHOWN = 24
_CAPTIONS = {
    "fit": "Measurements and fitted models",
    "field": "The learned field",
    "loss_by_step": "Loss against step",
    "loss_by_time": "Loss against training time",
    "gradient_error": "Gradient error against step",
}
_LEADING = ("status", "train_loss", "test_loss", "gradient_error")
_OWN_TABLES = {
    "findings": "Findings",
    "parameters": "Fitted parameters",
    "initial_state": "Initial state",
}


def write_report(run_dir: Path) -> Path:
    """Writes `report.html` in a finished run's folder, and returns its path."""
    folder = Path(run_dir)
    summary, config, record = (_read(folder, name) for name in ("summary", "config", "run"))
    methods = summary.get("methods")
    if not isinstance(methods, dict):
        raise SettingsError(f"{folder / 'summary.json'} is not the summary of a run")

    parts = [
        page.paragraph(f"{method} failed {row['failure']}", problem=True)
        for method, row in methods.items()
        if row.get("failure")
    ]
    parts += _results(methods, summary.get("untrained", {}))
    if plots := sorted(folder.glob("plots/*.png"), key=_plot_order):
        parts.append(page.heading("Plots"))
        parts += [page.picture(plot, _CAPTIONS.get(plot.stem, _words(plot.stem))) for plot in plots]
    for title, values in [
        ("Config", config),
        ("Training and solver settings in force", summary.get("settings", {})),
        ("Versions", record.get("versions", {})),
    ]:
        rows = [(key, _shown(value, digits=15)) for key, value in _flattened(values)]
        parts.append(page.folded(title, page.table(["key", "value"], rows, numbers=False)))
    return page.write_page(folder / REPORT, f"Run {folder.resolve().name}", parts)


def _read(folder: Path, name: str) -> dict[str, Any]:
    path = folder / f"{name}.json"
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise SettingsError(f"{folder} holds no finished run: there is no {path.name}") from None
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise SettingsError(f"{path} is damaged")
    return values


def _results(methods: dict[str, Any], untrained: dict[str, Any]) -> list[str]:
    """Every value in the summary, so that a task's own scores appear too."""
    columns = {**methods, "untrained": untrained}
    scores = {
        name: {key: value for key, value in row.items() if key not in (*_OWN_TABLES, "failure")}
        for name, row in columns.items()
    }
    parts = [
        page.heading("Results"),
        _comparison(
            {name: {_words(k): v for k, v in _leading_first(row)} for name, row in scores.items()}
        ),
        page.paragraph(
            "Gradient error is the largest that was found during training, relative to a tight "
            "float64 solve. Solver steps and evaluations are per example."
        ),
    ]
    for key, title in _OWN_TABLES.items():
        values = {name: dict(_flattened(row.get(key) or {})) for name, row in columns.items()}
        if any(values[method] for method in methods):
            parts += [page.heading(title), _comparison(values)]
    return parts


def _leading_first(row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return _flattened(dict.fromkeys(_LEADING) | dict(row))


def _comparison(columns: dict[str, dict[str, Any]]) -> str:
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    rows = [[key, *(_shown(column.get(key)) for column in columns.values())] for key in keys]
    return page.table(["", *columns], rows)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _shown(value: Any, digits: int = 5) -> str:
    if isinstance(value, list):
        shown = [_shown(item, digits) for item in value[:MAX_VALUES_SHOWN]]
        more = [f"... ({len(value):,} in all)"] if len(value) > len(shown) else []
        return f"[{', '.join(shown + more)}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"
    return "-" if value is None else str(value)


def _words(key: str) -> str:
    return key.replace("_", " ").replace("rmse", "RMSE")


def _plot_order(path: Path) -> tuple[int, str]:
    return [*_CAPTIONS, path.stem].index(path.stem), path.stem


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.report", description="Write a run's report.html again."
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder of a finished run")
    try:
        print(write_report(parser.parse_args().folder))
    except (SettingsError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
