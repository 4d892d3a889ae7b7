"""Columns of labels: the ids of series, text covariates, and the quantities of a long table."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuralode.data.columns import Column
from neuralode.data.numeric import SWITCHES, missing_cells
from neuralode.settings.reading import Reading

MAX_LEVELS = 1000
_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
_DECORATION = re.compile(r"\x1b\[[\d;]*m|</?[a-z]+>|&nbsp;|\*\*|^['`]|['`.,;:]$|[\u200c\u200d]")

Labelled = tuple[np.ndarray, tuple[Any, ...]]  # each row's number, and the labels in order


def label_series(columns: Sequence[Column], rows: int, options: Reading) -> Labelled:
    """Each row's series number, and the ids in an order that does not depend on the rows'."""
    if not columns:
        return np.zeros(rows, int), (0,)
    for column in columns:
        column.refuse(column.text == "", "names no series. Write the id on every row")
    labelled = [_labels(column, options) for column in columns]
    if len(labelled) == 1:
        return labelled[0]
    pairs = np.stack([codes for codes, _ in labelled], axis=1)
    distinct, codes = np.unique(pairs, axis=0, return_inverse=True)
    ids = (tuple(labels[code] for (_, labels), code in zip(labelled, row)) for row in distinct)
    return codes.ravel(), tuple(ids)


def levels(column: Column, options: Reading) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's level, or -1 where it has none, and the levels' names."""
    present = ~missing_cells(column, options) | (np.char.lower(column.text.astype("U5")) == "none")
    codes = np.full(len(present), -1)
    codes[present], names = _labels(
        Column(column.source, column.name, column.cells[present]), options
    )
    column.refuse(codes >= MAX_LEVELS, f"is among more than {MAX_LEVELS:,} different labels")
    return codes, tuple(map(str, names))


def is_text(column: Column, options: Reading) -> bool:
    """Whether the cells are words. `70 kg` and `<5` are not: they are numbers, badly written."""
    if column.cells.dtype.kind != "O":
        return False
    texts = set(column.text[~missing_cells(column, options)])
    numeric = any(re.match(r"[-+<>~.,\s\N{MINUS SIGN}]*\d", text) for text in texts)
    return not numeric and not {text.casefold() for text in texts} <= set(SWITCHES)


def _labels(column: Column, options: Reading) -> Labelled:
    codes, distinct = pd.factorize(column.text)
    labels: list[Any] = [_as_seen(text) for text in distinct]
    # 4 and 4.0 are one subject; 04 and 4.10 stay as written.
    if all(re.fullmatch(r"-?(0|[1-9]\d{0,30})([.,]0+)?", label) for label in labels):
        labels = [int(re.split("[.,]", label)[0]) for label in labels]
        ids = sorted(set(labels))
    else:
        if options.similar_labels != "keep":
            labels = _one_spelling(labels, codes, column, merge=options.similar_labels == "merge")
        ids = sorted(set(labels), key=lambda s: (re.sub(r"\d+", lambda n: n[0].zfill(32), s), s))
    rank = {label: position for position, label in enumerate(ids)}
    return np.array([rank[label] for label in labels], int)[codes], tuple(ids)


def _as_seen(text: str) -> str:
    """Texts that look the same on a screen become the same."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())


def _one_spelling(labels: list[str], codes: np.ndarray, column: Column, merge: bool) -> list[str]:
    """Letter case, width, spaces, stray marks and leading zeros may be a slip or may be meant."""

    def gist(label: str) -> str:
        folded = re.sub(r"[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", label))
        bare = _DECORATION.sub("", folded.casefold())
        return re.sub(r"\s|(?<![\d.,])0+(?=\d)|(?<=\d)[.,]0+$", "", bare)

    first = {gist(label): label for label in sorted(labels, reverse=True)}
    usual = [first[gist(label)] for label in labels]
    odd = np.not_equal(labels, usual)[codes]
    if odd.any() and not merge:
        raise column.error(
            odd.argmax(),
            f"is nearly {usual[codes[odd.argmax()]]!r}. Spell them alike, or pass "
            "similar_labels='merge' or 'keep'",
        )
    return usual
