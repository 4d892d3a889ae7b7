"""Whole processes, from launch to a trained model."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _timed(*arguments: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *arguments], capture_output=True, text=True, check=True
    )
    return time.perf_counter() - start, done.stdout


def launch_rows(quick: bool) -> Iterator[dict[str, Any]]:
    """Each takes 300 steps of Adam on the same data. Ours also checkpoints, plots and reports."""
    seconds, printed = _timed("benchmarks.diffrax_loop")
    yield {"program": "diffrax loop", "seconds": seconds, "test loss": float(printed)}
    for overrides in [["methods=adjoint", "audit.count=0"], ["methods=adjoint"], []][
        : 1 if quick else 3
    ]:
        with tempfile.TemporaryDirectory() as folder:
            seconds, _ = _timed("experiments.train", "spiral", *overrides, "--out", f"{folder}/run")
            summary = json.loads(Path(folder, "run/summary.json").read_text())
        name = " ".join(["experiments.train spiral", *overrides])
        yield {
            "program": name,
            "seconds": seconds,
            "test loss": summary["methods"]["adjoint"]["test_loss"],
        }
