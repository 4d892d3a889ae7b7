"""The folder of a run, which only the config that made it may write to."""

import hashlib
import itertools
import json
import math
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from experiments.configuration.loading import with_paths
from experiments.configuration.schema import Config
from neuralode.settings.differences import first_difference
from neuralode.settings.importing import split_path
from neuralode.settings.validation import SettingsError
from neuralode.storage.files import CHECKPOINT_FILE, atomic_write

FORMAT_VERSION = 1
_PACKAGES = {"neuralode", "jax", "jaxlib", "equinox", "diffrax", "optax", "numpy", "pandas"}


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(_finite(value), indent=2, allow_nan=False).encode() + b"\n")


def choose_folder(out: Path | None, name: str, conflict: Callable[[Path], str | None]) -> Path:
    """`out`, or else the first of `runs/NAME`, `runs/NAME-2`, ... that has no conflict."""
    for number in itertools.count(1):
        folder = out or Path("runs", name if number == 1 else f"{name}-{number}")
        if not (reason := "is a file" if folder.is_file() else conflict(folder)):
            break
        if out:
            raise SettingsError(f"{folder} {reason}; it is untouched, so choose another --out")
    return folder


def record_run(folder: Path, config: Config) -> None:
    installed = {found.name: found.version for found in _distributions()}
    versions = {"python": platform.python_version(), **dict(sorted(installed.items()))}
    record = {"version": FORMAT_VERSION, "identity": _identity(config), "versions": versions}
    write_json(folder / "run.json", record)
    write_json(folder / "config.json", config.model_dump(mode="json"))


def _distributions() -> list[metadata.Distribution]:
    return [found for name in _PACKAGES for found in metadata.distributions(name=name)]


def _identity(config: Config) -> dict[str, Any]:
    """The config, with each file known by its contents: it may move, but not change."""

    def known_as(key: str, given: str) -> str:
        file = given if key.startswith("data.") else split_path(given)[0]
        if Path(file).is_dir() and file == given:
            return "a folder"  # its task identifies the data that it reads there
        if Path(file).is_file():
            return given.replace(file, f"a file with checksum {_checksum(Path(file))}")
        return given

    return _finite(with_paths(config, known_as) | {"tensorboard": False})


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def run_conflict(config: Config, folder: Path) -> str | None:
    """Why a run of `config` may not write to `folder`, if it may not."""
    if not (folder / "run.json").exists():
        ours = ("summary.json", "config.json", "report.html", "*/model.npz", "plots/*.png")
        found = next((path for name in ours for path in folder.glob(name)), None)
        return f"holds {found.relative_to(folder)}, which is not from a run" if found else None
    try:
        record = json.loads((folder / "run.json").read_bytes())
        version, before = record["version"], record["identity"]
        before = Config.model_validate(before).model_dump(mode="json")  # as keys are today
    except (ValueError, KeyError, TypeError):
        return "has a run.json that is damaged or is not ours"
    if version != FORMAT_VERSION:
        return f"holds a run in format version {version}, and this is version {FORMAT_VERSION}"
    started = any(folder.glob(f"*/{CHECKPOINT_FILE}")) or (folder / "summary.json").exists()
    difference = first_difference(before, _identity(config)) if started else None
    return difference and f"holds another run ({difference})"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
