"""Elementary functions of whole vectors, good to a few units in the last place.

Each reduces its argument to a short interval, where a Taylor series converges quickly.
"""

import math
from collections.abc import Sequence

import numpy as np

from neuralode.native.writing.assembly import Vector, width

DOUBLE = np.dtype("float64")
# ln 2 in two parts. The first has so few bits that its multiples are exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058e-4
PI_HIGH = round(math.pi * 2**28) / 2**28
FEWEST_LANES = 4  # for fewer, the C library is as quick


def c_function(name: str, *operands: Vector) -> Vector:
    """The C library's function, called for one lane after another."""
    operands = tuple(operands[0].matched(*operands[1:]))
    result = first = operands[0]
    name += "" if first.dtype == DOUBLE else "f"
    for lane in range(first.count):
        numbers = [x.shuffled((lane,)) for x in operands]
        text = first.function.call(name, numbers[0].type, *map(str, numbers))
        result = result.blended([lane], first.function.value(text, first.dtype, 1))
    return result


def as_signed(x: Vector) -> Vector:
    return x.cast("bitcast", np.dtype(f"i{x.dtype.itemsize}"))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _clipped(x: Vector, bound: float) -> Vector:
    x = (x > bound).where(bound, x)
    return (x < -bound).where(-bound, x)


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """The integer n and the small q with exp(x) = 2**n * (1 + q)."""
    rounder = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)  # a sum with it has no fraction
    shifted = x * (1 / math.log(2)) + rounder
    n = shifted - rounder
    return as_signed(shifted) - as_signed(rounder), _small_expm1(x - n * LN2_HIGH - n * LN2_LOW)


def _small_expm1(r: Vector) -> Vector:
    series = [1 / math.factorial(k) for k in range(2, 14 if r.dtype == DOUBLE else 8)]
    return r * r * _polynomial(r, series) + r


def _two_to(n: Vector, dtype: np.dtype) -> Vector:
    limits = np.finfo(dtype)
    return ((n + (limits.maxexp - 1)) << limits.nmant).cast("bitcast", dtype)


def exp(x: Vector) -> Vector:
    if x.count == 1:
        return c_function("exp", x)
    n, q = _split_exp(_clipped(x, 0.9 * np.finfo(x.dtype).maxexp))
    half = n >> 1  # 2**n itself may be out of range
    return (q + 1) * _two_to(half, x.dtype) * _two_to(n - half, x.dtype)


def expm1(x: Vector) -> Vector:
    n, q = _split_exp(_clipped(x, 40))
    scale = _two_to(n, x.dtype)
    return (x > 40).where(exp(x), scale * q + (scale - 1))


def tanh(x: Vector) -> Vector:
    """Near one it must round correctly: 1 - tanh**2 would turn any error into noise in a gradient,
    which error control then chases with tiny steps. So there it is one less a small part."""
    size = x.intrinsic("fabs")
    size, limits = (size > 20).where(20, size), np.finfo(x.dtype)
    rounder = 1.5 * 2.0**limits.nmant + limits.maxexp - 1  # leaves the exponent of 2**n behind
    shifted = size * (2 / math.log(2)) + rounder
    scale = (as_signed(shifted) << limits.nmant).cast("bitcast", x.dtype)
    grown = scale * _small_expm1((size + size) - (shifted - rounder) * math.log(2)) + (scale - 1)
    flat = size > 1
    part = flat.where(2, grown) / (grown + 2)
    return flat.where(x.like(1) - part, part).intrinsic("copysign", x)


def sine(x: Vector, name: str = "sin") -> Vector:
    """Or the cosine. Both are a sine of what is left after the nearest zero is taken off."""
    if x.count < FEWEST_LANES:
        return c_function(name, x)
    wide, rounder = x.cast("fpext", DOUBLE), 1.5 * 2.0**52
    shifted = (wide * (1 / math.pi) + 0.5 if name == "cos" else wide * (1 / math.pi)) + rounder
    n = shifted - rounder - 0.5 if name == "cos" else shifted - rounder
    r = wide - n * PI_HIGH - n * (math.pi - PI_HIGH) - n * math.sin(math.pi)
    r = (as_signed(r) ^ as_signed(shifted) << 63).cast("bitcast", DOUBLE).cast("fptrunc", x.dtype)
    series = [
        (-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11 if x.dtype == DOUBLE else 7)
    ]
    near = _clipped(r * r * r * _polynomial(r * r, series) + r, 1)

    return _unless(x.intrinsic("fabs") > 1e6, near, name, x)  # the reduction is exact only so far


def power(x: Vector, y: Vector) -> Vector:
    """exp(y log x) loses digits, which only single precision can make up for."""
    x, y = x.matched(y)
    if x.dtype == DOUBLE or x.count < 2 * FEWEST_LANES:
        return c_function("pow", x, y)
    result = exp(log(x.cast("fpext", DOUBLE)) * y.cast("fpext", DOUBLE)).cast("fptrunc", x.dtype)
    return _unless(result.differs(result) | (as_signed(x) < 0), result, "pow", x, y)


def _unless(rare: Vector, usual: Vector, name: str, *operands: Vector) -> Vector:
    """`usual`, except that the `rare` lanes are left to the C library."""
    function, lanes = usual.function, (*range(rare.count), *[0] * (width(rare.count) - rare.count))
    flags = function.pure(f"bitcast {rare.shuffled(lanes)} to i{len(lanes)}")
    any_rare = function.pure(f"icmp ne i{len(lanes)} {flags}, 0")
    before, slow, after = function.label, function.name(), function.name()
    function.start(slow, f"br i1 {any_rare}, label %{slow}, label %{after}")
    exact = rare.where(operands[0].intrinsic(name, *operands[1:]), usual)
    function.start(after)
    text = f"phi {usual.type} [{usual.name}, %{before}], [{exact.name}, %{slow}]"
    return function.value(text, usual.dtype, usual.count)


def log(x: Vector) -> Vector:
    """With x = 2**n * m and m near one, log(m) = 2 atanh((m - 1) / (m + 1))."""
    if x.count == 1:
        return c_function("log", x)
    bits = np.finfo(x.dtype).nmant
    n = (as_signed(x) - as_signed(x.like(0.5**0.5))) >> bits
    f = (as_signed(x) - (n << bits)).cast("bitcast", x.dtype) - 1
    n = n.cast("trunc", np.dtype("int32")).cast("sitofp", x.dtype)
    s = f / (f + 2)
    series = [2 / k for k in range(3, 23 if x.dtype == DOUBLE else 11, 2)]
    near_one = f - s * (f - s * s * _polynomial(s * s, series))
    result = (x < np.inf).where(n * LN2_HIGH + (n * LN2_LOW + near_one), x)
    return (x > 0).where(result, x.equals(0).where(-np.inf, x.like(np.nan)))


def log1p(x: Vector) -> Vector:
    """The quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    exact = rounded.equals(1) | x.equals(np.inf)
    return exact.where(x, log(rounded) * (x / (rounded - 1)))
