"""Vectors to and from memory, at any fixed pattern of places."""

import functools
import itertools

import numpy as np

from neuralode.native.graph import BOOL, INDEX
from neuralode.native.machine import VECTOR_BYTES
from neuralode.native.views import Shape
from neuralode.native.writing.assembly import BYTE, Function, Vector, suffix, type_name, width

MOST_PIECES = 8  # beyond this many loads or stores, one gather or scatter is no slower


@functools.lru_cache(4096)
def pattern(extent: Shape, strides: Shape) -> Shape:
    """The place of each entry of a block, from its first."""
    places = [0]
    for n, stride in zip(extent, strides):
        places = [place + i * stride for place in places for i in range(n)]
    return tuple(places)


def advance(function: Function, pointer: str, dtype: np.dtype, by: "int | str | Vector") -> str:
    if by == 0:
        return pointer
    index = by if isinstance(by, Vector) else f"i64 {by}"
    return function.pure(f"getelementptr {type_name(_in_memory(dtype))}, ptr {pointer}, {index}")


def _in_memory(dtype: np.dtype) -> np.dtype:
    return BYTE if dtype == BOOL else dtype


def _powers_of_two(count: int) -> list[range]:
    """`range(count)` in pieces. Loads and stores cut alike, so the processor can forward them."""
    sizes = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    return [range(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes))]


@functools.lru_cache(4096)
def _cover(places: Shape, widest: int) -> list[range]:
    """The fewest loads that hold `places` and stay between them."""
    low, high = min(places), max(places) + 1
    if len(set(places)) == high - low:
        return [range(low + x.start, low + x.stop) for x in _powers_of_two(high - low)]
    options = []
    for size in (1 << bits for bits in range(min(widest, high - low).bit_length())):
        pieces: list[range] = []
        for place in sorted(places):
            if not pieces or place >= pieces[-1].stop:
                pieces.append(range(min(place, high - size), min(place + size, high)))
        options.append(pieces)
    return min(options, key=len)


def load(function: Function, pointer: str, dtype: np.dtype, places: Shape) -> Vector:
    if dtype == BOOL:
        return load(function, pointer, BYTE, places).differs(0)
    pieces = _cover(places, VECTOR_BYTES // max(dtype.itemsize, 4))
    if len(pieces) > MOST_PIECES:
        return gather(pointer, dtype, function.constant(places, INDEX))
    parts, size = [], len(pieces[0])
    for piece in pieces:
        address = advance(function, pointer, dtype, piece.start)
        text = f"load {type_name(dtype, len(piece))}, ptr {address}, align {dtype.itemsize}"
        part = Vector(function, function.do(text), dtype, len(piece))
        parts.append(part.shuffled((*range(len(piece)), *[-1] * (size - len(piece)))))
    if not any(places):
        return parts[0]
    while len(parts) > 1:
        both = tuple(range(2 * parts[0].count))
        parts = [a.shuffled(both, b) for a, b in zip(parts[::2], [*parts[1::2], parts[-1]])]
    lanes = {place: k * size + i for k, x in enumerate(pieces) for i, place in enumerate(x)}
    return parts[0].shuffled(tuple(lanes[place] for place in places))


def _scattered(pointer: str, dtype: np.dtype, places: Vector) -> tuple[str, list[str]]:
    """The end of the name of a gather or scatter, and its addresses, alignment and mask."""
    function, lanes = places.function, width(places.count)
    addresses = f"<{lanes} x ptr> {advance(function, pointer, dtype, places)}"
    mask = function.constant(np.arange(lanes) < places.count, BOOL)
    return f"{suffix(dtype, lanes)}.v{lanes}p0", [addresses, "i32 1", str(mask)]


def gather(pointer: str, dtype: np.dtype, places: Vector) -> Vector:
    if dtype == BOOL:
        return gather(pointer, BYTE, places).differs(0)
    function, result = places.function, type_name(dtype, places.count)
    name, arguments = _scattered(pointer, dtype, places)
    text = function.call(f"llvm.masked.gather.{name}", result, *arguments, f"{result} poison")
    return Vector(function, function.do(text), dtype, places.count)


def store(pointer: str, values: Vector, places: Shape) -> None:
    values = values.cast("zext", _in_memory(values.dtype)).widened(len(places))
    function, dtype, runs = values.function, values.dtype, _runs(places)
    if MOST_PIECES < len(runs) == len(places):
        name, arguments = _scattered(pointer, dtype, function.constant(places, INDEX))
        text = function.call(f"llvm.masked.scatter.{name}", "void", str(values), *arguments)
        function.lines.append(text)
        return
    for lanes in runs:
        piece, address = values.shuffled(lanes), advance(function, pointer, dtype, places[lanes[0]])
        function.lines.append(f"store {piece}, ptr {address}, align {dtype.itemsize}")


@functools.lru_cache(4096)
def _runs(places: Shape) -> list[Shape]:
    """The lanes, in groups whose places follow each other."""
    breaks = np.flatnonzero(np.diff(np.sort(places)) != 1) + 1
    runs = (run.tolist() for run in np.split(np.argsort(places), breaks))
    return [tuple(run[x.start : x.stop]) for run in runs for x in _powers_of_two(len(run))]
