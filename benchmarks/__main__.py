"""Runs the benchmarks, and writes a table, JSON and a plot for each."""

import argparse
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from benchmarks import plots, speed
from benchmarks.features import feature_rows
from benchmarks.grids import grid_rows
from benchmarks.hard_cases import hard_case_rows
from benchmarks.launch import launch_rows
from benchmarks.measure import workload
from benchmarks.mechanisms import mechanism_rows
from benchmarks.race import Referee
from benchmarks.resident import resident_rows
from benchmarks.scaling import scaling_rows
from benchmarks.stochastic import stochastic_memory_rows, stochastic_rows
from benchmarks.workloads import WORKLOADS

FEW = ["small", "mid", "trained"]
PER_WORKLOAD = {  # each one's usual workloads, by precision
    "gradient": {
        "float32": list(WORKLOADS),
        "float64": ["tiny", *FEW, "long", "mechanistic"],
    },
    "forward": {"float32": FEW},
    "work-precision": {"float64": FEW},
}
RACES = {
    "mechanisms": mechanism_rows,
    "features": feature_rows,
    "stochastic": stochastic_rows,
    "grids": grid_rows,
}
OTHERS: dict[str, Callable[[bool], Iterable[dict[str, Any]]]] = {
    "scaling": scaling_rows,
    "stochastic-memory": stochastic_memory_rows,
    "resident": resident_rows,
    "launch": launch_rows,
    "hard-cases": hard_case_rows,
}


def main() -> None:
    names = [*PER_WORKLOAD, *RACES, *OTHERS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, help="which benchmarks (default: all)")
    add("--workloads", nargs="+", choices=WORKLOADS, help="in place of the usual ones")
    add("--precisions", nargs="+", choices=["float32", "float64"], help="likewise")
    add("--no-adjoints", action="store_true", help="leave out adjoint-ODE peers on networks")
    add("--all-peers", action="store_true", help="also time those that were far behind before")
    add("--quick", action="store_true", help="a few minutes: one workload, and a case of each")
    add("--out", type=Path, default=Path("benchmarks/results"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    # On a GPU, TF32 would round the fields to about the accuracy that is being measured.
    jax.config.update("jax_default_matmul_precision", "highest")
    print(machine())
    referee = Referee(args.out / "searches", args.all_peers)
    for name in args.only:
        if name in OTHERS:
            rows = OTHERS[name](args.quick)
        elif name in RACES:
            rows = RACES[name](referee, args.quick)
        else:
            rows = workload_rows(name, referee, args)
        write(name, pd.DataFrame(rows), args.out)


def workload_rows(
    benchmark: str, referee: Referee, args: argparse.Namespace
) -> Iterable[dict[str, Any]]:
    usual = {"float32": ["small"]} if args.quick else PER_WORKLOAD[benchmark]
    for precision in args.precisions or usual:
        for name in args.workloads or usual.get(precision, FEW[:1] if args.quick else FEW):
            for mode in workload(name).modes[-1 if benchmark == "work-precision" else 0 :]:
                print(f"{benchmark}: {name}, {mode}, {precision}", flush=True)
                key = name, mode, precision
                if benchmark == "work-precision":
                    yield from speed.work_precision_rows(referee, key)
                elif benchmark == "forward":
                    yield from speed.forward_rows(referee, key)
                else:
                    yield from speed.gradient_rows(referee, key, not args.no_adjoints)


def write(name: str, rows: pd.DataFrame, folder: Path) -> None:
    results = {
        "machine": machine(),
        "rows": json.loads(rows.to_json(orient="records", double_precision=15)),
    }
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1))
    tables, figure = [rows], None
    if name in ("gradient", "forward", *RACES):
        ratios = speed.ratios(rows)
        logs = np.log(ratios.set_index(["mode", "precision"]).filter(speed.RATIOS).astype(float))
        groups = logs.groupby(level=[0, 1])
        means = np.exp(groups.mean().assign(**{"least speed": groups["speed"].min()}))
        tables = [ratios, means.reset_index()]
        figure = plots.bars(ratios)
    elif name == "work-precision":
        figure = plots.curves(rows, "workload", "error", ["seconds"])
    elif name == "scaling":
        figure = plots.curves(rows, "axis", "size", ["memory_bytes", "seconds"])
    text = "\n\nGeometric means\n".join(
        table.to_string(index=False, float_format="{:.3g}".format, na_rep="-") for table in tables
    )
    (folder / f"{name}.txt").write_text(text + "\n")
    print(f"\n{name}\n{text}\n", flush=True)
    if figure is not None:
        figure.savefig(folder / f"{name}.png", dpi=120)


def machine() -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "diffrax", "equinox")}
    hardware = {"device": jax.devices()[0].device_kind, "cores": os.cpu_count()}
    return (
        hardware | {"machine": platform.machine(), "python": platform.python_version()} | versions
    )


if __name__ == "__main__":
    main()
