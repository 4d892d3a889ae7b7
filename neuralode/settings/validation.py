"""Checks settings, and turns what is wrong with them into one line."""

import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from neuralode.core.choices import nearest, suggest


class SettingsError(ValueError):
    """A setting is unknown, has a bad value, or does not suit the data."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


S = TypeVar("S", bound=Section)


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _plain_name(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


OneOrMany = BeforeValidator(_listed)
AnyCase = BeforeValidator(_plain_name)
Integer = Annotated[int, BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool)]
Positive = Annotated[Number, Field(gt=0)]
Names = Annotated[list[Annotated[str, BeforeValidator(str)]], OneOrMany]


def find_name(name: str, choices: Iterable[str], what: str) -> int:
    """The position of `name` among `choices`, ignoring letter case where that is unambiguous."""
    names = list(choices)
    if name in names:
        return names.index(name)
    alike = [i for i, choice in enumerate(names) if choice.casefold() == name.casefold()]
    if len(alike) != 1:
        raise SettingsError(f"{name!r} is not {what}; {suggest(name, names)}")
    return alike[0]


def one_of(name: str, choices: Sequence[str]) -> str:
    if name not in choices:
        raise ValueError(f"cannot be {name!r:.60}; {suggest(name, choices)}")
    return name


def validate(
    schema: type[S], values: Mapping[str, Any], raises: type[ValueError] = SettingsError
) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise raises(_describe(error.errors()[0], schema, values)) from None


def dotted_keys(schema: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(name)
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += [f"{name}.{key}" for key in dotted_keys(kind)]
    return keys


def _describe(problem: Mapping[str, Any], schema: type[BaseModel], values: Any) -> str:
    path = []
    for part in problem["loc"]:  # also holds list positions and the names of union members
        if isinstance(values, Mapping) and part in values:
            path.append(str(part))
            values = values[part]
    key, given = ".".join(path), problem["input"]
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key[:200]!r}; {_suggest_key(key[:200], dotted_keys(schema))}"
    if problem["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        return f"{key} cannot be {given!r:.60}; {suggest(given, choices)}"
    if problem["type"] == "model_type":
        return f"{key} should be a table of keys, got {given!r:.60}"
    reason = re.sub(r"^(Value error,|Input|Value|List) |, unable to parse.*", "", problem["msg"])
    if isinstance(given, Mapping) and problem["type"] == "value_error":
        return reason
    return f"{key} {reason}" + f", got {given!r:.60}" * (not reason.startswith("cannot be"))


_USUAL_NAMES = {
    "lr": "learning_rate",
    "epochs": "steps",
    "iterations": "steps",
    "gradient": "methods",
    "file": "path",
    "y0": "initial",
}


def _suggest_key(key: str, keys: list[str]) -> str:
    section, _, name = key.rpartition(".")
    name = _USUAL_NAMES.get(name, name)
    siblings = [other for other in keys if other.rpartition(".")[0] == section]
    by_name = {other.rpartition(".")[2]: other for other in [*reversed(keys), *siblings]}
    if match := nearest(name, by_name):
        return f"did you mean {by_name[match]!r}?"
    return "choose from " + ", ".join(siblings)
