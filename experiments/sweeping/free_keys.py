"""Checks the keys that a config's schema leaves free, before a sweep spends hours on a typo."""

import inspect
import sys
from pathlib import Path

from experiments.configuration.loading import find_config, read_config
from experiments.configuration.schema import Config, read_arguments
from experiments.sweeping.grid import Grid
from neuralode.core.choices import nearest
from neuralode.settings.importing import import_named
from neuralode.settings.validation import Section, SettingsError, find_name

NEARLY = 0.75  # how alike a new key must be to one of the config's own to count as a slip


def check_free_keys(config: str | Path, grid: Grid, plan: list[Config]) -> None:
    """A task's module may declare a schema named `Arguments`, and a field's class its keywords."""
    path = find_config(config)
    sys.path += [str(path.parent.resolve()), str(Path.cwd())]  # as for each run
    declared = {table for settings in plan for table in _check_declared(settings)}
    for key in grid.axes:
        *tables, name = key.split(".")
        written = read_config(path)
        for table in tables:
            written = written.get(table) or {}
        is_free = ".".join(tables) in {"arguments", "model.params", "model.constants"} - declared
        if is_free and name not in written and (match := nearest(name, written, NEARLY)):
            raise SettingsError(
                f"unknown key {key!r}; did you mean {'.'.join([*tables, match])!r}? If not, add it "
                "to the config first"
            )


def _check_declared(config: Config) -> list[str]:
    """Returns the tables that had a declaration to be checked by."""
    model = config.model
    for name in [*model.bounds, *(model.per_series or ())]:
        find_name(name, model.params, "one of the params")
    if model.field and model.arguments and inspect.isclass(field := _imported(model.field)):
        keywords = inspect.signature(field).parameters
        if not any(keyword.kind is keyword.VAR_KEYWORD for keyword in keywords.values()):
            for name in model.arguments:
                find_name(name, keywords, f"an argument of {model.field}")
    if config.task and config.arguments:
        schema = getattr(inspect.getmodule(_imported(config.task)), "Arguments", None)
        if inspect.isclass(schema) and issubclass(schema, Section):
            read_arguments(schema, config)
            return ["arguments"]
    return []


def _imported(path: str) -> object:
    try:
        return import_named(path)
    except Exception:  # the user's code may raise anything, and its run will say what
        return None
