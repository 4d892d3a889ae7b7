"""Loops over arrays, a block of entries at a time. Each block is one vector for each value."""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from neuralode.native.graph import INDEX, Formula, Op, scalar
from neuralode.native.machine import ACCUMULATORS, MOST_IN_REGISTERS, VECTOR_BYTES
from neuralode.native.views import Array, Shape, View, stored
from neuralode.native.writing import memory
from neuralode.native.writing.arithmetic import evaluate
from neuralode.native.writing.assembly import Function, Vector, width

FEW_OPERATIONS, ROWS_FOLDED = 8, 4
LONG_CHAINS = ("tanh", "exponential", "logistic", "log", "log_plus_one", "sine", "cosine")

Span = tuple[int | str, int]  # along one axis: where a block starts, and its length


class Block:
    """`address` gives an array's pointer. Arrays among `registers` are read from there."""

    def __init__(
        self,
        function: Function,
        address: Callable[[Array], str],
        registers: dict[Array, Vector],
        spans: Sequence[Span],
    ) -> None:
        self.function, self.address, self.registers = function, address, registers
        self.spans = spans
        self.extent = tuple([n for _, n in spans])
        self.computed: dict[View, Vector] = {}

    def moved(self, axis: int, span: Span) -> "Block":
        spans = [span if i == axis else old for i, old in enumerate(self.spans)]
        return Block(self.function, self.address, self.registers, spans)

    def pointer(self, x: View) -> str:
        function, pointer, offset = self.function, self.address(x.array), x.offset
        for (start, _), stride in zip(self.spans, x.strides):
            if isinstance(start, int):
                offset += start * stride
            elif stride:
                scaled = start if stride == 1 else function.pure(f"mul nsw i64 {start}, {stride}")
                pointer = memory.advance(function, pointer, x.dtype, scaled)
        return memory.advance(function, pointer, x.dtype, offset)

    def read(self, x: View) -> Vector:
        if x not in self.computed:
            self.computed[x] = self._read(x, memory.pattern(self.extent, x.strides))
        return self.computed[x]

    def _read(self, x: View, places: Shape) -> Vector:
        constant, held = x.array.constant, self.registers.get(x.array)
        moving = any(start != 0 and stride for (start, _), stride in zip(self.spans, x.strides))
        if moving or (constant is None and held is None):
            return memory.load(self.function, self.pointer(x), x.dtype, places)
        lanes = tuple([x.offset + i for i in places]) if any(places) else (x.offset,)
        if held is not None:
            return held if held.count == 1 else held.shuffled(lanes)
        return self.function.constant(np.take(np.asarray(constant), lanes), x.dtype)

    def write(self, x: View, values: Vector) -> None:
        memory.store(self.pointer(x), values, memory.pattern(self.extent, x.strides))

    def compute(self, op: Op) -> Vector:
        result = op.results[0]
        if op.kind == "gather":
            value = self._gather(*op.operands)
        else:
            value = evaluate(op.kind, result.dtype, *map(self.read, op.operands))
        self.computed[stored(result, op.shape)] = value
        return value

    def _gather(self, x: View, shifts: View) -> Vector:
        places, known = memory.pattern(self.extent, x.strides), shifts.values()
        if known is not None and self.extent == x.shape:
            return self._read(x, tuple((places + known.ravel()).tolist()))
        shift, pointer = self.read(shifts), self.pointer(x)
        if shift.count > 1:
            return memory.gather(pointer, x.dtype, shift + self.function.constant(places, INDEX))
        pointer = memory.advance(self.function, pointer, x.dtype, shift)
        return memory.load(self.function, pointer, x.dtype, places)

    def formula(self, formula: Formula, arguments: list[Vector]) -> Vector:
        if isinstance(formula, int):
            return arguments[formula]
        if isinstance(formula, View):
            return self.function.constant(scalar(formula), formula.dtype)
        kind, dtype, *operands = formula
        return evaluate(kind, dtype, *(self.formula(x, arguments) for x in operands))

    def sweep(
        self, shape: Shape, axes: Sequence[int], body: Callable, carried: list[Vector]
    ) -> list[Vector]:
        """Move along `axes` and call `body(block, carried)`. What is left over is a short block."""
        if not axes:
            return body(self, carried) or []
        axis, step = axes[0], self.extent[axes[0]]
        whole = shape[axis] - shape[axis] % step

        def at(start: int | str, carried: list[Vector], length: int = step) -> list[Vector]:
            return self.moved(axis, (start, length)).sweep(shape, axes[1:], body, carried)

        carried = self.function.repeat(whole, step, carried, at)
        return at(whole, carried, shape[axis] - whole) if whole < shape[axis] else carried


Start = Callable[[Sequence[Span]], Block]


def _plan(
    shape: Shape, views: list[View], fixed: Collection[int] = (), vectors: int = 1
) -> tuple[Shape, list[Span]]:
    """The shape with axes merged where all `views` allow, and the first block of it."""
    if math.prod(shape) <= MOST_IN_REGISTERS and not fixed:
        return shape, [(0, n) for n in shape]
    lengths, inner = list(shape), len(shape) - 1
    for axis in reversed(range(inner)):
        if all(x.strides[axis] == x.strides[inner] * lengths[inner] for x in views) and not fixed:
            lengths[inner], lengths[axis] = lengths[inner] * lengths[axis], 1
        else:
            inner = axis
    lanes = vectors * VECTOR_BYTES // max(4, *(x.dtype.itemsize for x in views))
    steps, count = [1] * len(shape), 1
    across = [x.strides.index(1) for x in views if abs(x.strides[-1]) > 4 and 1 in x.strides]
    if across and not fixed and min(lengths[across[0]], lengths[-1]) >= 8:  # a transpose
        steps[across[0]] = steps[-1] = min(8, lanes)
        return tuple(lengths), [(0, n) for n in steps]
    for axis in reversed(range(len(shape))):
        if axis in fixed or 4 * count >= 3 * lanes:
            continue
        if count * lengths[axis] < 2 * lanes:
            steps[axis] = lengths[axis]
        while steps[axis] < lengths[axis] and 4 * count * steps[axis] < 3 * lanes:
            steps[axis] *= 2
        count *= steps[axis]
    return tuple(lengths), [(0, n) for n in steps]


def fused(
    start: Start,
    ops: list[Op],
    keep: Callable[[Block, View, Vector], None],
    kept: Collection[Array],
) -> None:
    """Operations on each entry of one shape, and reductions of it over one set of axes.

    `keep` is given each block of the results that are among `kept`, after all reads of that block.
    """
    shape = ops[0].shape
    reductions = [op for op in ops if op.kind == "reduce"]
    maps = [op for op in ops if op.kind != "reduce"]
    reduced = reductions[0].detail[0] if reductions else ()
    others = [axis for axis in range(len(shape)) if axis not in reduced]
    outputs = [stored(op.results[0], shape) for op in maps if op.results[0] in kept]
    totals = [stored(array, shape, others) for op in reductions for array in op.results]
    # One long chain of arithmetic leaves the processor waiting, so two run side by side.
    chains = sum(op.kind in LONG_CHAINS for op in ops)
    vectors = 2 if chains == 1 and len(ops) <= 2 * FEW_OPERATIONS else 1
    views = [x for op in ops for x in op.operands] + outputs + totals
    shape, spans = _plan(shape, views, vectors=vectors)
    if others and len(shape) - 1 in reduced and len(ops) <= FEW_OPERATIONS:
        # Adding up the lanes of several rows together takes far fewer shuffles than one by one.
        axis = max(others, key=lambda axis: (shape[axis] % ROWS_FOLDED == 0, axis))
        spans[axis] = 0, max(spans[axis][1], min(shape[axis], ROWS_FOLDED))

    def combine(block: Block, old: list[Vector], new: list[Vector]) -> list[Vector]:
        results: list[Vector] = []
        for op in reductions:
            own = slice(len(results), len(results) + len(op.results))
            results += [block.formula(x, old[own] + new[own]) for x in op.detail[1]]
        return [x.widened(y.count) for x, y in zip(results, old)]

    def row(outer: Block, _: list) -> None:
        lanes = np.arange(math.prod(outer.extent)).reshape(outer.extent)
        identities = [outer.read(x) for op in reductions for x in op.operands[len(op.results) :]]

        def step(block: Block, sums: list[Vector]) -> list[Vector]:
            for op in maps:
                block.compute(op)
            terms = [block.read(x) for op in reductions for x in op.operands[: len(op.results)]]
            for x in outputs:
                keep(block, x, block.read(x))
            if block.extent != outer.extent:
                places = lanes[tuple(map(slice, block.extent))].ravel().tolist()
                terms = [
                    a.widened(lanes.size).blended(places, b) for a, b in zip(identities, terms)
                ]
            if not sums:
                return [x.widened(lanes.size) for x in terms]
            return combine(block, sums, terms)

        single = all(outer.extent[axis] == shape[axis] for axis in reduced)
        sums = [] if single else [x.widened(lanes.size) for x in identities]
        sums = outer.sweep(shape, reduced, step, sums)
        if not reductions:
            return
        # Fold the lanes of the reduced axes in halves. An odd one out meets the identity.
        grid = lanes.transpose([*reduced, *others]).reshape(
            -1, math.prod(outer.extent[i] for i in others)
        )
        while len(grid) > 1:
            fill = [x.widened(grid.size) if len(grid) % 2 else None for x in identities]
            grid = np.concatenate([grid, np.full((len(grid) % 2, grid.shape[1]), grid.size)])
            halves = (tuple(half.ravel().tolist()) for half in np.split(grid, 2))
            sums = combine(
                outer, *([x.shuffled(picks, y) for x, y in zip(sums, fill)] for picks in halves)
            )
            grid = np.arange(grid.size // 2).reshape(-1, grid.shape[1])
        outer = functools.reduce(lambda block, axis: block.moved(axis, (0, 1)), reduced, outer)
        for x, value in zip(totals, sums):
            keep(outer, x, value)

    start(spans).sweep(shape, others, row, [])


def update(start: Start, op: Op) -> None:
    """Write into the result, which already holds the target. Shifted places may coincide, so they
    are taken one after another."""
    (_, values, shifts, valid), (strides, offset, formula) = op.operands, op.detail
    window = View(op.results[0], op.shape, strides, offset)
    fixed = [i for i, own in enumerate(strides) if shifts.strides[i] or valid.strides[i] or not own]
    shape, spans = _plan(op.shape, [window, values], fixed)

    def write(block: Block, _: list) -> None:
        function, new = block.function, block.read(values)
        pointer = memory.advance(function, block.pointer(window), new.dtype, block.read(shifts))
        places, after = memory.pattern(block.extent, strides), function.name()
        if not scalar(valid):
            label = function.name()
            function.start(label, f"br {block.read(valid)}, label %{label}, label %{after}")
        if formula not in (None, 1):
            new = block.formula(formula, [memory.load(function, pointer, new.dtype, places), new])
        memory.store(pointer, new, places)
        if not scalar(valid):
            function.start(after)

    start(spans).sweep(shape, range(len(shape)), write, [])


def product(start: Start, op: Op) -> None:
    """A few rows by a few vectors of the result stay in registers while the sum runs."""
    (a, b), shape, kept = op.operands, op.shape, op.detail
    result, column = stored(op.results[0], shape, range(kept)), kept - 1
    lanes = min(VECTOR_BYTES // a.dtype.itemsize, width(shape[column] + 1) // 2)
    row = max((i for i in range(column) if not b.strides[i]), key=shape.__getitem__, default=None)
    vectors = min(math.ceil(shape[column] / lanes), 8 if row is None else ACCUMULATORS // 6)
    steps = [1] * len(shape)
    steps[column] = min(shape[column], lanes * vectors)
    if row is not None:
        most = min(ACCUMULATORS // vectors, 8, shape[row])
        steps[row] = next((n for n in range(most, most // 2, -1) if shape[row] % n == 0), most)

    def tile(outer: Block, _: list) -> None:
        # A last vector that would be short overlaps the one before, and repeats some of its work.
        length, height = outer.extent[column], 1 if row is None else outer.extent[row]
        corners = [
            (i, min(j, length - lanes)) for i in range(height) for j in range(0, length, lanes)
        ]
        block = outer.moved(column, (outer.spans[column][0], lanes))
        block = block if row is None else block.moved(row, (block.spans[row][0], 1))

        def parts(x: View) -> list[View]:
            down, across = 0 if row is None else x.strides[row], x.strides[column]
            return [x._replace(offset=x.offset + i * down + j * across) for i, j in corners]

        def step(block: Block, sums: list[Vector]) -> list[Vector]:
            return [s + block.read(x) * block.read(y) for s, x, y in zip(sums, parts(a), parts(b))]

        zero = outer.function.constant(0, a.dtype).widened(lanes)
        sums = block.sweep(shape, range(kept, len(shape)), step, [zero] * len(corners))
        for target, value in zip(parts(result), sums):
            block.write(target, value)

    order = sorted(range(kept), key=lambda axis: not b.strides[axis])  # b's panel stays in cache
    start([(0, n) for n in steps]).sweep(shape, order, tile, [])
