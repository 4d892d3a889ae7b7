"""The operations that act on each entry, with XLA's results at the edges of their domains."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from neuralode.native.graph import BOOL
from neuralode.native.writing import elementary
from neuralode.native.writing.assembly import Vector, suffix, type_name
from neuralode.native.writing.elementary import as_signed, c_function


def evaluate(kind: str, dtype: np.dtype, *operands: Vector) -> Vector:
    if kind == "convert":
        return _convert(operands[0], dtype)
    if kind == "bitcast":
        return operands[0].cast("bitcast", dtype)
    if dtype == BOOL and kind in LOGICAL:
        kind = LOGICAL[kind]
    return OPERATIONS[kind](*operands)


def _convert(x: Vector, dtype: np.dtype) -> Vector:
    if dtype == BOOL:
        return x.differs(0)
    wider, signed = dtype.itemsize >= x.dtype.itemsize, x.dtype.kind == "i"
    if x.dtype.kind != "f":
        resize = ("sext" if signed else "zext") if wider else "trunc"
        return x.cast(("sitofp" if signed else "uitofp") if dtype.kind == "f" else resize, dtype)
    if dtype.kind == "f":
        return x.cast("fpext" if wider else "fptrunc", dtype)
    name = "llvm.fptosi.sat" if dtype.kind == "i" else "llvm.fptoui.sat"
    name += f".{suffix(dtype, x.count)}.{suffix(x.dtype, x.count)}"
    text = x.function.call(name, type_name(dtype, x.count), str(x))
    return x.function.value(text, dtype, x.count)


def _extreme(beats: Callable[[Vector, Vector], Vector], a: Vector, b: Vector) -> Vector:
    """NaN if either is. The first choice alone already passes on a NaN in `a`."""
    best = beats(b, a).where(b, a)
    return b.differs(b).where(b, best) if a.dtype.kind == "f" else best


def _divide(a: Vector, b: Vector, remainder: bool = False) -> Vector:
    divide = operator.mod if remainder else operator.truediv
    if a.dtype.kind == "f":
        return divide(a, b)
    a, b = (x.function.value(f"freeze {x}", x.dtype, x.count) for x in (a, b))  # spare lanes too
    traps = by_zero = b.equals(0)
    if a.dtype.kind == "i":
        traps |= a.equals(np.iinfo(a.dtype).min) & b.equals(-1)
    return by_zero.where(a if remainder else -1, divide(a, traps.where(1, b)))


def _shift(kind: str, x: Vector, by: Vector) -> Vector:
    bits, unsigned = 8 * x.dtype.itemsize, np.dtype(f"u{x.dtype.itemsize}")
    within = by.cast("", unsigned) < bits
    if kind == "arithmetic":
        return (as_signed(x) >> as_signed(within.where(by, bits - 1))).cast("", x.dtype)
    shifted = x << by if kind == "left" else x.cast("", unsigned) >> by
    return within.where(shifted.cast("", x.dtype), 0)


def _negate(x: Vector) -> Vector:
    return x.function.value(f"fneg {x}", x.dtype, x.count) if x.dtype.kind == "f" else x * -1


def _abs(x: Vector) -> Vector:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).where(x * -1, x)


def _total_order(x: Vector) -> Vector:
    """Integers that are in the order of the floats."""
    bits = as_signed(x)
    return (bits < 0).where(bits ^ np.iinfo(bits.dtype).max, bits)


def _next_after(x: Vector, to: Vector) -> Vector:
    bits, sign = as_signed(x), np.iinfo(f"i{x.dtype.itemsize}").min
    size, other_size = bits & ~sign, as_signed(to) & ~sign
    inwards = (size > other_size) | ((bits ^ as_signed(to)) < 0)
    stepped = size.equals(0).where(as_signed(to) & sign | 1, inwards.where(bits - 1, bits + 1))
    same = bits.equals(as_signed(to)) | (size | other_size).equals(0)
    result = same.where(to, stepped.cast("bitcast", x.dtype))
    return (x.differs(x) | to.differs(to)).where(np.nan, result)


def _power(x: Vector, y: Vector) -> Vector:
    if x.dtype.kind == "f":
        return elementary.power(x, y)
    result, square = x.like(1), x
    for bit in range(6):  # any higher power overflows
        result, square = (y & 1 << bit).differs(0).where(result * square, result), square * square
    return ((y < 0) & _abs(x).differs(1)).where(0, result)


LOGICAL = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "popcnt": "ctpop"}
INTRINSICS |= {"round_nearest_even": "roundeven", "round_nearest_afz": "round"}
FROM_C = "tan asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc cbrt"

OPERATIONS: dict[str, Callable[..., Vector]] = {
    **{name: operator.methodcaller("intrinsic", llvm) for name, llvm in INTRINSICS.items()},
    **{name: functools.partial(c_function, name) for name in FROM_C.split()},
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge},
    **{"EQ": Vector.equals, "NE": Vector.differs, "select": Vector.where},
    **{"divide": _divide, "negate": _negate, "abs": _abs, "power": _power},
    **{"total_order": _total_order, "next_after": _next_after, "convert": _convert},
    "remainder": functools.partial(_divide, remainder=True),
    "maximum": functools.partial(_extreme, operator.gt),
    "minimum": functools.partial(_extreme, operator.lt),
    "shift_left": functools.partial(_shift, "left"),
    "shift_right_logical": functools.partial(_shift, "logical"),
    "shift_right_arithmetic": functools.partial(_shift, "arithmetic"),
    "copy": lambda x: x,
    "fma": lambda a, b, c: a.intrinsic("fma", b, c),
    "not": lambda x: x ^ -1,
    "square": lambda x: x * x,
    "sign": lambda x: (x > 0).where(1, (x < 0).where(-1, x)),
    "is_finite": lambda x: _abs(x) < np.inf,
    "rsqrt": lambda x: x.like(1) / x.intrinsic("sqrt"),
    "logistic": lambda x: x.like(1) / (elementary.exp(_negate(x)) + 1),
    "exponential": elementary.exp,
    "exponential_minus_one": elementary.expm1,
    "log": elementary.log,
    "log_plus_one": elementary.log1p,
    "tanh": elementary.tanh,
    "sine": elementary.sine,
    "cosine": functools.partial(elementary.sine, name="cos"),
}
