"""A user's function as a pure program, with every array that it reads lifted out as a parameter.

Tracing afresh on each call sees closed-over values as they are now. Programs compare by their
operations, so the same function with new weights finds the code that is already compiled.
"""

from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import Array

from neuralode.internals.sharding import retype, varying_axes, without_casts


class Program:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        self._key = _fingerprint(jaxpr)
        self._hash = hash(self._key)

    def __call__(self, params: tuple[Array, ...], *arguments: Array) -> Array:
        types = (cast(Any, variable.aval).manual_axis_type for variable in self.jaxpr.invars)
        params = tuple(retype(x, type_.varying) for x, type_ in zip(params, types))
        return retype(jax.core.eval_jaxpr(self.jaxpr, (), *params, *arguments)[0], frozenset())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    @property
    def parameters(self) -> int:
        return len(self.jaxpr.invars) - 2

    @property
    def uses_time(self) -> bool:
        variable = self.jaxpr.invars[-2]
        used = [*self.jaxpr.outvars, *(x for equation in self.jaxpr.eqns for x in equation.invars)]
        return any(x is variable for x in used)


def trace(function: Callable[..., Array], *arguments: Any) -> tuple[Program, tuple[Array, ...]]:
    # Accelerators round matrix products to about 1e-3 by default. Error control would take that for
    # truncation error, and shrink the steps in vain.
    precision = jax.default_matmul_precision.value
    if precision is None and jax.default_backend() != "cpu":
        precision = "highest"
    with jax.default_matmul_precision(precision):
        # A new wrapper each time, or JAX's cache would answer with the old closed-over values.
        closed = jax.make_jaxpr(lambda *values: function(*values))(*arguments)
    # Copy NumPy values: while they live, JAX remembers their precision across enable_x64.
    params: tuple = tuple(x if isinstance(x, jax.Array) else np.array(x) for x in closed.consts)
    # Parameters become the first arguments, so that the program holds on to no value.
    source = closed.jaxpr
    jaxpr = with_io(source, [*source.constvars, *source.invars], source.eqns, source.outvars)
    return Program(without_casts(jaxpr) if varying_axes(params) else jaxpr), params


def with_io(source: Jaxpr, inputs: list, equations: list, outputs: list) -> Jaxpr:
    debug_info = source.debug_info.with_unknown_names()
    return Jaxpr([], inputs, outputs, equations, source.effects, debug_info)


def _fingerprint(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (x.primitive, tuple(map(name, [*x.invars, *x.outvars])), _hashable(tuple(x.params.items())))
        for x in jaxpr.eqns
    )
    return inputs, equations, tuple(map(name, jaxpr.outvars))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_hashable, value))
    if isinstance(value, ClosedJaxpr):
        return _fingerprint(value.jaxpr), tuple(map(id, value.consts))
    if isinstance(value, Jaxpr):
        return _fingerprint(value)
    return value if isinstance(value, Hashable) else id(value)
