"""Finds a config, applies `key=value` overrides and checks it, all without importing JAX."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from experiments.configuration.schema import Config
from neuralode.core.choices import suggest
from neuralode.settings.importing import is_path, split_path
from neuralode.settings.validation import SettingsError, validate

MAX_CONFIG_BYTES = 1_000_000
MAX_KEY_DEPTH = 32
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.){,200}+"|'[^'\n]{,200}+')"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_KEY_DEPTH}}}")
_LISTS = (
    *("methods", "observe", "id", "covariates", "inputs", "doses", "quantities", "ignore"),
    *("select", "states", "positive", "per_series", "neural_into", "neural_sees"),
)
_FILE_KEYS = ("data.path", "data.test.path")
_CODE_KEYS = ("task", "model.field", "model.observation")


def bundled_configs() -> dict[str, Path]:
    """By name. A wheel has them inside this package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_config(name_or_path: str | Path) -> Path:
    path, bundled = Path(name_or_path).expanduser(), bundled_configs()
    for candidate in (path, Path(f"{path}.toml")):
        if candidate.is_file():
            return candidate
    name = path.name.removesuffix(".toml")
    if name in bundled and path.parent in (Path(), Path("configs")):
        return bundled[name]
    choices = [*bundled, *map(str, path.parent.glob("*.toml"))]
    raise SettingsError(f"there is no config {str(path)!r}; {suggest(path, choices)}")


def load_config(
    name_or_path: str | Path, overrides: Iterable[str] | Mapping[str, Any] = ()
) -> Config:
    """Reads a TOML file, a bundled config or a run's `config.json`.

    `overrides` are `key=value` texts, or a mapping from dotted keys to values. Paths in the file
    are looked for beside it and then in the working folder; those in overrides, in the latter.
    """
    path = find_config(name_or_path)
    values = read_config(path)
    changes = overrides if isinstance(overrides, Mapping) else dict(map(parse_override, overrides))
    for key, value in changes.items():
        _assign(values, key, value)

    def located(key: str, given: str) -> str:
        folders = [Path()] if key in changes else [path.parent, Path()]
        return (_locate_file if key in _FILE_KEYS else _locate_code)(key, given, folders)

    config = validate(Config, with_paths(validate(Config, values), located))
    if not config.task and config.data.path and Path(config.data.path).is_dir():
        raise SettingsError(f"data.path: {config.data.path} is a folder; name a CSV file in it")
    return config


def with_paths(config: Config, change: Callable[[str, str], str]) -> dict[str, Any]:
    """The config as JSON, with `change(key, path)` in place of each path to data or to code."""
    values = config.model_dump(mode="json")
    values["methods"] = [change("methods", m) if is_path(m) else m for m in config.methods]
    for key in (*_FILE_KEYS, *_CODE_KEYS, *["solver.name"] * is_path(config.solver.name)):
        if given := _lookup(values, key):
            _assign(values, key, change(key, given))
    return values


def parse_override(text: str) -> tuple[str, Any]:
    """The value is TOML, but texts need no quotes, and `none` unsets a key."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise SettingsError(f"{text!r} is not an override; write key=value, as in train.steps=100")
    if key.count(".") >= MAX_KEY_DEPTH:
        raise SettingsError(f"the key {key:.60}... has more than {MAX_KEY_DEPTH} parts")
    if value.lower() in ("none", "null"):
        return key, None
    bare_list = value.startswith("[") or ("," in value and key.rpartition(".")[2] in _LISTS)
    try:
        _check_nesting(value)
        return key, tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        return key, [x.strip(" '\"") for x in value.strip("[]").split(",")] if bare_list else value


def read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise SettingsError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, too large for a config")
    try:
        text = path.read_text(encoding="utf-8-sig")
        _check_nesting(text)
        values = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        place = re.search(r"line (\d+)", str(error))
        lines = text.split("\n")
        line = f": {lines[int(place[1]) - 1]!r:.80}" if place else ""
        raise SettingsError(f"{path} is not a valid config: {error}{line}") from None
    if not isinstance(values, dict):
        raise SettingsError(f"{path} is not a valid config: it holds no keys")
    return values


def _check_nesting(text: str) -> None:
    """The TOML parser takes time in the square of a dotted key's length."""
    if found := _DEEP_KEY.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(f"a key has more than {MAX_KEY_DEPTH} parts (at line {line})")


def _lookup(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = (values or {}).get(name)
    return values


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *tables, name = key.replace("train.optimizer", "train.optimiser").split(".")
    for table in tables:
        if values.get(table) is None:
            values[table] = {}
        values = values[table]
        if not isinstance(values, dict):
            raise SettingsError(f"cannot set {key}: {table} is a value, not a table")
    if name == "optimiser":
        values.pop("optimizer", None)
    if value is None:
        values.pop(name, None)
    else:
        values[name] = value


def _locate_file(key: str, given: str, folders: list[Path]) -> str:
    candidates = [folder / Path(given).expanduser() for folder in folders]
    for candidate in candidates:
        if candidate.is_file() or (key == "data.path" and candidate.is_dir()):
            return str(candidate.resolve())
    near = [file.name for c in candidates for file in c.parent.glob(f"*{c.suffix or '.csv'}")]
    hint = suggest(Path(given).name, near)
    hint = hint if hint.startswith("did you") else f"name it with {key}=FILE"
    raise SettingsError(f"{key}: there is no file {given!r}; {hint}")


def _locate_code(key: str, given: str, folders: list[Path]) -> str:
    """A local module is named by its file, so that a saved model finds it from any folder."""
    module, name = split_path(given)
    if module.endswith(".py"):
        return f"{_locate_file(key, module, folders)}:{name}"
    for folder in folders:
        file = folder / f"{module.replace('.', '/')}.py"
        if file.is_file() and not (file.parent / "__init__.py").exists():
            return f"{file.resolve()}:{name}"
    return given
