"""The program as a graph of a few kinds of operation.

Building it also simplifies it: constants fold, equal operations are made once, and an operation
leaves every loop in which its operands do not change.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from neuralode.native.machine import MOST_IN_REGISTERS
from neuralode.native.views import Array, Shape, View, layout, stored

BOOL, INDEX = np.dtype(bool), np.dtype("int32")
MOST_FOLDED = 1024
COMPARISONS: dict[str, Callable[..., Any]] = {"EQ": np.equal, "NE": np.not_equal}
COMPARISONS |= {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal}
FOLDS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **{"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "negate": np.negative},
    **{"maximum": np.maximum, "minimum": np.minimum, "select": np.where},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
}

# A scalar function as a tree: the number of an argument, a constant, or (kind, dtype, *operands).
Formula = Any
Combine = Callable[[list[View]], list[View]]


class Unsupported(Exception):
    """The program holds something that the compiler cannot translate."""


@dataclass(eq=False)
class Scope:
    """The whole program, a branch, or a loop's test or body."""

    repeats: bool = False  # true of the scope around a loop's test and body, which has no ops
    is_open: bool = True
    ops: list["Op"] = field(default_factory=list)
    results: list[View] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Op:
    """`kind` is "reduce", "dot", "update", "while", "case", "call", or acts entry by entry."""

    kind: str
    shape: Shape  # what it iterates over
    operands: tuple[View, ...]
    results: tuple[Array, ...]
    detail: Any = None
    scopes: tuple[Scope, ...] = ()
    always_runs: bool = False  # of a loop: that its first test is known to pass


@dataclass(eq=False)
class Routine:
    """A function of arrays that is compiled by itself."""

    arguments: list[Array]
    scope: Scope


class Graph:
    def __init__(self) -> None:
        self.path = [Scope()]
        self._known: dict[Hashable, tuple[Scope, Op]] = {}
        self._constants: dict[Hashable, Array] = {}

    def constant(self, values: Any, dtype: np.dtype | None = None) -> View:
        values = np.asarray(values, dtype)
        flat = values.ravel()
        array = Array(flat.dtype, flat.size, constant=flat)
        return stored(self._constants.setdefault((flat.dtype, flat.tobytes()), array), values.shape)

    def iota(self, shape: Shape, axis: int, dtype: np.dtype = INDEX) -> View:
        return self.constant(np.arange(shape[axis]).astype(dtype)).spread(shape, [axis])

    def apply(self, kind: str, *operands: View, dtype: np.dtype | None = None) -> View:
        """An operation on each entry. Scalars broadcast. "gather" reads its first operand at as
        many places further on in storage as the second says."""
        dtype = dtype or (BOOL if kind in COMPARISONS else operands[-1].dtype)
        shape = max((x.shape for x in operands), key=len)
        operands = tuple([x if x.shape == shape else x.spread(shape) for x in operands])
        if kind == "convert" and dtype == operands[0].dtype:
            return operands[0]
        if kind == "select" and (choice := scalar(operands[0])) is not None:
            return operands[1 if choice else 2]
        if kind == "gather" and (shift := scalar(operands[1])) is not None:
            return operands[0]._replace(offset=operands[0].offset + int(shift))
        if kind in ("and", "or") and dtype == BOOL and (first := scalar(operands[0])) is not None:
            return operands[int(first == (kind == "and"))]
        if kind == "multiply" and scalar(operands[1]) == 1:
            return operands[0]
        strides = zip(*(x.strides for x in operands))
        axes = layout(shape, (axis for axis, column in enumerate(strides) if any(column)))
        operands = tuple([x.along(axes) for x in operands])
        inner = operands[0].shape
        if inner and math.prod(inner) <= MOST_IN_REGISTERS and kind != "gather":
            operands = tuple(map(self._in_registers, operands))
        array = self._folded(kind, operands, dtype) or self.add(kind, inner, operands, inner, dtype)
        return stored(array, shape, axes)

    def _in_registers(self, x: View) -> View:
        """Scattered entries of a large array are collected once, however often they are used."""
        scattered = x.array.size > MOST_IN_REGISTERS and x.strides[-1] not in (0, 1)
        return self.copy(x, range(len(x.shape))) if scattered and x.array.constant is None else x

    def _folded(self, kind: str, operands: tuple[View, ...], dtype: np.dtype) -> Array | None:
        if any(x.array.constant is None for x in operands) or operands[0].size > MOST_FOLDED:
            return None
        values = [x.values() for x in operands]
        with np.errstate(all="ignore"):
            if kind == "convert" and (dtype.kind == "f" or operands[0].dtype.kind != "f"):
                return self.constant(np.asarray(values[0]).astype(dtype)).array
            return self.constant(FOLDS[kind](*values), dtype).array if kind in FOLDS else None

    def copy(self, x: View, axes: Sequence[int]) -> View:
        """The same values, stored with `axes` in that order."""
        axes = [axis for axis in axes if x.shape[axis] > 1]
        source = x.along(axes)
        if source.is_whole:
            return x
        array = self.add("copy", source.shape, (source,), source.shape, x.dtype)
        return stored(array, x.shape, axes)

    def reshape(self, x: View, shape: Shape) -> View:
        return x.reshaped(shape) or stored(self.copy(x, range(len(x.shape))).array, shape)

    def reduce(
        self, operands: list[View], starts: list[View], axes: Sequence[int], combine: Combine
    ) -> list[View]:
        """`combine` is associative and commutative, and the scalars `starts` are its identity."""
        shape = operands[0].shape
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        result_shape = operands[0].along(kept).shape
        if not operands[0].size:
            return [x.spread(result_shape) for x in starts]
        order = layout(shape)
        reduced = tuple(place for place, axis in enumerate(order) if axis in axes)
        if not reduced:
            return combine([*starts, *(x.along(kept) for x in operands)])
        inner = operands[0].along(order).shape
        views = (*(x.along(order) for x in operands), *(x.spread(inner) for x in starts))
        detail = reduced, self._formulas(combine, [x.dtype for x in operands] * 2)
        types = tuple((x.dtype, math.prod(result_shape)) for x in operands)
        op = self._add("reduce", inner, views, types, detail)
        remaining = [kept.index(axis) for axis in order if axis in kept]
        return [stored(array, result_shape, remaining) for array in op.results]

    def update(
        self,
        target: View,
        values: View,
        place: Callable[[View], tuple[View, View]],
        valid: View | None = None,
        combine: Combine | None = None,
    ) -> View:
        """`target`, with `values` written into it wherever `valid` holds.

        `place(result)` gives the view of the result to write, and a further shift of each entry.
        """
        if not values.size:
            return target
        axes, order = layout(target.shape), layout(values.shape)
        window, shift = place(stored(target.array, target.shape, axes))
        valid = self.constant(True) if valid is None else valid
        shift, valid = (x if x.shape else x.spread(values.shape) for x in (shift, valid))
        window, *views = (x.along(order) for x in (window, values, shift, valid))
        formula = combine and self._formulas(combine, [target.dtype] * 2)[0]
        detail = window.strides, window.offset, formula
        operands = (target.along(axes), *views)
        array = self.add("update", window.shape, operands, target.shape, target.dtype, detail)
        return stored(array, target.shape, axes)

    def loop(self, starts: list[View], test: Combine, body: Combine) -> list[View]:
        def fresh() -> list[View]:
            arrays = [Array(x.dtype, x.size, len(self.path) - 1) for x in starts]
            return [stored(a, x.shape, layout(x.shape)) for a, x in zip(arrays, starts)]

        always_runs = bool(scalar(test(starts)[0]))
        with self._inside(Scope(repeats=True)):
            carried = fresh()
            scopes = self._scope(lambda: test(carried)), self._scope(lambda: body(carried))
        results, operands = fresh(), tuple(x.along(layout(x.shape)) for x in starts)
        arrays, inside = (tuple(x.array for x in views) for views in (results, carried))
        self.path[-1].ops.append(Op("while", (), operands, arrays, inside, scopes, always_runs))
        return results

    def branch(self, index: View, branches: list[Callable[[], list[View]]]) -> list[View]:
        """An index out of range picks the last branch."""
        examples: list[View] = []

        def remembered(branch: Callable[[], list[View]]) -> list[View]:
            examples[:] = branch()
            return examples

        scopes = tuple(self._scope(lambda x=x: remembered(x)) for x in branches)  # type: ignore[misc]
        arrays = tuple(Array(x.dtype, x.size, len(self.path) - 1) for x in examples)
        self.path[-1].ops.append(Op("case", (), (index,), arrays, None, scopes))
        return [stored(a, x.shape, layout(x.shape)) for a, x in zip(arrays, examples)]

    def call(self, routine: Routine, operands: Sequence[View], shapes: list[Shape]) -> list[View]:
        """Arguments and results are stored in the order that `layout` gives."""
        whole = tuple(self.copy(x, layout(x.shape)).along(layout(x.shape)) for x in operands)
        types = tuple((x.dtype, x.size) for x in routine.scope.results)
        op = self._add("call", (), whole, types, routine)
        return [stored(array, shape, layout(shape)) for array, shape in zip(op.results, shapes)]

    def _scope(self, build: Callable[[], list[View]]) -> Scope:
        with self._inside(Scope()) as scope:
            scope.results = [x.along(layout(x.shape)) for x in build()]
        return scope

    @contextlib.contextmanager
    def _inside(self, scope: Scope) -> Iterator[Scope]:
        self.path.append(scope)
        yield scope
        self.path.pop().is_open = False

    def depth_for(self, *operands: View) -> int:
        """Outside as many loops as possible, but inside any branch that is not in one of those."""
        depth = max(x.array.depth for x in operands)
        while depth + 1 < len(self.path) and not self.path[depth + 1].repeats:
            depth += 1
        return depth

    def add(
        self,
        kind: str,
        shape: Shape,
        operands: tuple[View, ...],
        result_shape: Shape,
        dtype: np.dtype,
        detail: Hashable = None,
    ) -> Array:
        types = ((dtype, math.prod(result_shape)),)
        return self._add(kind, shape, operands, types, detail).results[0]

    def _add(
        self, kind: str, shape: Shape, operands: tuple[View, ...], types: tuple, detail: Hashable
    ) -> Op:
        key = kind, operands, types, detail
        known = self._known.get(key)
        if known and known[0].is_open:
            return known[1]
        depth = self.depth_for(*operands)
        op = Op(
            kind,
            shape,
            operands,
            tuple([Array(dtype, size, depth) for dtype, size in types]),
            detail,
        )
        self.path[depth].ops.append(op)
        self._known[key] = self.path[depth], op
        return op

    def _formulas(self, combine: Combine, dtypes: list[np.dtype]) -> tuple[Formula, ...]:
        with self._inside(Scope(repeats=True)), self._inside(Scope()) as scope:
            arguments = [Array(dtype, 1, len(self.path) - 1) for dtype in dtypes]
            results = combine([stored(x, ()) for x in arguments])
        trees: dict[Array, Formula] = {array: i for i, array in enumerate(arguments)}

        def tree(x: View) -> Formula:
            if x.array not in trees and x.array.constant is None:
                raise Unsupported("a reduction or scatter whose function reads other arrays")
            return trees.get(x.array, x)

        for op in scope.ops:
            if op.shape or op.detail or op.scopes or op.kind == "gather":
                raise Unsupported("a reduction or scatter whose function is not plain arithmetic")
            trees[op.results[0]] = (op.kind, op.results[0].dtype, *map(tree, op.operands))
        return tuple(map(tree, results))


def scalar(x: View) -> Any:
    """The value of a constant that is the same everywhere, or else None."""
    flat = x.array.constant
    return None if flat is None or not flat.size or any(x.strides) else flat[x.offset]
