"""Rewriting a function so that it reads its inputs from tables, with a row for each stretch.

Between two jumps a lookup always finds the same entries. With those gathered beforehand, a backward
step needs the gradient of a few rows, and not of every sample of the input.
"""

from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array

from neuralode.internals import jaxprs
from neuralode.internals.comparisons import Comparisons, Varies

MOST_GROWTH = 16  # of a table over the array that it is gathered from


def tabulate(found: Comparisons, stretches: int) -> tuple[ClosedJaxpr, ClosedJaxpr] | None:
    """Two functions, if there is anything to tabulate. The first takes the function's own
    arguments, and gives the rows at their time. The second is the function itself, with those rows
    as its last parameters."""
    stepwise, gathers = _stepwise(found, stretches)
    if not gathers:
        return None

    def rows(*arguments: Array) -> list[Array]:
        gathered = []

        def note(position: int, equation: JaxprEqn, inputs: list[Array]) -> list[Array] | None:
            if position in gathers:
                gathered.extend(jaxprs.run_equation(found.program.jaxpr, equation, inputs))
                return gathered[-1:]
            needed = position in stepwise or found.varies[position] <= Varies.LINEARLY_IN_TIME
            return (
                None if needed and not equation.effects else [arguments[-2]] * len(equation.outvars)
            )

        jaxprs.run(found.program, arguments, note)
        return gathered

    def reader(params: list[Array], rows: list[Array], t: Array, y: Array) -> list[Array]:
        own = {position: [row] for position, row in zip(gathers, rows)}
        return jaxprs.run(found.program, [*params, t, y], lambda position, *_: own.get(position))

    types: list[Any] = found.program.in_avals
    first = jax.make_jaxpr(rows)(*types)
    return first, jax.make_jaxpr(reader)(types[:-2], first.out_avals, *types[-2:])


def _stepwise(found: Comparisons, stretches: int) -> tuple[set[int], list[int]]:
    """The equations that are constant between jumps, and those of them that read an input."""
    equations: list[Any] = found.program.jaxpr.eqns
    varying = set(found.program.jaxpr.invars[-2:])
    stepwise: set[Any] = set()
    positions, gathers = set(), []
    for position, equation in enumerate(equations):
        inputs = {x for x in equation.invars if not isinstance(x, Literal)}
        if position in found.lookups or (inputs & stepwise and not inputs & varying):
            stepwise.update(equation.outvars)
            positions.add(position)
            source, row = equation.invars[0], equation.outvars[0].aval
            reads = (
                equation.primitive.name in ("gather", "dynamic_slice")
                and not isinstance(source, Literal)
                and source not in stepwise
            )
            if reads and stretches * row.size <= MOST_GROWTH * source.aval.size:
                gathers.append(position)
        elif inputs & varying:
            varying.update(equation.outvars)
    return positions, gathers
