"""From a traced function, by way of StableHLO, to the text of an LLVM module."""

import math
from dataclasses import dataclass

from jax.stages import Traced

from neuralode.native.program import Writer
from neuralode.native.translating.parsing import parse
from neuralode.native.translating.translation import to_routine
from neuralode.native.views import Shape
from neuralode.native.writing.assembly import Function, Module

Varies = tuple[bool, ...]  # for each axis of a grid of tiles, whether an argument has that axis


@dataclass(frozen=True, eq=False)
class Code:
    """The function `@tile`, which takes pointers to its arguments, its results and its scratch."""

    text: str
    argument_bytes: list[int]
    result_bytes: list[int]
    scratch_bytes: int
    overwritten: list[int]  # the arguments that it uses as scratch too

    def on_grid(self, grid: Shape, varies: tuple[Varies, ...]) -> str:
        """A module whose `@run` finds one tile's part of XLA's buffers, and computes that tile."""
        run = Function(Module())

        def part(table: str, position: int, index: str, nbytes: int) -> str:
            buffer = run.do(
                f"load ptr, ptr {run.do(f'getelementptr ptr, ptr {table}, i64 {position}')}"
            )
            data = run.do(f"load ptr, ptr {run.do(f'getelementptr ptr, ptr {buffer}, i64 3')}")
            return "ptr " + run.do(f"getelementptr [{nbytes} x i8], ptr {data}, i64 {index}")

        def index_along(own: Varies) -> str:
            index = "0"
            for axis in (axis for axis, has in enumerate(own) if has):
                outer = run.pure(f"udiv i64 %tile, {math.prod(grid[axis + 1 :])}")
                digit = run.pure(f"urem i64 {outer}, {grid[axis]}")
                index = run.pure(f"add i64 {run.pure(f'mul i64 {index}, {grid[axis]}')}, {digit}")
            return index

        arguments = enumerate(zip(varies, self.argument_bytes, strict=True))
        pointers = [part("%args", i, index_along(own), n) for i, (own, n) in arguments]
        pointers += [part("%results", i, "%tile", n) for i, n in enumerate(self.result_bytes)]
        pointers += [part("%results", len(self.result_bytes), "%worker", self.scratch_bytes)]
        run.lines.append(run.call("tile", "void", *pointers))
        run.module.define(["ptr %args", "ptr %results", "i64 %tile", "i64 %worker"], run, "@run")
        return run.module.text()


def translate(traced: Traced) -> Code:
    """Raises `Unsupported` for what it cannot."""
    main, module = to_routine(parse(traced), lambda shape: range(len(shape))), Module()
    writer = Writer(module, main.arguments, {})
    _, scratch_bytes = writer.routine(main, "@tile")
    return Code(
        module.text(),
        [x.nbytes for x in main.arguments],
        [x.size * x.dtype.itemsize for x in main.scope.results],
        scratch_bytes,
        [i for i, buffer in enumerate(writer.arguments.values()) if buffer in writer.reused],
    )
