"""Everything that a run needs in order to go on exactly where it stopped."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from neuralode.settings.differences import first_difference
from neuralode.storage.archive import StorageError, pack, read_archive, unpack, write_archive
from neuralode.training.optimisers import OptimiserState


class RunPosition(NamedTuple):
    """Where training stands. A step replaces it whole, so Ctrl-C never finds it half updated."""

    state: OptimiserState
    best: PyTree  # the parameters with the lowest loss of this stage, kept in case of divergence
    best_loss: float
    key: np.ndarray
    step: int  # also the data position
    stage: int
    stage_step: int
    devices: int
    step_limit: int  # the `max_steps` that backprop has needed so far


class Round(NamedTuple):
    """Where a round of least squares ended. `unsolvable` is a point that stopped it."""

    x: list[float]
    loss: float
    converged: bool = False
    unsolvable: list[float] | None = None
    steps: int = 0


@dataclass
class History:
    """What was measured on the way. `loss` and `seconds` have one entry a step."""

    loss: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    probes: dict[int, dict[str, Any]] = field(default_factory=dict)
    compile_seconds: dict[str, float] = field(default_factory=dict)  # by compiled program
    memory_bytes: int = 0
    skipped: list[int] = field(default_factory=list)  # steps whose gradient was refused
    rounds: list[Round] = field(default_factory=list)
    start_losses: list[float] = field(default_factory=list)  # where each start ended

    def note_program(self, name: str, program: jax.stages.Compiled, seconds: float) -> None:
        self.compile_seconds.setdefault(name, seconds)
        if sizes := program.memory_analysis():  # not every backend has one
            passed = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
            self.memory_bytes = max(self.memory_bytes, sizes.temp_size_in_bytes + passed)


def save_checkpoint(path: Path, identity: Any, position: RunPosition, history: History) -> None:
    header = {
        "identity": identity,
        "probes": history.probes,
        "compile_seconds": history.compile_seconds,
        "memory_bytes": history.memory_bytes,
        "skipped": history.skipped,
        "rounds": history.rounds,
        "start_losses": history.start_losses,
    }
    arrays = {
        **pack("position", jax.tree.map(np.asarray, position)),
        "loss": np.array(history.loss),
        "seconds": np.array(history.seconds),
    }
    write_archive(path, "checkpoint", header, arrays)


def load_checkpoint(
    path: Path, identity: Any, like: RunPosition
) -> tuple[RunPosition, History, Any]:
    """Also gives the identity as it was first written."""
    header, arrays = read_archive(path, "checkpoint")
    if not {"loss", "seconds"} <= set(arrays):
        raise StorageError(f"{path} is damaged; delete it to train again")
    if difference := first_difference(header["identity"], json.loads(json.dumps(identity))):
        raise StorageError(
            f"{path} belongs to another run ({difference}); it is untouched, so choose another "
            "place for this one"
        )
    history = History(
        arrays["loss"].tolist(),
        arrays["seconds"].tolist(),
        {int(step): found for step, found in header["probes"].items()},
        header["compile_seconds"],
        header["memory_bytes"],
        header.get("skipped", []),
        [Round(*found) for found in header.get("rounds", [])],
        header.get("start_losses", []),
    )
    if like.state.memory is None:  # until 0.2.0, least squares kept its state here
        kept = ("position.state.trial", "position.state.memory")
        arrays = {name: array for name, array in arrays.items() if not name.startswith(kept)}
    return unpack("position", arrays, jax.tree.map(np.asarray, like)), history, header["identity"]
