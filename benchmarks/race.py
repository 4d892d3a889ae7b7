"""Contenders side by side at equal accuracy.

Searching for each peer's tolerance takes far longer than timing it, and gives the same answer each
time. So the searches and the references are kept on disk. Our own tolerance is never kept, every
error is measured again, and all times that are compared come from one run.
"""

import hashlib
import importlib.metadata
import json
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import measure
from benchmarks.measure import Compiled, Rung

CLOSE = 1.3  # a peer that was slower than the fastest by more than this is not timed again


class Entrant(NamedTuple):
    name: str
    family: str  # ours start with "our"
    # (rtol, the steps that it needs, if known) -> a program that gives (values, steps, ...)
    program: Callable[[float, int | None], Compiled]
    like: str = ""  # an earlier entrant whose tolerance is also this one's


@dataclass(frozen=True)
class Referee:
    folder: Path
    all_peers: bool = False

    def reference(self, title: str, inputs: Any, compute: Callable[[], Any]) -> np.ndarray:
        path = self._path(title, inputs).with_suffix(".npy")
        if not path.exists():
            np.save(path, measure.flat(compute()))
        return np.load(path)

    def race(
        self, title: str, entrants: list[Entrant], right: np.ndarray, target: float
    ) -> list[dict[str, Any]]:
        """One row an entrant. Only those that were timed and were accurate have `seconds`."""
        path = self._path(title, right).with_suffix(".json")
        notes = json.loads(path.read_text()) if path.exists() else {}
        times = {x.name: notes[x.name]["seconds"] for x in entrants if notes.get(x.name)}
        rows: dict[str, dict[str, Any]] = {}
        programs: dict[str, Compiled] = {}
        for entrant in entrants:
            known = notes.get(entrant.name)
            row = rows[entrant.name] = {"contender": entrant.name, "family": entrant.family}
            if known is not None:
                row |= {key: value for key, value in known.items() if key != "seconds"}
                if not known or not (self.all_peers or _in_front(entrant.name, times)):
                    continue
            start = known or (rows.get(entrant.like) if entrant.like != entrant.name else None)
            if found := _qualify(entrant, start, right, target):
                rung, programs[entrant.name] = found
                row |= vars(rung) | {"memory_bytes": found[1].memory_bytes}
                row["compile_seconds"] = found[1].compile_seconds

        seconds = measure.interleaved_seconds([x.call for x in programs.values()])
        for name, took in zip(programs, seconds):
            rows[name]["seconds"] = took
        for name, row in rows.items():
            if not row["family"].startswith("our") and (name in programs or name not in notes):
                notes[name] = _note(row, programs[name]) if name in programs else {}
        path.write_text(json.dumps(notes, indent=1))
        jax.clear_caches()
        return list(rows.values())

    def _path(self, title: str, inputs: Any) -> Path:
        versions = " ".join(importlib.metadata.version(name) for name in ("jax", "diffrax"))
        digest = hashlib.sha256(versions.encode() + measure.flat(inputs).tobytes()).hexdigest()
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f"{title} {digest[:10]}".replace(" ", "_")


def _note(row: dict[str, Any], program: Compiled) -> dict[str, Any]:
    """With its quickest call, which a busy machine disturbs least."""
    repeats = min(int(0.1 / row["seconds"]), 30)
    quickest = min([row["seconds"], *timeit.repeat(program.call, number=1, repeat=repeats)])
    return {key: row[key] for key in ("rtol", "error", "steps", "memory_bytes")} | {
        "seconds": quickest
    }


def _in_front(name: str, times: dict[str, float]) -> bool:
    """Peers that are not split are a class of their own: that is how most people run them."""
    rivals = (took for other, took in times.items() if "split" in name or "split" not in other)
    return times[name] <= CLOSE * min(rivals)


def _qualify(
    entrant: Entrant, start: dict[str, Any] | None, right: np.ndarray, target: float
) -> tuple[Rung, Compiled] | None:
    """At the tolerance in `start` if that is accurate, or else at the loosest that is."""
    if start is not None and "rtol" not in start:
        return None
    if start is not None:
        program = entrant.program(start["rtol"], start["steps"])
        error = measure.relative_error(program.call()[0], right)
        if error <= target:
            return Rung(start["rtol"], error, start["steps"]), program
    rungs = measure.climb(lambda rtol: entrant.program(rtol, None), right, target)
    if not rungs or not rungs[-1].error <= target:
        return None
    return rungs[-1], entrant.program(rungs[-1].rtol, rungs[-1].steps)
