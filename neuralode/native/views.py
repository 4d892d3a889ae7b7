"""Arrays, and strided views of them. Moving data about changes a view and costs no code."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]

SHORT_AXIS = 8


@dataclass(eq=False, slots=True)
class Array:
    """The flat storage of one value."""

    dtype: np.dtype
    size: int
    depth: int = 0  # of the scope that defines it
    constant: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class View(NamedTuple):
    array: Array
    shape: Shape
    strides: Shape  # in elements; zero on an axis of length one
    offset: int = 0

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its array, in the order of storage."""
        return self.size == self.array.size and self == stored(self.array, self.shape)

    def values(self) -> np.ndarray | None:
        """The entries, if they are known before the program runs."""
        flat = self.array.constant
        if flat is None:
            return None
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, strides)

    def along(self, axes: Sequence[int]) -> "View":
        """Just `axes`, in that order. The other axes stay at index zero."""
        array, shape, strides, offset = self
        return View(
            array, tuple([shape[i] for i in axes]), tuple([strides[i] for i in axes]), offset
        )

    def spread(self, shape: Shape, axes: Iterable[int] = ()) -> "View":
        """Broadcast to `shape`, with this view's axes at the places `axes`. Windows overlap where
        several axes are given one place."""
        strides = [0] * len(shape)
        for axis, stride in zip(axes, self.strides):
            strides[axis] += stride if shape[axis] > 1 else 0
        return View(self.array, shape, tuple(strides), self.offset)

    def sliced(self, starts: Sequence[int], shape: Shape, steps: Sequence[int] = ()) -> "View":
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides))
        steps = steps or (1,) * len(shape)
        strides = (a * b * (n > 1) for a, b, n in zip(self.strides, steps, shape))
        return View(self.array, shape, tuple(strides), offset)

    def at(self, axis: int, index: int) -> "View":
        rest = self.along([other for other in range(len(self.shape)) if other != axis])
        return rest._replace(offset=self.offset + index * self.strides[axis])

    def reshaped(self, shape: Shape) -> "View | None":
        """None if strides cannot express it."""
        old = [(n, stride) for n, stride in zip(self.shape, self.strides) if n > 1]
        strides, length, stride = [], 1, 0
        for n in reversed(shape):
            while length % n:
                outer, outer_stride = old.pop()
                if length > 1 and outer_stride != length * stride:
                    return None
                length, stride = length * outer, stride if length > 1 else outer_stride
            strides.append(stride * (n > 1))
            length, stride = length // n, stride * n
        return View(self.array, shape, tuple(strides[::-1]), self.offset)


def stored(array: Array, shape: Shape, axes: Sequence[int] | None = None) -> View:
    """A view of an array that holds `axes` of `shape`, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if axes is None else axes):
        strides[axis] = stride if shape[axis] > 1 else 0
        stride *= shape[axis]
    return View(array, shape, tuple(strides))


def layout(shape: Shape, axes: Iterable[int] | None = None) -> list[int]:
    """The order in which to store `axes`. A short last axis could not fill a vector, so it changes
    places with a longer one. Arrays of one shape get one order, and so meet without transposes."""
    order = [axis for axis in (range(len(shape)) if axes is None else axes) if shape[axis] > 1]
    for place in reversed(range(len(order))):
        if shape[order[place]] >= SHORT_AXIS:
            order.append(order.pop(place))
            break
    return order
