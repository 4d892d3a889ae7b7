"""The folder of a run, which only the config that made it may write to."""

import hashlib
import json
import math
import os
import platform
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

from experiments.configuration.loading import with_paths
from experiments.configuration.schema import Config
from experiments.running.claiming import LOCK
from neuralode.settings.differences import first_difference
from neuralode.settings.importing import split_path
from neuralode.storage.files import CHECKPOINT_FILE, MODEL_FILE, atomic_write

FORMAT_VERSION = 1
_PACKAGES = {"neuralode", "jax", "jaxlib", "equinox", "diffrax", "optax", "numpy", "pandas"}


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(_finite(value), indent=2, allow_nan=False).encode() + b"\n")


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
            return f"a folder with checksum {_folder_checksum(Path(file))}"
        if Path(file).is_file():
            return given.replace(file, f"a file with checksum {_checksum(Path(file))}")
        return given

    return _finite(with_paths(config, known_as) | {"tensorboard": False})


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _folder_checksum(folder: Path) -> str:
    """Of every file below it, apart from hidden ones and what runs have written."""
    found = []
    for parent, folders, files in os.walk(folder):
        is_output = LOCK in files or "run.json" in files
        unseen = ("runs", "__pycache__")
        folders[:] = [x for x in folders if x[0] != "." and x not in unseen and not is_output]
        paths = [Path(parent, name) for name in files if name[0] != "." and not is_output]
        found += [
            f"{p.relative_to(folder).as_posix()} {_checksum(p)}" for p in paths if p.is_file()
        ]
    return hashlib.sha256(repr(sorted(found)).encode()).hexdigest()[:12]


def read_result(path: Path) -> dict[str, Any] | None:
    """A JSON file that a run wrote, or None if it is missing or damaged and must be made again."""
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return values if isinstance(values, dict) and {"methods", "failure"} & set(values) else None


def is_whole_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a flipped bit makes zipfile raise nearly anything
        return False


def is_finished(folder: Path) -> bool:
    """Whether the run has written all of its results, and they are whole."""
    summary = read_result(folder / "summary.json")
    if not (summary and (folder / "report.html").exists()):
        return False
    return all(
        read_result(folder / name / "result.json")
        and (row["failure"] or is_whole_archive(folder / name / MODEL_FILE))
        for name, row in summary["methods"].items()
    )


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
    if not started:
        return None
    now = _identity(config)
    if before["data"]["path"] == "a folder":  # as 0.2.0 wrote it; the checkpoints know its data
        now["data"]["path"] = str(now["data"]["path"]).partition(" with checksum")[0]
    difference = first_difference(before, now)
    return difference and f"holds another run ({difference})"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
