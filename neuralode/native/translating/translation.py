"""StableHLO's operations in terms of the graph's.

Most calls are inlined, so that what does not change between calls is done once. Their loops are
still compiled only once, because equal kernels are merged when the code is written.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from neuralode.native.graph import BOOL, INDEX, Combine, Graph, Routine, Unsupported, scalar
from neuralode.native.machine import MOST_IN_REGISTERS
from neuralode.native.translating import indexing, linear_algebra, products
from neuralode.native.translating.parsing import Instruction, Region
from neuralode.native.views import Array, Shape, View, layout, stored
from neuralode.native.writing.arithmetic import OPERATIONS

MOST_INLINED = 500  # operations on small arrays, which are code in the caller itself
MOST_SORTED = 512  # sorting compares all pairs
VIEWS = ("constant", "broadcast_in_dim", "reshape", "slice", "transpose")
UNCHANGED = ("optimization_barrier", "sharding_constraint", "Sharding")


def to_routine(region: Region, order: Callable[[Shape], Sequence[int]]) -> Routine:
    """Its arguments and results have their axes in `order(shape)`."""
    graph, arrays = Graph(), [Array(x.dtype, math.prod(x.shape)) for x in region.types]
    arguments = [stored(a, x.shape, order(x.shape)) for a, x in zip(arrays, region.types)]
    results = Translator(graph).run(region, arguments)
    graph.path[0].results = [x.along(order(x.shape)) for x in results]
    return Routine(arrays, graph.path[0])


def _is_long(call: Instruction) -> bool:
    """Whether to compile a function by itself. Not one that could update an argument in place."""
    region = call.regions[0]
    if not region.types or any(0 in x.shape for x in (*region.types, *call.types)):
        return False
    if any(op.name in ("while", "case", "dynamic_update_slice") for op in region.instructions):
        return False
    sizes = (
        math.prod(x.shape) for op in region.instructions if op.name not in VIEWS for x in op.types
    )
    return sum(size <= MOST_IN_REGISTERS for size in sizes) > MOST_INLINED


class Translator:
    """Each method named after an operation takes its instruction and its operands."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values: dict[int, View] = {}
        self.transposed: dict[View, Callable[[Sequence[int]], View]] = {}
        self.routines: dict[int, Routine | None] = {}
        self.in_zeros: dict[View, indexing.Padding] = {}

    def run(self, region: Region, arguments: Sequence[View]) -> list[View]:
        values = self.values
        values.update(zip(region.arguments, arguments))
        for op in region.instructions:
            results = self.translate(op, [values[x] for x in op.operands])
            values.update(zip(op.results, [results] if isinstance(results, View) else results))
        return [values[x] for x in region.results]

    def translate(self, op: Instruction, operands: list[View]) -> View | list[View]:
        name = op.attributes.get("call_target_name", op.name)
        if op.types and all(0 in x.shape for x in op.types):
            return [self.graph.constant(np.zeros(*x)) for x in op.types]
        if name == "add" and (padded := [x for x in operands if x in self.in_zeros]):
            other = operands[operands[0] is padded[-1]]
            return self.in_zeros[padded[-1]].onto(self.graph, other, products.adder(self.graph))
        if name in OPERATIONS:
            return self.graph.apply(name, *operands, dtype=op.types[0].dtype)
        if name in UNCHANGED:
            return operands
        if name in indexing.RULES:
            return indexing.RULES[name](self.graph, op, *operands)
        if (substitute := linear_algebra.substitute(name, op, operands)) is not None:
            return Translator(self.graph).run(substitute, operands)
        if not hasattr(self, f"_{name}"):
            raise Unsupported(f"the operation {name}")
        return getattr(self, f"_{name}")(op, *operands)

    def function(self, op: Instruction) -> Combine:
        return functools.partial(self.run, op.regions[0])

    def _call(self, op: Instruction, *operands: View) -> list[View]:
        region = op.regions[0]
        if id(region) not in self.routines:
            self.routines[id(region)] = to_routine(region, layout) if _is_long(op) else None
        if (routine := self.routines[id(region)]) is None:
            return self.run(region, operands)
        return self.graph.call(routine, operands, [x.shape for x in op.types])

    _composite = _call

    def _constant(self, op: Instruction) -> View:
        (shape, dtype), values = op.types[0], op.attributes["value"]
        if not isinstance(values, np.ndarray):
            raise Unsupported("a constant that is kept outside the program")
        if values.tobytes() == values.flat[0].tobytes() * values.size:
            return self.graph.constant(values.flat[0], dtype).spread(shape)
        return self.graph.constant(values.reshape(shape), dtype)

    def _compare(self, op: Instruction, a: View, b: View) -> View:
        if "TOTALORDER" in op.attributes.get("compare_type", ""):
            bits = np.dtype(f"i{a.dtype.itemsize}")
            a, b = (self.graph.apply("total_order", x, dtype=bits) for x in (a, b))
        return self.graph.apply(op.attributes["comparison_direction"][-3:-1], a, b)

    def _clamp(self, op: Instruction, low: View, x: View, high: View) -> View:
        return self.graph.apply("minimum", self.graph.apply("maximum", x, low), high)

    def _bitcast_convert(self, op: Instruction, x: View) -> View:
        if x.dtype.itemsize != op.types[0].dtype.itemsize:
            raise Unsupported("a bitcast between types of different sizes")
        return self.graph.apply("bitcast", x, dtype=op.types[0].dtype)

    def _reduce_precision(self, op: Instruction, x: View) -> View:
        full = np.finfo(x.dtype)
        if (op.attributes["exponent_bits"], op.attributes["mantissa_bits"]) != (
            full.nexp,
            full.nmant,
        ):
            raise Unsupported("rounding to a lower precision")
        return x

    def _pad(self, op: Instruction, x: View, fill: View) -> View:
        """The gradient of a slice is padded with zeros and added. That touches just the slice."""
        lows, highs = (op.attributes[f"edge_padding_{side}"] for side in ("low", "high"))
        steps = tuple(n + 1 for n in op.attributes["interior_padding"])
        padding = indexing.Padding.of(x, lows, highs, steps)
        result = padding.onto(self.graph, fill.spread(padding.shape))
        if scalar(fill) == 0 and result.size > MOST_IN_REGISTERS and 0 < x.size < result.size:
            self.in_zeros[result] = padding
        return result

    def _transpose(self, op: Instruction, x: View) -> View:
        return self.transposed.get(x, x.along)(op.attributes["permutation"])

    def _dot_general(self, op: Instruction, a: View, b: View) -> View:
        """A product can store its result in any order, so a transpose of it is made afresh."""
        joint, kept = products.dot_operands(self.graph, op, a, b), len(op.types[0].shape)

        def product(order: Sequence[int]) -> View:
            axes = [*order, *range(kept, len(joint[0].shape))]
            return products.contract(self.graph, joint[0].along(axes), joint[1].along(axes), kept)

        result = product(range(kept))
        self.transposed[result] = product
        return result

    def _convolution(self, op: Instruction, image: View, kernel: View) -> View:
        return products.convolve(self.graph, op, image, kernel)

    def _reduce(self, op: Instruction, *operands: View) -> list[View]:
        count, axes = len(op.results), op.attributes["dimensions"]
        arrays, starts = list(operands[:count]), list(operands[count:])
        return self.graph.reduce(arrays, starts, axes, self.function(op))

    def _reduce_window(self, op: Instruction, *operands: View) -> list[View]:
        count, shape, get = len(op.results), op.types[0].shape, op.attributes.get
        ones, starts = (1,) * len(shape), list(operands[count:])
        window = indexing.Window(
            get("window_dimensions", ones),
            get("window_strides", ones),
            get("padding", np.zeros((len(shape), 2), int)),
            get("base_dilations", ones),
            get("window_dilations", ones),
        )
        arrays = [window.over(self.graph, *pair, shape) for pair in zip(operands, starts)]
        axes = range(len(shape), 2 * len(shape))
        return self.graph.reduce(arrays, starts, axes, self.function(op))

    def _scatter(self, op: Instruction, *operands: View) -> View:
        if len(operands) > 3:
            raise Unsupported("a scatter of several arrays at once")
        return indexing.scatter(self.graph, op, self.function(op), *operands)

    def _sort(self, op: Instruction, *operands: View) -> list[View]:
        """Each entry goes to its rank: the number of entries that belong before it."""
        graph, shape = self.graph, operands[0].shape
        axis, last = op.attributes["dimension"] % len(shape), len(shape)
        if shape[axis] > MOST_SORTED:
            raise Unsupported(f"sorting more than {MOST_SORTED} entries")
        pairs = (*shape, shape[axis])
        own = [x.spread(pairs, range(last)) for x in operands]
        others = [
            x.spread(pairs, [last if i == axis else i for i in range(last)]) for x in operands
        ]

        def precedes(first: list[View], second: list[View]) -> View:
            return self.function(op)([x for pair in zip(first, second) for x in pair])[0]

        earlier = graph.apply("LT", graph.iota(pairs, last), graph.iota(pairs, axis))
        not_after = graph.apply("not", precedes(own, others))
        before = graph.apply("select", earlier, not_after, precedes(others, own), dtype=BOOL)
        rank = products.total(graph, graph.apply("convert", before, dtype=INDEX), [last])

        def place(result: View) -> tuple[View, View]:
            row = result.at(axis, 0).spread(shape, [i for i in range(last) if i != axis])
            return row, indexing.shift(graph, result, {axis: rank}, (1,) * last)

        return [graph.update(x, x, place) for x in operands]

    def _while(self, op: Instruction, *operands: View) -> list[View]:
        test, body = op.regions
        pairs = enumerate(zip(body.arguments, body.results))
        changing = [i for i, (before, after) in pairs if before != after and operands[i].size]

        def merged(values: list[View]) -> list[View]:
            new = dict(zip(changing, values))
            return [new.get(i, x) for i, x in enumerate(operands)]

        def step(values: list[View]) -> list[View]:
            results = self.run(body, merged(values))
            return [results[i] for i in changing]

        starts = [operands[i] for i in changing]
        return merged(self.graph.loop(starts, lambda x: self.run(test, merged(x)), step))

    def _case(self, op: Instruction, index: View) -> list[View]:
        if (known := scalar(index)) is not None:
            return self.run(op.regions[known if 0 <= known < len(op.regions) else -1], ())

        def branch(region: Region) -> Callable[[], list[View]]:
            return lambda: [x for x in self.run(region, ()) if x.size]

        results = iter(self.graph.branch(index, [branch(x) for x in op.regions]))
        return [
            next(results) if math.prod(x.shape) else self.graph.constant(np.zeros(*x))
            for x in op.types
        ]
