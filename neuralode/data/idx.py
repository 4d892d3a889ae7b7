"""IDX files, the format of MNIST and its relatives."""

import gzip
import io
import math
import os
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neuralode.core.choices import unknown_choice
from neuralode.data.dataset import DataError

MAX_BYTES = 2**30
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PREFIXES = {"train": ["train"], "test": ["t10k", "test"]}
_GZIP_MAGIC = b"\x1f\x8b"
_MOST_AXES = 32


class Images(NamedTuple):
    images: np.ndarray  # (count, height, width), in the file's type
    labels: np.ndarray  # (count,), int32


def load_idx(folder: str | os.PathLike[str], split: str = "train") -> Images:
    """The images and labels of the `"train"` or `"test"` split of a folder of IDX files.

    The files have the standard names, such as `t10k-images-idx3-ubyte.gz`. Letter case, the
    separators, a prefix such as `emnist-digits-` and compression make no difference.

    Raises:
        DataError: naming the file that is missing, ambiguous, damaged or of the wrong kind.
    """
    if split not in _PREFIXES:
        raise DataError(unknown_choice("split", str(split), _PREFIXES))
    image_file, label_file = _find(Path(folder).expanduser(), split)
    images, labels = read_idx(image_file), read_idx(label_file)
    if images.ndim != 3 or images.size == 0:
        raise DataError(f"{image_file} has shape {images.shape}, so it holds no images")
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise DataError(
            f"{label_file} holds {labels.dtype} of shape {labels.shape}, not one integer an image"
        )
    if len(images) != len(labels):
        raise DataError(
            f"{image_file} has {len(images):,} images, but {label_file} has {len(labels):,} labels"
        )
    return Images(images, labels.astype(np.int32))


def read_idx(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> np.ndarray:
    """The array in one IDX file, plain or gzipped. A larger one than `max_bytes` is refused."""
    try:
        with open(path, "rb") as file:
            # Not by the name: browsers unpack a download and keep its ".gz".
            packed = file.peek(2).startswith(_GZIP_MAGIC)
            return _read_array(gzip.GzipFile(fileobj=file) if packed else file, path, max_bytes)
    except EOFError:
        raise DataError(f"{path} is truncated: its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def _read_array(file: io.BufferedIOBase, path: object, max_bytes: int) -> np.ndarray:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or magic[3] > _MOST_AXES:
        found = f"it starts with {magic + file.read(20)!r}" if magic else "it is empty"
        raise DataError(f"{path} is not an IDX file: {found}")
    dtype, axes = np.dtype(_TYPES[magic[2]]), magic[3]
    header = file.read(4 * axes)
    if len(header) < 4 * axes:
        raise DataError(f"{path} is truncated: it ends inside its header")
    shape = struct.unpack(f">{axes}I", header)
    # Checked before reading, because a small gzip file can unpack to any size.
    if math.prod(side or 1 for side in shape) * dtype.itemsize > max_bytes:
        raise DataError(f"{path} declares shape {shape}, which is over {max_bytes:,} bytes")
    size = math.prod(shape) * dtype.itemsize
    data = file.read(size)
    if len(data) < size:
        raise DataError(
            f"{path} is truncated: shape {shape} needs {size:,} bytes, and it has {len(data):,}"
        )
    if file.read(1):  # reaching the end also verifies gzip's checksum
        raise DataError(f"{path} goes on after the {size:,} bytes of its shape {shape}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _find(folder: Path, split: str) -> tuple[Path, Path]:
    """The files of the images and of the labels."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder; name the one that holds the IDX files")
    pattern = re.compile(
        rf"(?!\.)(?P<set>.*[-_.])?({'|'.join(_PREFIXES[split])})[-_.](?P<kind>images|labels)"
        r"([-_.]idx\d?([-_.]\w+)?)?(\.gz)?"
    )
    entries = sorted(folder.iterdir())
    # Some archivers unpack each file into a folder of its own name.
    inner = [
        file for sub in entries if pattern.fullmatch(sub.name.lower()) for file in sub.glob("*")
    ]
    found = {
        file: match
        for file in [*entries, *inner]
        if (match := pattern.fullmatch(file.name.lower())) and file.is_file()
    }
    if len({match["set"] for match in found.values()}) > 1:
        names = ", ".join(file.name for file in found)
        raise DataError(f"{folder} holds several data sets ({names}); give each its own folder")

    def first(kind: str, axes: int) -> Path:
        for file, match in found.items():
            if match["kind"] == kind:  # any other is the same data, packed or unpacked
                return file
        usual = f"{_PREFIXES[split][0]}-{kind}-idx{axes}-ubyte"
        held = ", ".join(entry.name for entry in entries[:8]) or "nothing"
        raise DataError(f"{folder} has no {usual} or {usual}.gz; it holds {held}")

    return first("images", 3), first("labels", 1)
