"""The operations that move data: as views where they can be, else as gathers and updates."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from neuralode.native.graph import INDEX, Combine, Graph, scalar
from neuralode.native.translating.parsing import Instruction
from neuralode.native.views import Array, Shape, View

# What an array holds before all its parts are written.
UNSET = {np.dtype(x): Array(np.dtype(x), 1, constant=np.zeros(1, x)) for x in "?bhilqBHILQfd"}


def shift(graph: Graph, x: View, starts: dict[int, View], sizes: Sequence[int]) -> View:
    """How far into the storage of `x` a slice begins, once it is moved to lie inside."""
    terms = []
    for axis, start in starts.items():
        if x.shape[axis] > sizes[axis] and (scalar(start) is None or scalar(start) > 0):
            inside = _clipped(graph, start, x.shape[axis] - sizes[axis])
            index = graph.apply("convert", inside, dtype=INDEX)
            terms.append(graph.apply("multiply", index, graph.constant(x.strides[axis], INDEX)))
    return functools.reduce(functools.partial(graph.apply, "add"), terms or [_zero(graph)])


def _clipped(graph: Graph, index: View, most: int) -> View:
    low, high = (graph.constant(min(x, np.iinfo(index.dtype).max), index.dtype) for x in (0, most))
    return graph.apply("minimum", graph.apply("maximum", index, low), high)


def _zero(graph: Graph) -> View:
    return graph.constant(0, INDEX)


def _write(
    graph: Graph,
    x: View,
    part: View,
    starts: Sequence[int],
    steps: Shape = (),
    combine: Combine | None = None,
) -> View:
    def place(x: View) -> tuple[View, View]:
        return x.sliced(starts, part.shape, steps), _zero(graph)

    return graph.update(x, part, place, combine=combine)


def _concatenate(graph: Graph, op: Instruction, *parts: View) -> View:
    (shape, dtype), axis = op.types[0], op.attributes["dimension"]
    result, starts = View(UNSET[dtype], (), ()).spread(shape), [0] * len(shape)
    for part in parts:
        if part.shape == shape:
            return part
        result = _write(graph, result, part, tuple(starts))
        starts[axis] += part.shape[axis]
    return result


class Padding(NamedTuple):
    """Where the entries of a padded array lie in the result."""

    shape: Shape
    kept: View
    starts: list[int]
    steps: Shape

    @classmethod
    def of(cls, x: View, lows: Sequence[int], highs: Sequence[int], steps: Shape) -> "Padding":
        """Entries are placed `steps` apart. Negative padding cuts."""
        spans = [max((n - 1) * step + 1, 0) for n, step in zip(x.shape, steps)]
        shape = tuple(low + span + high for low, span, high in zip(lows, spans, highs))
        firsts, cuts = ([max(-(n // k), 0) for n, k in zip(ends, steps)] for ends in (lows, highs))
        kept = x.sliced(firsts, tuple(max(n - a - b, 0) for n, a, b in zip(x.shape, firsts, cuts)))
        return cls(shape, kept, [low + i * k for low, i, k in zip(lows, firsts, steps)], steps)

    def onto(self, graph: Graph, background: View, combine: Combine | None = None) -> View:
        if self.kept.shape == self.shape and combine is None:
            return self.kept
        return _write(graph, background, self.kept, self.starts, self.steps, combine)


class Window(NamedTuple):
    """What slides over an array in a convolution or a pooling."""

    shape: Shape
    steps: Shape
    padding: np.ndarray
    base_dilation: Shape
    dilation: Shape

    def over(self, graph: Graph, x: View, fill: View, positions: Shape) -> View:
        """A view whose first axes are the window's positions, and the rest its entries."""
        lows, highs = np.reshape(self.padding, (-1, 2)).T.tolist()
        padding = Padding.of(x, lows, highs, self.base_dilation)
        padded = padding.onto(graph, fill.spread(padding.shape))
        twice = padded._replace(strides=padded.strides * 2)
        return twice.sliced((), positions + self.shape, self.steps + self.dilation)


def reverse(x: View, axes: Sequence[int]) -> View:
    starts = [(n - 1) * (axis in axes) for axis, n in enumerate(x.shape)]
    return x.sliced(starts, x.shape, [-1 if start else 1 for start in starts])


def _dynamic_slice(graph: Graph, op: Instruction, x: View, *starts: View) -> View:
    shape = op.types[0].shape
    moved = shift(graph, x, dict(enumerate(starts)), shape)
    return graph.apply("gather", x.sliced((), shape), moved, dtype=x.dtype)


def _dynamic_update_slice(
    graph: Graph, op: Instruction, x: View, part: View, *starts: View
) -> View:
    def place(x: View) -> tuple[View, View]:
        return x.sliced((), part.shape), shift(graph, x, dict(enumerate(starts)), part.shape)

    return part if part.shape == x.shape else graph.update(x, part, place)


class Slices(NamedTuple):
    """The slices that a gather reads or a scatter writes, as one array of `shape`."""

    shape: Shape
    places: dict[int, int]  # for each axis of the operand that `shape` runs along, where it does
    sizes: list[int]
    starts: dict[int, View]

    @classmethod
    def of(cls, op: Instruction, names: str, x: View, indices: View, shape: Shape) -> "Slices":
        """Gather and scatter have the same attributes, under different `names`."""
        within, dropped, batch, index_batch, indexed = (
            op.attributes.get(name, []) for name in names.split()
        )
        vector = op.attributes.get("index_vector_dim", 0)
        outer = [axis for axis in range(len(shape)) if axis not in within]
        places = dict(zip((i for i in range(len(x.shape)) if i not in dropped + batch), within))
        sizes = [shape[places[i]] if i in places else 1 for i in range(len(x.shape))]
        places |= {axis: outer[i - (i > vector)] for axis, i in zip(batch, index_batch)}
        if vector == len(indices.shape):
            indices = indices.spread((*indices.shape, 1), range(vector))
        starts = {
            axis: indices.at(vector, i).spread(shape, outer) for i, axis in enumerate(indexed)
        }
        return cls(shape, places, sizes, starts)

    def within(self, graph: Graph, x: View) -> tuple[View, View]:
        window = x.along(list(self.places)).spread(self.shape, self.places.values())
        return window, shift(graph, x, self.starts, self.sizes)


def _gather(graph: Graph, op: Instruction, x: View, indices: View) -> View:
    names = "offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims"
    slices = Slices.of(op, f"{names} start_index_map", x, indices, op.types[0].shape)
    return graph.apply("gather", *slices.within(graph, x), dtype=x.dtype)


def scatter(
    graph: Graph, op: Instruction, combine: Combine, x: View, indices: View, values: View
) -> View:
    """A slice that does not lie wholly inside is dropped."""
    names = "update_window_dims inserted_window_dims input_batching_dims"
    names += " scatter_indices_batching_dims scatter_dims_to_operand_dims"
    if not values.size:
        return x
    slices, valid = Slices.of(op, names, x, indices, values.shape), graph.constant(True)
    for axis, start in slices.starts.items():
        inside = _clipped(graph, start, x.shape[axis] - slices.sizes[axis])
        valid = graph.apply("and", valid, graph.apply("EQ", start, inside))
    return graph.update(x, values, functools.partial(slices.within, graph), valid, combine)


RULES: dict[str, Callable[..., View]] = {
    "broadcast_in_dim": lambda graph, op, x: x.spread(
        op.types[0].shape, op.attributes["broadcast_dimensions"]
    ),
    "slice": lambda graph, op, x: x.sliced(
        op.attributes["start_indices"], op.types[0].shape, op.attributes["strides"]
    ),
    "iota": lambda graph, op: graph.iota(
        op.types[0].shape, op.attributes["iota_dimension"], op.types[0].dtype
    ),
    "reshape": lambda graph, op, x: graph.reshape(x, op.types[0].shape),
    "reverse": lambda graph, op, x: reverse(x, op.attributes["dimensions"]),
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
}
