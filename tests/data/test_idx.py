"""IDX files, written here byte by byte from the format's description."""

import gzip
import struct

import numpy as np
import pytest

from neuralode.data import DataError
from neuralode.data.idx import load_idx, read_idx

IMAGES = b"\0\0\x08\x03" + struct.pack(">3I", 2, 2, 3) + bytes(range(244, 256))
LABELS = b"\0\0\x08\x01" + struct.pack(">I", 2) + bytes([7, 3])
PACKED = gzip.compress(IMAGES)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train-{kind}-idx{axes}-ubyte", "train"),
        ("train-{kind}-idx{axes}-ubyte.gz", "train"),
        ("t10k-{kind}.idx{axes}-ubyte", "test"),
        ("T10K_{kind}_IDX{axes}_UBYTE.GZ", "test"),
        ("emnist-digits-test-{kind}-idx{axes}-ubyte.gz", "test"),
        ("train-{kind}-idx{axes}-ubyte/train-{kind}.idx{axes}-ubyte", "train"),
    ],
)
def test_usual_names_packed_or_not(name, split, pack, tmp_path):
    image_name, label_name = name.format(kind="images", axes=3), name.format(kind="labels", axes=1)
    write(tmp_path, {image_name: pack(IMAGES), label_name: pack(LABELS)})
    images, labels = load_idx(tmp_path, split)
    assert images.tolist() == [
        [[244, 245, 246], [247, 248, 249]],
        [[250, 251, 252], [253, 254, 255]],
    ]
    assert (images.dtype, labels.dtype, labels.tolist()) == (np.uint8, np.int32, [7, 3])


def test_copies_and_stray_files_do_no_harm(tmp_path):
    name = "train-images-idx3-ubyte"
    strays = {
        f"{name}.gz": PACKED,
        f"._{name}": b"macOS",
        f"{name}.gz.part": b"",
        f"{name}.md5": b"",
    }
    write(tmp_path, {name: IMAGES, "train-labels-idx1-ubyte": LABELS, **strays})
    assert load_idx(tmp_path).images.shape == (2, 2, 3)


@pytest.mark.parametrize(
    ("code", "letter"), [(0x09, "b"), (0x0B, "h"), (0x0C, "i"), (0x0D, "f"), (0x0E, "d")]
)
def test_every_type_is_big_endian(code, letter, tmp_path):
    write(tmp_path, {"x": bytes([0, 0, code, 1]) + struct.pack(f">I2{letter}", 2, -3, 100)})
    values = read_idx(tmp_path / "x")
    assert values.tolist() == [-3, 100] and values.dtype.isnative and values.flags.writeable


BAD_FILES = {
    "it is empty": b"",
    "not an IDX file: it starts with b'<!DOCTYPE": b"<!DOCTYPE html><title>404</title>",
    "not an IDX file": b"\0\0\x07\x03" + IMAGES[4:],
    "ends inside its header": IMAGES[:9],
    "needs 12 bytes, and it has 11": IMAGES[:-1],
    "goes on after the 12 bytes": gzip.compress(IMAGES + bytes(100_000)),
    "gzip stream ends early": PACKED[:-12],
    "damaged gzip file: CRC": PACKED[:-8] + bytes(4) + PACKED[-4:],
    "damaged gzip file: Error": PACKED[:10] + b"\xff" * 20,
    "over 1,073,741,824 bytes": IMAGES[:4] + struct.pack("<3I", 2, 2, 3) + IMAGES[16:],
    r"declares shape \(0, ": IMAGES[:4] + bytes(4) + b"\xff" * 8,
    "holds no images": LABELS,
    "has 1 images, but .* has 2 labels": IMAGES[:4] + struct.pack(">3I", 1, 4, 3) + IMAGES[16:],
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(cause, tmp_path):
    write(
        tmp_path, {"train-images-idx3-ubyte": BAD_FILES[cause], "train-labels-idx1-ubyte": LABELS}
    )
    with pytest.raises(DataError, match=f"train-images-idx3-ubyte.*{cause}"):
        load_idx(tmp_path)


def test_a_bad_folder_or_request(tmp_path):
    write(tmp_path, {"train-images-idx3-ubyte": IMAGES, "train-labels-idx1-ubyte": IMAGES})
    for call, cause in [
        (lambda: load_idx(tmp_path), "not one integer an image"),
        (lambda: load_idx(tmp_path, "test"), "no t10k-images-idx3-ubyte or .* holds train-images"),
        (lambda: load_idx(tmp_path, "tset"), "did you mean 'test'"),
        (lambda: load_idx(tmp_path / "absent"), "not a folder"),
        (lambda: read_idx(tmp_path / "absent"), "cannot read"),
        (lambda: read_idx(tmp_path / "train-images-idx3-ubyte", max_bytes=11), "over 11 bytes"),
    ]:
        with pytest.raises(DataError, match=cause):
            call()
    write(tmp_path, {"emnist-letters-train-images-idx3-ubyte": IMAGES})
    with pytest.raises(DataError, match="several data sets"):
        load_idx(tmp_path)


def test_images_and_labels_of_different_sets_are_not_paired(tmp_path):
    write(tmp_path, {"a-train-images-idx3-ubyte": IMAGES, "b-train-labels-idx1-ubyte": LABELS})
    with pytest.raises(DataError, match="several data sets"):
        load_idx(tmp_path)
