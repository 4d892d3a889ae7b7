"""JapaneseVowels, or another pair of `.ts` files, as padded arrays with rows dropped at random."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.configuration.extras import require
from experiments.papers.ts_file import Labelled, read_ts
from neuralode.data.dataset import DataError

TRAIN, TEST = "_TRAIN.ts", "_TEST.ts"


class Utterances(NamedTuple):
    ts: np.ndarray  # (series, rows), in frames, padded by repeating the last
    ys: np.ndarray  # (series, rows, channels)
    mask: np.ndarray  # of the same shape
    label: np.ndarray


def find_training_file(path: str | None) -> Path:
    """`path` is a `NAME_TRAIN.ts` file or its folder. Without one, sktime's copy is used."""
    given = Path(path or require("sktime", "datasets") / "datasets/data/JapaneseVowels")
    # Of several, the shortest name is the original: archives add suffixes such as `_eq`.
    files = sorted(given.glob(f"*{TRAIN}"), key=lambda file: len(file.name))
    files = files if given.is_dir() else [given]
    if not files or not files[0].name.endswith(TRAIN):
        raise DataError(f"{given} is neither a file called NAME{TRAIN} nor a folder with one")
    if not all(file.name.startswith(files[0].name.removesuffix(TRAIN)) for file in files):
        raise DataError(f"{given} holds several data sets; name one NAME{TRAIN} with data.path")
    return files[0]


def read_split(training_file: Path) -> tuple[Labelled, Labelled]:
    """The training series, and the test series from the file beside theirs."""
    test_file = training_file.with_name(training_file.name.removesuffix(TRAIN) + TEST)
    train, test = read_ts(training_file), read_ts(test_file)
    if unknown := set(test.labels) - set(train.labels):
        raise DataError(f"{test_file} has the class {min(unknown)!r}, with no training series")
    channels = [part.series[0].shape[1] for part in (train, test)]
    if channels[0] != channels[1]:
        raise DataError(
            f"{test_file} has {channels[1]} channels, but {training_file.name} has {channels[0]}"
        )
    return train, test


def thinned(
    data: Labelled, classes: list[str], share: float, rng: np.random.Generator
) -> Utterances:
    """Each series loses `share` of its rows, to the nearest whole row, but keeps one."""
    lengths = np.array([len(values) for values in data.series])
    counts = np.maximum(lengths - np.floor(share * lengths + 0.5).astype(int), 1)
    places = np.arange(counts.max())
    frames = [
        np.sort(rng.choice(length, count, replace=False))[np.minimum(places, count - 1)]
        for length, count in zip(lengths, counts)
    ]
    ys = np.stack([values[kept] for values, kept in zip(data.series, frames)])
    mask = ~np.isnan(ys) & (places < counts[:, None])[..., None]
    labels = np.array([classes.index(label) for label in data.labels])
    return Utterances(np.array(frames, float), np.where(mask, ys, 0), mask, labels)
