"""LLVM's assembly language, written as text: functions, loops, and vectors of numbers."""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuralode.native.graph import BOOL

BYTE = np.dtype("uint8")


def width(count: int) -> int:
    """LLVM makes poor code for vectors of odd lengths, so they get spare lanes."""
    return 1 << (count - 1).bit_length()


@functools.cache
def type_name(dtype: np.dtype, count: int = 1) -> str:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    name = {32: "float", 64: "double"}[bits] if dtype.kind == "f" else f"i{bits}"
    return name if count == 1 else f"<{width(count)} x {name}>"


def suffix(dtype: np.dtype, count: int) -> str:
    """How the name of an intrinsic spells a type."""
    name = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_name(dtype)
    return name if count == 1 else f"v{width(count)}{name}"


def _literal(value: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return f"0x{struct.pack('>d', float(dtype.type(value))).hex()}"
    return str(int(value))


@functools.lru_cache(4096)
def _mask(picks: tuple[int, ...], count: int) -> str:
    picks = tuple(i + (width(count) - count) * (i >= count) for i in picks)
    picks += (-1,) * (width(len(picks)) - len(picks))
    entries = ", ".join("i32 poison" if i < 0 else f"i32 {i}" for i in picks)
    return f"<{len(picks)} x i32> <{entries}>"


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.functions: dict[str, str] = {}  # names by text, so that equal functions are one

    def define(self, parameters: Sequence[str], function: "Function", name: str = "") -> str:
        body = "\n".join(filter(None, function.lines))
        text = f"({', '.join(parameters)}) nounwind {{\nentry:\n{body}\nret void\n}}"
        return self.functions.setdefault(text, name or f"@kernel{len(self.functions)}")

    def text(self) -> str:
        functions = (
            f"define {'internal ' * name.startswith('@kernel')}void {name}{text}"
            for text, name in self.functions.items()
        )
        return "\n".join([*self.declarations, *functions])


class Function:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.label = "entry"
        self.prefix = "v"  # of the names it makes up
        self._count = 0
        self._known: dict[str, str] = {}  # pure instructions of the current basic block

    def name(self) -> str:
        self._count += 1
        return f"{self.prefix}{self._count}"

    def do(self, instruction: str) -> str:
        name = f"%{self.name()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        if instruction not in self._known:
            self._known[instruction] = self.do(instruction)
        return self._known[instruction]

    def reserve(self) -> int:
        """The number of a line that is filled in later, or never."""
        self.lines.append("")
        return len(self.lines) - 1

    def start(self, label: str, ending: str = "") -> None:
        """End the basic block, by default with a jump to the next one, and start that."""
        self.lines += [ending or f"br label %{label}", f"{label}:"]
        self.label, self._known = label, {}

    def value(self, instruction: str, dtype: np.dtype, count: int) -> "Vector":
        return Vector(self, self.pure(instruction), dtype, count)

    def constant(self, values: Any, dtype: np.dtype) -> "Vector":
        if np.ndim(values) == 0 or len(values) == 1:
            text = _literal(values if np.ndim(values) == 0 else values[0], dtype)
            return Vector(self, text, dtype, 1)
        padded = [*values, *[values[-1]] * (width(len(values)) - len(values))]
        entries = ", ".join(f"{type_name(dtype)} {_literal(x, dtype)}" for x in padded)
        return Vector(self, f"<{entries}>", dtype, len(values))

    def call(self, name: str, result: str, *arguments: str) -> str:
        """The text of a call. Each argument is a type, a space and a name without spaces."""
        types = (x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in arguments)
        self.module.declarations[f"declare {result} @{name}({', '.join(types)})"] = None
        return f"call {result} @{name}({', '.join(arguments)})"

    def phis(self, starts: list["Vector"], label: str) -> tuple[list["Vector"], Callable]:
        """Start a loop. Returns what it carries, and a function to call with their next values."""
        before = self.label
        self.start(label)
        carried = [Vector(self, f"%{self.name()}", x.dtype, x.count) for x in starts]
        lines = [self.reserve() for _ in starts]

        def close(ends: list[Vector]) -> None:
            for line, x, first, last in zip(lines, carried, starts, ends):
                sources = f"[{first.name}, %{before}], [{last.name}, %{self.label}]"
                self.lines[line] = f"{x.name} = phi {x.type} {sources}"

        return carried, close

    def repeat(
        self, stop: int, step: int, starts: list["Vector"], body: Callable[[Any, list], list]
    ) -> list["Vector"]:
        """`body(index, carried)` for each index in `range(0, stop, step)`, which is not empty."""
        if stop == step:
            return body(0, starts)
        head, after = self.name(), self.name()
        (index, *carried), close = self.phis([self.constant(0, np.dtype("int64")), *starts], head)
        ends = body(index.name, carried)
        following = self.value(f"add nuw nsw i64 {index.name}, {step}", index.dtype, 1)
        more = self.do(f"icmp ne i64 {following.name}, {stop}")
        close([following, *ends])
        self.start(after, f"br i1 {more}, label %{head}, label %{after}")
        return ends


def _binary(floating: str, signed: str, unsigned: str = "") -> Callable[["Vector", Any], "Vector"]:
    def method(self: "Vector", other: Any) -> "Vector":
        a, b = self.matched(other)
        name = {"f": floating, "i": signed}.get(a.dtype.kind, unsigned or signed)
        dtype = BOOL if "cmp" in name else a.dtype
        return a.function.value(f"{name} {a}, {b.name}", dtype, a.count)

    return method


@dataclass(slots=True, eq=False)
class Vector:
    """Numbers in registers. A single number also stands for a vector that is full of it."""

    function: Function
    name: str
    dtype: np.dtype
    count: int

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.count)

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.count)} {self.name}"

    def like(self, value: Any) -> "Vector":
        return value if isinstance(value, Vector) else self.function.constant(value, self.dtype)

    def matched(self, *others: Any) -> list["Vector"]:
        vectors = [self, *map(self.like, others)]
        count = max([x.count for x in vectors])
        return [x.widened(count) for x in vectors]

    def widened(self, count: int) -> "Vector":
        return self if count == self.count else self.shuffled((0,) * count)

    def shuffled(self, picks: tuple[int, ...], other: "Vector | None" = None) -> "Vector":
        """The lanes `picks`, counted through this vector and then `other`. -1 is for any value."""
        function, dtype, count = self.function, self.dtype, len(picks)
        in_place = all(x in (i, -1) and x < self.count for i, x in enumerate(picks))
        if in_place and width(count) == width(self.count):
            return Vector(function, self.name, dtype, count)
        if self.count == 1:
            if other is None and self.name[0] != "%":
                return Vector(function, f"splat ({self})", dtype, count)
            wide = Vector(function, "poison", dtype, max(count, 2)).blended([0], self)
            return (wide if other is None else wide.blended([1], other)).shuffled(picks)
        if count == 1:
            source = other if other is not None and picks[0] >= self.count else self
            return function.value(f"extractelement {source}, i32 {picks[0] % self.count}", dtype, 1)
        second = other or f"{self.type} poison"
        return function.value(
            f"shufflevector {self}, {second}, {_mask(picks, self.count)}", dtype, count
        )

    def blended(self, places: Sequence[int], new: "Vector") -> "Vector":
        """This vector with the lanes of `new` at `places`."""
        if self.count == 1:
            return new
        if len(places) == 1:
            text = f"insertelement {self}, {new}, i32 {places[0]}"
            return self.function.value(text, self.dtype, self.count)
        source = {place: i % new.count for i, place in enumerate(places)}
        spread = new.shuffled(tuple(source.get(i, -1) for i in range(self.count)))
        return self.shuffled(
            tuple(i + self.count * (i in source) for i in range(self.count)), spread
        )

    def cast(self, instruction: str, dtype: np.dtype) -> "Vector":
        target = type_name(dtype, self.count)
        if target == self.type:
            return Vector(self.function, self.name, dtype, self.count)
        return self.function.value(f"{instruction} {self} to {target}", dtype, self.count)

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        vectors = self.matched(*others)
        first = vectors[0]
        name = f"llvm.{name}.{suffix(first.dtype, first.count)}"
        text = self.function.call(name, first.type, *map(str, vectors))
        return self.function.value(text, first.dtype, first.count)

    def where(self, yes: Any, no: Any) -> "Vector":
        """At least one of the two choices is a `Vector`."""
        model = yes if isinstance(yes, Vector) else no
        a, b, mask = model.like(yes).matched(no, self if self.count > 1 else model)
        mask = mask if self.count > 1 else self
        return self.function.value(f"select {mask}, {a}, {b}", a.dtype, a.count)

    # "contract" allows a fused multiply-add, as XLA does.
    __add__ = _binary("fadd contract", "add")
    __sub__ = _binary("fsub contract", "sub")
    __mul__ = _binary("fmul contract", "mul")
    __truediv__ = _binary("fdiv", "sdiv", "udiv")
    __mod__ = _binary("frem", "srem", "urem")
    __and__, __or__, __xor__ = (_binary("", x) for x in ("and", "or", "xor"))
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__ = _binary("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _binary("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")
