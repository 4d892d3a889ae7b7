"""Matrix products and convolutions. Both are sums of products of two views of one shape."""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np

from neuralode.native.graph import Combine, Graph, Unsupported
from neuralode.native.translating.indexing import Window, reverse
from neuralode.native.translating.parsing import Instruction
from neuralode.native.views import SHORT_AXIS, View, layout, stored

FEW_TERMS = 4


def adder(graph: Graph) -> Combine:
    return lambda pair: [graph.apply("add", *pair)]


def total(graph: Graph, x: View, axes: Sequence[int]) -> View:
    zero = graph.constant(0, x.dtype)
    return graph.reduce([x], [zero], axes, adder(graph))[0]


def contract(graph: Graph, a: View, b: View, kept: int) -> View:
    """The sum of `a * b` over all but the first `kept` axes."""
    shape = a.shape[:kept]
    summed = [axis for axis in range(kept, len(a.shape)) if a.shape[axis] != 1]
    if 0 < math.prod(a.shape[kept:]) <= FEW_TERMS:  # written out, these fuse with what follows
        starts = [(0,) * kept + index for index in np.ndindex(a.shape[kept:])]
        pairs = ([x.sliced(at, a.shape).along(range(kept)) for x in (a, b)] for at in starts)
        terms = [graph.apply("multiply", *pair) for pair in pairs]
        return functools.reduce(functools.partial(graph.apply, "add"), terms)

    order = layout(shape)
    if order and a.size and a.dtype.kind == "f" and shape[order[-1]] >= SHORT_AXIS:
        column = order[-1]
        a, b = (b, a) if a.strides[column] else (a, b)
        rows = math.prod(shape[axis] for axis in order if not b.strides[axis])
        hoisted = graph.depth_for(b) < graph.depth_for(a)
        if not a.strides[column] and (b.strides[column] == 1 or hoisted or rows >= SHORT_AXIS):
            b = _contiguous(graph, b, column)
            views = a.along(order + summed), b.along(order + summed)
            array = graph.add("dot", views[0].shape, views, shape, a.dtype, len(order))
            return stored(array, shape, order)
    if a.size and layout(a.shape)[-1] in summed:
        a, b = (_contiguous(graph, x, layout(a.shape)[-1]) for x in (a, b))
    return total(graph, graph.apply("multiply", a, b), summed)


def _contiguous(graph: Graph, x: View, axis: int) -> View:
    if x.strides[axis] in (0, 1):
        return x
    others = [other for other, stride in enumerate(x.strides) if stride and other != axis]
    return graph.copy(x, [*others, axis])


def dot_operands(graph: Graph, op: Instruction, a: View, b: View) -> list[View]:
    """Both operands, broadcast to the result's axes and then the summed ones."""
    shape, dtype = op.types[0]
    operands, free = [], len(op.attributes.get("lhs_batching_dimensions", []))
    for side, x in (("lhs", a), ("rhs", b)):
        batch, summed = (
            op.attributes.get(f"{side}_{kind}_dimensions", [])
            for kind in ("batching", "contracting")
        )
        own = [axis for axis in range(len(x.shape)) if axis not in batch + summed]
        joint = shape + x.along(summed).shape
        places = [*range(len(batch)), *range(free, free + len(own)), *range(len(shape), len(joint))]
        x = graph.apply("convert", x, dtype=dtype)
        operands.append(x.along(batch + own + summed).spread(joint, places))
        free += len(own)
    return operands


def convolve(graph: Graph, op: Instruction, image: View, kernel: View) -> View:
    (shape, dtype), get = op.types[0], op.attributes.get
    labels = [x.split(", ") for x in re.findall(r"\[(.*?)\]", op.attributes["dimension_numbers"])]
    if get("feature_group_count", 1) > 1 or get("batch_group_count", 1) > 1 or len(labels) != 3:
        raise Unsupported("a convolution in groups")
    rank = len(shape) - 2
    space, ones = [str(i) for i in range(rank)], (1,) * rank
    image, kernel = (graph.apply("convert", x, dtype=dtype) for x in (image, kernel))
    image = image.along([labels[0].index(x) for x in ("b", *space, "f")])
    kernel = kernel.along([labels[1].index(x) for x in (*space, "i", "o")])
    kernel = reverse(kernel, np.flatnonzero(get("window_reversal", ())).tolist())
    places = [labels[2].index(x) for x in ("b", *space, "f")]
    window = Window(
        (1, *kernel.shape[:-1]),
        (1, *get("window_strides", ones), 1),
        np.pad(np.reshape(get("padding", [0, 0] * rank), (-1, 2)), ((1, 1), (0, 0))),
        (1, *get("lhs_dilation", ones), 1),
        (1, *get("rhs_dilation", ones), 1),
    )
    positions = (*(shape[axis] for axis in places[:-1]), 1)
    patches = window.over(graph, image, graph.constant(0, dtype), positions)
    joint, summed = shape + window.shape, range(len(shape), 2 * len(shape))
    patches = patches.spread(joint, [*places, *summed])
    return contract(graph, patches, kernel.spread(joint, [*summed[1:], places[-1]]), len(shape))
