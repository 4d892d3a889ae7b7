"""Finds a user's code from a path such as `package.module:name` or `file.py:name`."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

from neuralode.core.choices import suggest
from neuralode.settings.validation import SettingsError


def split_path(path: str) -> tuple[str, str]:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not module.strip(".") or not name.isidentifier() or name == "py":
        raise SettingsError(f"{path!r} is not an import path; write module:name or file.py:name")
    return module, name


def is_path(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def import_named(path: str) -> Any:
    module_name, name = split_path(path)
    file = Path(module_name).resolve() if module_name.endswith(".py") else None
    if file:
        if not file.is_file():
            raise SettingsError(f"cannot import {path!r}: there is no file {file}")
        sys.path.insert(0, str(file.parent))  # as for a script, so that it finds its neighbours
        importlib.invalidate_caches()
    try:
        module = importlib.import_module(file.stem if file else module_name)
    except (ImportError, SyntaxError, TypeError) as error:
        raise SettingsError(f"cannot import {path!r}: {error}") from None
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise SettingsError(f"another module is already named {file.stem!r}; rename {file}")
    if not hasattr(module, name):
        public = [key for key in vars(module) if key[0] != "_"]
        raise SettingsError(f"{module_name} has no {name!r}; {suggest(name, public)}")
    return getattr(module, name)


def import_part(name: str) -> object:
    """A solver or gradient method for `solve`: a built-in name, or the object at a path."""
    part = import_named(name) if is_path(name) else name
    return part() if inspect.isclass(part) else part


def path_of(function: Any) -> str | None:
    """The path that imports `function` again, if there is one."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    importable = getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name}" if importable else None
