"""The runs of a sweep: every combination of the values given for each key."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from experiments.configuration.loading import parse_override
from experiments.reporting.table import printable
from neuralode.settings.validation import SettingsError

MAX_RUNS = 10_000
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)


class Point(NamedTuple):
    """One run, as the text of each key's value."""

    values: dict[str, str]

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={text}" for key, text in self.values.items()]

    @property
    def folder_name(self) -> str:
        """Readable, and the same however the keys were ordered and the values spelled."""
        parsed = sorted((key, parse_value(text)) for key, text in self.values.items())
        digest = hashlib.sha256(json.dumps(parsed, default=str).encode()).hexdigest()[:8]
        label = ",".join(f"{key.rpartition('.')[2]}={value}" for key, value in parsed)
        return re.sub(r"[^A-Za-z0-9=,.+-]+", "_", label)[:80] + f"-{digest}"


class Grid(NamedTuple):
    axes: dict[str, list[str]]

    @classmethod
    def parse(cls, arguments: Iterable[str]) -> "Grid":
        axes: dict[str, list[str]] = {}
        for argument in arguments:
            key, texts = _axis(argument)
            if key in axes:
                raise SettingsError(f"{key} is given twice; list its values once, as {key}=a,b")
            axes[key] = texts
        if not axes:
            raise SettingsError("name a key to sweep, as in solver.rtol=1e-3,1e-5 seed=0..4")
        _check_size(math.prod(map(len, axes.values())))
        return cls(axes)

    @property
    def swept(self) -> list[str]:
        return [key for key, texts in self.axes.items() if len(texts) > 1]

    @property
    def compared(self) -> list[str]:
        """The swept keys that tell rows of the table apart. Seeds are repeats of a row."""
        return [key for key in self.swept if key.rpartition(".")[2] != "seed"]

    def points(self) -> list[Point]:
        """Seeds change slowest, so every setting is tried once before any is repeated."""
        keys = sorted(self.axes, key=lambda key: key in self.compared)
        combinations = itertools.product(*(self.axes[key] for key in keys))
        return [Point(dict(zip(keys, texts))) for texts in combinations]


def parse_value(text: str) -> Any:
    return parse_override(f"value={text}")[1]


def describe(values: Mapping[str, str]) -> str:
    return printable(" ".join(f"{key}={text}" for key, text in values.items()))


def _axis(argument: str) -> tuple[str, list[str]]:
    key, whole = parse_override(argument)
    text = argument.partition("=")[2].strip()
    if isinstance(whole, list) and not text.startswith("["):
        return key, [text]  # a key that takes a list, as in methods=adjoint,backprop
    texts: dict[str, str] = {}
    for part in _split(text):
        if not part:
            raise SettingsError(f"{argument!r} has an empty value; write none to unset a key")
        for item in _expand(part):
            texts.setdefault(repr(parse_value(item)), item)  # a repeat would count as a new run
    return key, list(texts.values())


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _expand(text: str) -> list[str]:
    if not (ends := re.fullmatch(r"(-?\d+)\.\.(-?\d+)", text)):
        return [text]
    first, last = int(ends[1]), int(ends[2])
    if last < first:
        raise SettingsError(f"the range {text} is empty; write {last}..{first}")
    _check_size(last - first + 1)
    return [str(number) for number in range(first, last + 1)]


def _check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise SettingsError(f"this sweep has {runs:,} runs, over the limit of {MAX_RUNS:,}")
