"""A StableHLO module as plain Python data, which is much quicker to walk again and again."""

import functools
import json
import re
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.interpreters.mlir import LoweringParameters
from jax.stages import Traced

from neuralode.native.graph import Unsupported
from neuralode.native.views import Shape

MOST_ENTRIES = 2**31 - 1  # places in an array are 32-bit integers
DTYPES = {"i1": "bool", "f32": "float32", "f64": "float64"}
DTYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
DTYPES |= {f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype


class Instruction(NamedTuple):
    name: str  # without its dialect
    operands: list[int]  # values are numbered
    results: list[int]
    types: list[Type]
    attributes: dict[str, Any]
    regions: list["Region"]  # for a call, the function


class Region(NamedTuple):
    arguments: list[int]
    types: list[Type]
    instructions: list[Instruction]
    results: list[int]


def parse(traced: Traced) -> Region:
    """The function lowered for a CPU. Left to itself, JAX makes large constants into arguments."""
    whole = LoweringParameters(hoist_constants_as_args=False)
    module = traced.lower(lowering_platforms=("cpu",), _private_parameters=whole).compiler_ir()
    symbols = ir.SymbolTable(module.operation)
    numbers: dict[ir.Value, int] = {}

    def numbered(values: Any) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    @functools.cache
    def function(name: str) -> Region:
        return region(symbols[name].regions[0])

    def region(source: ir.Region) -> Region:
        block = source.blocks[0]
        *body, end = (instruction(op.operation) for op in block.operations)
        types = [type_of(x.type) for x in block.arguments]
        return Region(numbered(block.arguments), types, body, end.operands)

    def instruction(op: Any) -> Instruction:
        types = [type_of(x.type) for x in op.results]
        attributes = _attributes(op.attributes)
        callee = attributes.get("callee") or attributes.get("decomposition")
        regions = [function(callee)] if callee else [region(x) for x in op.regions]
        name = op.name.partition(".")[2]
        return Instruction(
            name, numbered(op.operands), numbered(op.results), types, attributes, regions
        )

    type_of = functools.cache(_type)
    return function("main")


def _type(source: ir.Type) -> Type:
    match = re.fullmatch(r"tensor<((?:\d+x)*)(\w+)>", str(source))
    if not match or match[2] not in DTYPES:
        raise Unsupported(f"values of type {source}")
    shape = tuple(int(n) for n in match[1].split("x")[:-1])
    if np.prod(shape, dtype=float) > MOST_ENTRIES:
        raise Unsupported(f"an array of more than {MOST_ENTRIES} entries")
    return Type(shape, np.dtype(DTYPES[match[2]]))


def _attributes(source: Any) -> dict[str, Any]:
    """Nested attributes are flattened. One that StableHLO leaves out is empty."""
    found: dict[str, Any] = {}
    for named in (source[i] for i in range(len(source))):
        name, value = named.name, named.attr
        if isinstance(value, ir.DictAttr):
            found |= _attributes(value)
        elif isinstance(value, ir.DenseElementsAttr):
            found[name] = np.array(value)
        elif isinstance(value, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
            found[name] = tuple(value)  # type: ignore[arg-type]
        elif isinstance(value, ir.IntegerAttr | ir.BoolAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
            found[name] = value.value
        else:
            found[name] = text = str(value)
            fields = re.findall(r"(\w+) = (\[[\d, ]*\]|\d+)", text)
            found |= {key: json.loads(numbers) for key, numbers in fields}
    return found
