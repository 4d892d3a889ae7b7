"""Whether a problem is faster as machine code, and in how many tiles.

The figures are fitted to the benchmarks. Only shapes decide, never the number of cores or a
timing, so that a run gives the same bits each time.
"""

import math
from typing import Any

import jax
from jax.extend.core import Jaxpr, subjaxprs

from neuralode.core.problem import Problem
from neuralode.transforms.tiles import Tiles

MOST_TILES = 64
FEWEST_SAMPLES = 16  # in a tile: they fill a vector
# A tile runs on one core. Beyond this work in one evaluation, XLA's threads win within a product.
MOST_FLOPS = 32e6
ENTRY_FLOPS = 4  # what an operation on one entry costs, against those of a product
CONVOLUTION_WEIGHT = 1 / 8  # XLA is that much slower at them
MOST_PARAMETER_BYTES = 2**20  # so that they stay in a core's cache


def tiles_for(problem: Problem) -> Tiles | None:
    shape = problem.batch.shape
    if not shape or not min(shape):
        return None
    level = shape.index(max(shape))
    count = min(math.prod(shape) // FEWEST_SAMPLES, shape[level], MOST_TILES)
    if count < 2:
        return None
    return Tiles(problem.batch, level, math.ceil(shape[level] / math.ceil(shape[level] / count)))


def native_is_faster(tile: Problem) -> bool:
    """`tile` may hold just the types of its arrays."""
    slope = jax.make_jaxpr(Problem.slope)(tile, tile.origin, tile.y0)
    flops, largest = _work(slope.jaxpr)
    return flops <= MOST_FLOPS and largest <= MOST_PARAMETER_BYTES


def _work(jaxpr: Jaxpr) -> tuple[float, int]:
    """The flops, and the bytes of the larger operands of all products."""
    parts = [_work(inner) for inner in subjaxprs(jaxpr)]
    for equation in jaxpr.eqns:
        inputs: list[Any] = [x.aval for x in equation.invars]
        entries = sum(getattr(x.aval, "size", 0) for x in equation.outvars)
        if equation.primitive.name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            terms = math.prod(inputs[0].shape[axis] for axis in summed)
            parts.append((2 * entries * terms, max(x.size * x.dtype.itemsize for x in inputs)))
        elif equation.primitive.name == "conv_general_dilated":
            channels = inputs[1].shape[equation.params["dimension_numbers"].rhs_spec[0]]
            parts.append((2 * entries * inputs[1].size / channels * CONVOLUTION_WEIGHT, 0))
        else:
            parts.append((ENTRY_FLOPS * entries, 0))
    return sum(x[0] for x in parts), sum(x[1] for x in parts)
