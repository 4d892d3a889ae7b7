"""The whole program as one function: its control flow, and where each array lives.

A small array lives in registers, and gets a place in memory only if something indexes it. A large
one lives in a buffer, which passes to another array as soon as it is no longer read.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from neuralode.native.graph import Op, Routine, scalar
from neuralode.native.machine import MOST_IN_REGISTERS
from neuralode.native.schedule import Plan, Scheduled, in_step, plan, prune
from neuralode.native.translating.indexing import UNSET
from neuralode.native.views import Array, View, stored
from neuralode.native.writing import kernels, memory
from neuralode.native.writing.assembly import BYTE, Function, Module, Vector
from neuralode.native.writing.kernels import Block

ALIGNMENT = 64


def is_small(array: Array) -> bool:
    return array.size <= MOST_IN_REGISTERS


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Buffer:
    base: str
    offset: int = 0
    nbytes: int = 0
    holder: Array | None = None
    claims: int = 0  # how many scopes will leave a result in it


class Writer:
    """Writes one function. `written` has the name and scratch bytes of those that it may call."""

    def __init__(
        self, module: Module, arguments: Sequence[Array], written: dict[Routine, tuple[str, int]]
    ) -> None:
        self.written = written
        self.function = Function(module)
        self.registers: dict[Array, Vector] = {}
        self.arguments = {x: Buffer(f"%in{i}", holder=x) for i, x in enumerate(arguments)}
        self.buffers = dict(self.arguments)
        self.reused: set[Buffer] = set()
        self.scratch_bytes = self.slot_bytes = 0
        self._in_use: list[Buffer] = []
        self._spill_lines: dict[Array, int] = {}

    def routine(self, routine: Routine, name: str = "") -> tuple[str, int]:
        """It takes pointers to its arguments, its results and its scratch. Only the main routine,
        which has a name, may overwrite arguments."""
        prune(routine.scope)
        steps, slots = plan(routine.scope), self.function.reserve()
        for array in (x for x in self.arguments if x in steps.free):
            self.take_from_memory(array)
        outputs = [Buffer(f"%out{i}") for i in range(len(steps.results))]
        self.scope(steps, outputs, self.arguments if name else ())
        self.function.lines[slots] = (
            f"%slots = getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}"
        )
        pointers = [
            f"ptr {x.base}" for x in (*self.arguments.values(), *outputs, Buffer("%scratch"))
        ]
        name = self.function.module.define(pointers, self.function, name)
        return name, self.scratch_bytes + aligned(self.slot_bytes) + ALIGNMENT

    def hold(self, array: Array, value: Vector) -> None:
        self.registers[array] = value
        self._spill_lines[array] = self.function.reserve()

    def take_from_memory(self, array: Array) -> None:
        if is_small(array) and array.size:
            places = tuple(range(array.size))
            self.hold(array, memory.load(self.function, self.address(array), array.dtype, places))

    def address(self, array: Array) -> str:
        if array not in self.buffers:
            self.buffers[array] = (
                self._slot(array) if array.constant is None else self._global(array)
            )
            if array in self.registers:
                self._spill(array)
        buffer = self.buffers[array]
        return memory.advance(self.function, buffer.base, BYTE, buffer.offset)

    def _slot(self, array: Array) -> Buffer:
        size = min(1 << (array.nbytes - 1).bit_length(), ALIGNMENT)
        offset = -(-self.slot_bytes // size) * size
        self.slot_bytes = offset + array.nbytes
        return Buffer("%slots", offset)

    def _spill(self, array: Array) -> None:
        """Store a small array back where it was computed, which is outside any later loop."""
        value, lines = self.registers[array], Function(self.function.module)
        lines.prefix = f"{self.function.name()}."
        pointer = memory.advance(lines, "%slots", BYTE, self.buffers[array].offset)
        value = Vector(lines, value.name, value.dtype, value.count)
        memory.store(pointer, value, tuple(range(array.size)))
        self.function.lines[self._spill_lines[array]] = "\n".join(lines.lines)

    def _global(self, array: Array) -> Buffer:
        assert array.constant is not None
        name, data = (
            f"@data{len(self.function.module.declarations)}",
            array.constant.tobytes().hex("\\"),
        )
        text = f'{name} = private constant [{array.nbytes} x i8] c"\\{data}", align {ALIGNMENT}'
        self.function.module.declarations[text] = None
        return Buffer(name)

    def allocate(self, array: Array, wanted: Buffer | None = None) -> Buffer:
        """The `wanted` buffer if it is vacant, or else the first gap that is wide enough."""
        if wanted is None or wanted.holder is not None:
            self._in_use = [x for x in self._in_use if x.holder is not None or x.claims]
            offset, nbytes = 0, aligned(array.nbytes)
            for other in sorted(self._in_use, key=lambda x: x.offset):
                if other.offset >= offset + nbytes:
                    break
                offset = other.offset + other.nbytes
            wanted = Buffer("%scratch", offset, nbytes)
            self._in_use.append(wanted)
            self.scratch_bytes = max(self.scratch_bytes, offset + nbytes)
        return self.give(wanted, array)

    def give(self, buffer: Buffer, array: Array) -> Buffer:
        buffer.holder, self.buffers[array] = array, buffer
        self.reused.add(buffer)
        return buffer

    def release(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            if array in self.buffers and self.buffers[array].holder is array:
                self.buffers[array].holder = None

    def block(self, spans: Sequence[kernels.Span]) -> Block:
        return Block(self.function, self.address, self.registers, spans)

    def read(self, x: View) -> Vector:
        return self.block([(0, n) for n in x.shape]).read(x).widened(x.size)

    def kernel(self, size: int, write: Callable[[kernels.Start], None]) -> None:
        """Code that loops goes in a function of its own, which equal kernels share."""
        if size <= MOST_IN_REGISTERS:
            return write(self.block)
        inner, pointers = Function(self.function.module), dict[Array, str]()

        def address(array: Array) -> str:
            return pointers.setdefault(array, f"%p{len(pointers)}")

        write(functools.partial(Block, inner, address, {}))
        self._invoke(inner.module.define([f"ptr {x}" for x in pointers.values()], inner), pointers)

    def copy(self, x: View, array: Array) -> None:
        if x.size and x.array is not UNSET[x.dtype]:
            x = x.along([axis for axis, n in enumerate(x.shape) if n > 1])
            ops = [Op("copy", x.shape, (x,), (array,))]
            self.kernel(x.size, lambda start: kernels.fused(start, ops, Block.write, [array]))

    def scope(
        self, code: Plan, targets: Sequence[Buffer | None], owned: Iterable[Array] = ()
    ) -> list[Vector]:
        """Leave each result in its target, and return those that have none. The scope may
        overwrite the `owned` arrays."""
        moves = [(x, target) for x, target in zip(code.results, targets) if target is not None]
        wanted = {x.array: target for x, target in moves if x.is_whole}
        for op in (op for step in reversed(code.steps) for op in step.ops):
            if op.kind in ("update", "while"):
                pairs = zip(op.operands, op.results)
                wanted |= {x.array: wanted[y] for x, y in pairs if y in wanted and x.is_whole}
        last = {x: i for i, step in enumerate(code.steps) for x in step.reads}
        last |= {x.array: len(code.steps) for x in code.results}
        mine = {x for x in owned if not is_small(x)}
        for _, target in moves:
            target.claims += 1
        self.release(x for x in mine if x not in last)

        for i, step in enumerate(code.steps):
            results = [x for op in step.ops for x in op.results]
            spent = [x for x in step.reads if x in mine and last[x] == i]
            first = step.ops[0]
            if first.kind in ("update", "while", "case", "call"):
                getattr(self, f"_{first.kind}")(step, spent, wanted)
            else:
                self._compute(step, spent, wanted, [x for x in results if x in last])
            mine.update(x for x in results if not is_small(x))
            self.release(spent + [x for x in results if x not in last])

        values = [self.read(x) for x, target in zip(code.results, targets) if target is None]
        self._move(moves)
        self.release(mine)
        for _, target in moves:
            target.claims -= 1
        return values

    def _move(self, moves: list[tuple[View, Buffer]]) -> None:
        moves = [(x, to) for x, to in moves if not (x.is_whole and self.buffers.get(x.array) is to)]
        overwritten, spares = [to for _, to in moves], []
        for i, (x, target) in enumerate(moves):
            if self.buffers.get(x.array) in overwritten:
                spares.append(Array(x.dtype, x.size))
                self.allocate(spares[-1])
                self.copy(x, spares[-1])
                moves[i] = stored(spares[-1], x.shape), target
        for x, target in moves:
            array = Array(x.dtype, x.size)
            self.buffers[array] = target
            self.copy(x, array)
        self.release(spares)

    def _compute(
        self, step: Scheduled, spent: list[Array], wanted: dict, kept: list[Array]
    ) -> None:
        first, size = step.ops[0], math.prod(step.ops[0].shape)
        if size <= MOST_IN_REGISTERS and first.kind not in ("dot", "reduce"):
            return self.hold(
                first.results[0], self.block([(0, n) for n in first.shape]).compute(first)
            )
        if size <= MOST_IN_REGISTERS and first.kind == "reduce":
            return kernels.fused(self.block, step.ops, lambda _, x, y: self.hold(x.array, y), kept)
        for array in (x for x in kept if not is_small(x)):
            old = wanted[array].holder if array in wanted else None
            uses = ((op, x) for op in step.ops for x in op.operands if x.array is old)
            in_place = old in spent and first.kind != "dot" and old.dtype == array.dtype  # type: ignore[union-attr]
            if in_place and array.size == size and all(itertools.starmap(in_step, uses)):
                wanted[array].holder = None
            self.allocate(array, wanted.get(array))
        for array in (x for op in step.ops if op.kind == "reduce" for x in op.results):
            if array not in kept and not is_small(array):
                self.allocate(array)
        if first.kind == "dot":
            self.kernel(size, lambda start: kernels.product(start, first))
        else:
            self.kernel(size, lambda start: kernels.fused(start, step.ops, Block.write, kept))
        for array in kept:
            self.take_from_memory(array)

    def _inherit(
        self, x: View, heir: Array, step: Scheduled, spent: list[Array], wanted: dict
    ) -> None:
        """Start `heir` with the values of `x`: in the same buffer, if nothing else needs it."""
        readers = sum(other.array is x.array for other in step.ops[0].operands)
        readers += sum(x.array in inner.free for inner in step.scopes)
        # An argument stays out of it if the values must end up in a result's buffer anyway.
        detour = heir in wanted and wanted[heir].holder is None and x.array in self.arguments
        if x.array in spent and x.is_whole and readers == 1 and not detour:
            self.give(self.buffers[x.array], heir)
            return
        if not is_small(heir):
            self.allocate(heir, wanted.get(heir))
        self.copy(x, heir)

    def _update(self, step: Scheduled, spent: list[Array], wanted: dict) -> None:
        op = step.ops[0]
        (target, values, shift, valid), (strides, offset, formula) = op.operands, op.detail
        result = op.results[0]
        if is_small(result) and scalar(shift) is not None and scalar(valid) and all(strides):
            places = tuple(
                offset + int(scalar(shift)) + i for i in memory.pattern(op.shape, strides)
            )
            old, new = self.read(target), self.read(values)
            if formula is not None:
                new = self.block([]).formula(formula, [old.shuffled(places), new])
            return self.hold(result, old.blended(places, new))
        self._inherit(target, result, step, spent, wanted)
        self.kernel(values.size, lambda start: kernels.update(start, op))
        self.take_from_memory(result)

    def _call(self, step: Scheduled, spent: list[Array], wanted: dict) -> None:
        op = step.ops[0]
        if op.detail not in self.written:
            inner = Writer(self.function.module, op.detail.arguments, self.written)
            self.written[op.detail] = inner.routine(op.detail)
        name, scratch_bytes = self.written[op.detail]
        scratch = Array(BYTE, scratch_bytes)
        for array in (scratch, *(x for x in op.results if not is_small(x))):
            self.allocate(array, wanted.get(array))
        self._invoke(name, [*(x.array for x in op.operands), *op.results, scratch])
        self.release([scratch])
        for array in op.results:
            self.take_from_memory(array)

    def _invoke(self, name: str, arrays: Iterable[Array]) -> None:
        arguments = ", ".join(f"ptr {self.address(x)}" for x in arrays)
        self.function.lines.append(f"call void {name}({arguments})")

    def _while(self, step: Scheduled, spent: list[Array], wanted: dict) -> None:
        op, function, (test, body) = step.ops[0], self.function, step.scopes
        starts = [self.read(x) for x, result in zip(op.operands, op.results) if is_small(result)]
        needed = test.free | body.free
        for x, result, inside in zip(op.operands, op.results, op.detail):
            if is_small(result):
                continue
            if op.always_runs and inside not in needed:  # its start is never seen
                self.allocate(result, wanted.get(result))
            else:
                self._inherit(x, result, step, spent, wanted)
            self.give(self.buffers[result], inside)
        self.release(x for x in spent if x not in needed)

        head, inside, after = function.name(), function.name(), function.name()
        carried, close = function.phis(starts, head)
        for array, value in zip(filter(is_small, op.detail), carried):
            self.hold(array, value)
        (more,) = self.scope(test, [None])
        function.start(inside, f"br {more}, label %{inside}, label %{after}")
        targets = [None if is_small(x) else self.buffers[x] for x in op.results]
        close(self.scope(body, targets, op.detail))
        function.start(after, f"br label %{head}")
        self._finish(op, targets, carried)

    def _case(self, step: Scheduled, spent: list[Array], wanted: dict) -> None:
        op, function = step.ops[0], self.function
        index, owned, targets = self.read(op.operands[0]), list[Array](), list[Buffer | None]()
        for i, result in enumerate(op.results):
            # An array that a branch passes through stays where it is.
            passed = [x.results[i].array for x in step.scopes if x.results[i].is_whole]
            passed = [x for x in passed if x in spent and x not in owned][:1]
            owned += passed
            if passed or is_small(result):
                targets.append(self.buffers[passed[0]] if passed else None)
            else:
                targets.append(self.allocate(result, wanted.get(result)))
        holders = [(x, x.holder if x.holder in owned else None) for x in targets if x is not None]

        labels, after = [function.name() for _ in step.scopes], function.name()
        cases = " ".join(f"i32 {i}, label %{label}" for i, label in enumerate(labels[:-1]))
        ending, arrivals = f"switch {index}, label %{labels[-1]} [{cases}]", []
        for label, branch in zip(labels, step.scopes):
            function.start(label, ending)
            for buffer, holder in holders:
                buffer.holder = holder
            values = self.scope(branch, targets, owned)
            arrivals.append([(x, function.label) for x in values])
            ending = f"br label %{after}"
        function.start(after)
        merged = []
        for column in zip(*arrivals):
            x, sources = column[0][0], ", ".join(f"[{x.name}, %{label}]" for x, label in column)
            merged.append(
                Vector(function, function.do(f"phi {x.type} {sources}"), x.dtype, x.count)
            )
        self._finish(op, targets, merged)

    def _finish(self, op: Op, targets: Sequence[Buffer | None], values: list[Vector]) -> None:
        for array, value in zip(filter(is_small, op.results), values):
            self.hold(array, value)
        for array, target in zip(op.results, targets):
            if target is not None:
                self.give(target, array)
