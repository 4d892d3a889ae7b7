"""Which operations run, in what order, and which of them share a loop."""

import math
from dataclasses import dataclass

from neuralode.native.graph import Op, Scope
from neuralode.native.machine import MOST_IN_REGISTERS
from neuralode.native.views import Array, Shape, View

ALONE = ("dot", "update", "while", "case", "call")
MOST_FUSED = 200


@dataclass
class Scheduled:
    ops: list[Op]
    reads: dict[Array, None]  # a set, but with an order, so that the code is the same on each run
    scopes: list["Plan"]


@dataclass
class Plan:
    steps: list[Scheduled]
    results: list[View]
    free: dict[Array, None]  # what it reads from outside


def prune(scope: Scope) -> None:
    """Drop every operation, and every value that a loop carries, on which no result depends."""
    needs: dict[Array, list[View]] = {}
    twins: dict[Array, Array] = {}

    def collect(scope: Scope) -> None:
        for op in scope.ops:
            for i, result in enumerate(op.results):
                if op.kind == "while":
                    test, body = op.scopes
                    needs[result] = [op.operands[i], body.results[i], *test.results]
                    twins[result], twins[op.detail[i]] = op.detail[i], result
                else:
                    needs[result] = [*op.operands, *(x.results[i] for x in op.scopes)]
            for inner in op.scopes:
                collect(inner)

    def sweep(scope: Scope) -> None:
        scope.ops = [op for op in scope.ops if not live.isdisjoint(op.results)]
        for op in (op for op in scope.ops if op.scopes):
            kept = [i for i, x in enumerate(op.results) if x in live]
            op.results = tuple(op.results[i] for i in kept)
            if op.kind == "while":
                op.operands, op.detail = (
                    tuple(x[i] for i in kept) for x in (op.operands, op.detail)
                )
            for inner in op.scopes[op.kind == "while" :]:
                inner.results = [inner.results[i] for i in kept]
            for inner in op.scopes:
                sweep(inner)

    collect(scope)
    live: set[Array] = set()
    waiting = [x.array for x in scope.results]
    while waiting:
        if (array := waiting.pop()) not in live:
            live.add(array)
            waiting += [x.array for x in needs.get(array, ())]
            waiting += [twins[array]] if array in twins else []
    sweep(scope)


def in_step(op: Op, x: View) -> bool:
    """Whether `op` reads each entry of `x` just as it reaches that entry's place."""
    return x.is_whole and not (op.kind == "gather" and x is op.operands[0])


def plan(scope: Scope) -> Plan:
    """Operations on one shape wait in a group, until something needs a finished result of it."""
    steps: list[Scheduled] = []
    groups: dict[Shape, Scheduled] = {}
    pending: dict[Array, Op] = {}

    def close(shape: Shape) -> None:
        steps.append(groups.pop(shape))
        for op in steps[-1].ops:
            for array in op.results:
                del pending[array]

    for op in scope.ops:
        scopes = [plan(x) for x in op.scopes]
        reads = {x.array: None for x in op.operands}
        reads |= {x: None for inner in scopes for x in inner.free if x not in (op.detail or ())}
        alone = op.kind in ALONE or math.prod(op.shape) <= MOST_IN_REGISTERS
        for array in reads:
            if (source := pending.get(array)) is not None:
                fits = not alone and source.shape == op.shape and source.kind != "reduce"
                if not (fits and all(in_step(op, x) for x in op.operands if x.array is array)):
                    close(source.shape)
        if alone:
            # Whoever reads an array goes first, so that it can then be changed in place.
            changed = reads if op.scopes else [op.operands[0].array] * (op.kind == "update")
            for shape in [s for s, x in groups.items() if not x.reads.keys().isdisjoint(changed)]:
                close(shape)
            steps.append(Scheduled([op], reads, scopes))
            continue
        if (group := groups.get(op.shape)) is not None:
            others = (x for x in group.ops if x.kind == "reduce" == op.kind)
            if len(group.ops) >= MOST_FUSED or any(x.detail[0] != op.detail[0] for x in others):
                close(op.shape)
        group = groups.setdefault(op.shape, Scheduled([], {}, []))
        group.ops.append(op)
        group.reads |= {x: None for x in reads if x not in pending}
        pending |= dict.fromkeys(op.results, op)
    for shape in list(groups):
        close(shape)

    own = {x for op in scope.ops for x in op.results}
    reads = {x: None for step in steps for x in step.reads} | {x.array: None for x in scope.results}
    return Plan(steps, scope.results, {x: None for x in reads if x not in own})
