"""The command line: `python -m experiments.sweep CONFIG key=a,b [key=value ...] [--out DIR]`."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from experiments import train
from experiments.configuration.loading import find_config, load_config
from experiments.configuration.schema import Config, method_label
from experiments.running.claiming import claim_folder
from experiments.running.folder import is_finished, run_conflict, write_json
from experiments.running.interrupts import insistent_interrupts
from experiments.sweeping.free_keys import check_free_keys
from experiments.sweeping.grid import Grid, Point, describe, parse_value
from neuralode.settings.validation import SettingsError

INTERRUPTED = 130
RECORD = "sweep.json"
OUTPUTS = ("runs.csv", "summary.csv", "sweep.png", "report.html")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if every run failed, 2 for bad input and 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(
        prog="python -m experiments.sweep",
        description="Run a config for every combination of values, and compare them over seeds.",
        epilog="The same command resumes, and one with more values runs only the new ones.",
    )
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a TOML file, or the name of a bundled config")
    add("keys", nargs="*", metavar="key=a,b", help="such as solver.rtol=1e-3,1e-5 or seed=0..4")
    add("--out", type=Path, metavar="DIR", help="the folder (default: runs/CONFIG-sweep)")
    args = parser.parse_intermixed_args(argv)
    try:
        with insistent_interrupts():
            return int(all(row["failure"] for row in sweep(args.config, args.keys, args.out)))
    except KeyboardInterrupt:
        print("the same command resumes the sweep", file=sys.stderr)
        return INTERRUPTED
    except (ValueError, OSError) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 2


def sweep(config: str | Path, keys: Sequence[str], out: Path | None = None) -> list[dict[str, Any]]:
    """Runs what is not yet done, writes the tables and the plot, and returns a row for each
    run and gradient method."""
    grid = Grid.parse(keys)
    plan = [(point, _load(config, point)) for point in grid.points()]
    if "train.devices" in grid.swept:  # JAX reads this once, as the first run starts
        most = max(settings.train.devices or 1 for _, settings in plan)
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(most))
    check_free_keys(config, grid, [settings for _, settings in plan])
    name = f"{find_config(config).stem}-sweep"
    with claim_folder(out and Path(out).expanduser(), name, partial(_conflict, plan)) as folder:
        return _run_all(config, grid, plan, folder)


def _run_all(
    config: str | Path, grid: Grid, plan: list[tuple[Point, Config]], folder: Path
) -> list[dict[str, Any]]:
    write_json(folder / RECORD, {"config": str(config), "keys": grid.axes})
    rows = []
    for number, (point, settings) in enumerate(plan, 1):
        run_folder = folder / "runs" / point.folder_name
        done = is_finished(run_folder)
        labels = {key: point.values[key] for key in grid.swept}
        print(f"[{number}/{len(plan)}]", describe(labels) + " (done before)" * done, flush=True)
        failure = None if done else _run(config, point, run_folder)
        if failure is None:
            methods = json.loads((run_folder / "summary.json").read_bytes())["methods"]
        else:
            methods = {method_label(m): {"failure": failure} for m in settings.methods}
        labels["run"] = point.folder_name
        rows += [result | labels | {"method": method} for method, result in methods.items()]

    from experiments.sweeping.results import write_results

    write_results(folder, grid, rows)
    return rows


def _load(config: str | Path, point: Point) -> Config:
    try:
        return load_config(config, point.overrides)
    except SettingsError as error:
        for key, text in point.values.items():
            if isinstance(parse_value(text), list) and str(error).startswith(f"{key} "):
                raise SettingsError(f"{error}; to sweep a key, leave out the brackets") from None
        raise


def _conflict(plan: list[tuple[Point, Config]], folder: Path) -> str | None:
    """What the sweep would overwrite in `folder`, if anything."""
    for name in () if (folder / RECORD).exists() else OUTPUTS:
        if (folder / name).exists():
            return f"holds {name}, which is not from a sweep"
    for point, settings in plan:
        if reason := run_conflict(settings, folder / "runs" / point.folder_name):
            return f"has runs/{point.folder_name}, which {reason}"
    return None


def _run(config: str | Path, point: Point, folder: Path) -> str | None:
    """Runs one point exactly as `experiments.train` would. Returns why it could not, if so."""
    try:
        code = train.main([str(config), *point.overrides, f"--out={folder}", "--traceback"])
    except OSError:  # a full disk would fail every later run too
        raise
    except Exception as error:  # a user's field or task may raise anything
        return f"{type(error).__name__}: {error}".splitlines()[0]
    finally:
        if jax := sys.modules.get("jax"):
            jax.clear_caches()  # or memory grows with every run's compiled programs
    if code == INTERRUPTED:
        raise KeyboardInterrupt
    return None


if __name__ == "__main__":
    sys.exit(main())
