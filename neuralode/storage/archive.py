"""Versioned archives that hold only arrays and JSON, so reading one never unpickles."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from neuralode.storage.files import atomic_write

FORMAT_VERSION = 1

Arrays = Mapping[str, np.ndarray]


class StorageError(ValueError):
    """A checkpoint or saved model is damaged, too new, or belongs to something else."""


def write_archive(path: Path, kind: str, header: Mapping[str, Any], arrays: Arrays) -> None:
    text = json.dumps({"kind": kind, "version": FORMAT_VERSION, **header})
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def read_archive(path: Path, *kinds: str) -> tuple[dict[str, Any], Arrays]:
    with path.open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").tobytes())
            kind, version = header["kind"], header["version"]
        except Exception:  # a flipped bit makes zipfile and NumPy raise nearly anything
            raise StorageError(
                f"{path} is damaged, or is not a neuralode {kinds[0]}; it is untouched"
            ) from None
    if kind not in kinds:
        raise StorageError(f"{path} is a {kind}, not a {kinds[0]}")
    if version != FORMAT_VERSION:
        raise StorageError(
            f"{path} has format version {version}, and this neuralode reads version "
            f"{FORMAT_VERSION}; upgrade neuralode"
        )
    return header, arrays


def pack(prefix: str, tree: PyTree) -> dict[str, np.ndarray]:
    """The arrays in `tree`, named by their paths."""
    leaves = jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array))
    return {prefix + jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}


def unpack(prefix: str, arrays: Arrays, like: PyTree) -> PyTree:
    """`like`, with each of its arrays replaced by the one that `pack` stored."""
    expected = {name: leaf.shape for name, leaf in pack(prefix, like).items()}
    stored = {name: leaf.shape for name, leaf in arrays.items() if name.startswith(prefix)}
    for name in sorted(expected.keys() | stored.keys()):
        if expected.get(name) != stored.get(name):
            raise StorageError(
                f"the saved arrays do not fit this model: {name} has shape "
                f"{stored.get(name)} in the file and {expected.get(name)} here"
            )
    return jax.tree.map_with_path(
        lambda path, leaf: arrays.get(prefix + jax.tree_util.keystr(path), leaf), like
    )


def digest(tree: PyTree) -> str:
    """A fingerprint of the arrays in `tree`."""
    checksum = hashlib.sha256()
    for leaf in pack("", tree).values():
        checksum.update(str(leaf.shape).encode() + leaf.tobytes())
    return checksum.hexdigest()[:16]


def save_params(path: Path, params: PyTree) -> None:
    write_archive(path, "parameter file", {}, pack("params", params))
