"""Counting the arithmetic in a function."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from neuralode.internals.jaxprs import all_equations


class Arithmetic(NamedTuple):
    product_flops: float
    convolution_flops: float
    other_entries: int  # of the results of all other operations
    matrix_bytes: int  # of the larger operand of each product


def count_work(function: Callable[..., Any], *arguments: Any) -> Arithmetic:
    products = convolutions = others = matrix_bytes = 0
    for equation in all_equations(jax.make_jaxpr(function)(*arguments).jaxpr):
        inputs: list[Any] = [x.aval for x in equation.invars]
        entries = sum(getattr(x.aval, "size", 0) for x in equation.outvars)
        if equation.primitive.name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            products += 2 * entries * math.prod(inputs[0].shape[axis] for axis in summed)
            matrix_bytes += max(x.size * x.dtype.itemsize for x in inputs)
        elif equation.primitive.name == "conv_general_dilated":
            channels = inputs[1].shape[equation.params["dimension_numbers"].rhs_spec[0]]
            convolutions += 2 * entries * inputs[1].size / channels
        else:
            others += entries
    return Arithmetic(products, convolutions, others, matrix_bytes)
