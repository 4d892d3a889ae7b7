"""The entry: check the arguments, put the problem in its one form, solve, and unpack the result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from neuralode import arguments
from neuralode.batch import Batch
from neuralode.equations import Equations, trace_equations
from neuralode.gradients import Gradient, find_gradient
from neuralode.gradients.primitive import solve_problem
from neuralode.inputs import declared_jumps
from neuralode.problem import Params, Problem, Settings, System
from neuralode.reporting import raise_failure
from neuralode.sharding import retype, untracked, varying_axes
from neuralode.solution import Solution, Stats, Work
from neuralode.stepping.forward import evaluations
from neuralode.stepping.tableau import find_tableau


def solve(
    field: Callable[..., PyTree],
    y0: PyTree,
    ts: Any,
    *,
    args: Any = None,
    solver: Any = "tsit5",
    rtol: ArrayLike = 1e-3,
    atol: ArrayLike = 1e-6,
    dt: ArrayLike | None = None,
    dtmax: ArrayLike | None = None,
    gradient: str | Gradient = "adjoint",
    cost: Callable[..., ArrayLike] | None = None,
    jumps: Any = None,
    max_steps: int | None = None,
    throw: bool = True,
    monitor: Callable[[Work], None] | None = None,
) -> Solution:
    """Solve `y' = field(t, y)` from `y0` at `ts[0]`, and return the state at each of `ts`.

    Args:
        field: An Equinox module or any callable. With `args`, it is called as `field(t, y, args)`.
        y0: Any pytree of real or complex arrays.
        ts: Times that run in one direction. They may repeat.
        solver: A name such as `"tsit5"`, `"dopri8"` or `"rk4"`, or a diffrax solver.
        rtol, atol: Tolerances for the solution and for its gradient.
        dt, dtmax: Take fixed steps, without error control; or cap the adaptive ones.
        gradient: `"adjoint"`, `"backsolve"`, `"backprop"` or `"forward"`, or a method's object.
        cost: `cost(t, y)`, whose integral from `ts[0]` to `ts[-1]` is returned as `sol.cost`.
        jumps: Times at which the field is discontinuous.
        max_steps: A guard against endless solves. Only `"backprop"` pays for a large one.
        throw: Raise on failure. If False, see `sol.ok` and `sol.status`.
        monitor: Called on the host with the `Work` of each forward and backward pass.

    Example:
        >>> sol = solve(lambda t, y: -y, 1.0, [0.0, 1.0])
        >>> round(float(sol.ys[-1]), 3)
        0.368
    """
    tableau, method = find_tableau(solver), find_gradient(gradient)
    arguments.check_steps(tableau, dt, dtmax, max_steps)
    accuracy = arguments.checked_accuracy(rtol, atol, dt, dtmax)
    times = arguments.shifted_times(ts, jumps)
    equations, params = trace_equations(field, cost, args, y0)
    if equations.field.uses_time or times.jumps.size:
        arguments.check_time_resolution(times, equations.layout.dtype)

    state_bytes = sum(equations.layout.sizes) * equations.layout.dtype.itemsize
    max_steps = (
        max_steps or arguments.fixed_step_count(times, dt) or method.default_max_steps(state_bytes)
    )
    settings = Settings(tableau, int(max_steps), method, bool(throw), monitor)
    given = (y0 if cost is None else (y0, 0.0), times, accuracy, params)

    if throw and not arguments.is_traced(given):
        # Outside any transformation the failure can be raised as a plain Python error.
        solution = _solve(equations, dataclasses.replace(settings, throw=False), *given)
        if not arguments.is_traced(solution):
            facts = (solution.status, solution.t_reached, solution.ts)
            raise_failure("forward", settings.max_steps, *map(np.asarray, facts))
            return solution
    return _solve(equations, settings, *given)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve(
    equations: Equations,
    settings: Settings,
    y0: PyTree,
    times: arguments.Times,
    accuracy: arguments.Accuracy,
    params: Params,
) -> Solution:
    layout = equations.layout
    devices = varying_axes((y0, times, accuracy, params))
    declared = declared_jumps(equations.field, params)
    y0, times, accuracy, params, declared = untracked(
        (y0, times, accuracy, params, declared), devices
    )
    y0 = layout.flatten(y0)
    direction = jnp.where(times.ts[-1] < 0, -1, 1)
    declared = [knots - times.origin for knots in declared]
    jumps = jnp.sort(direction * jnp.concatenate([times.jumps, *declared]))

    def row(values: ArrayLike) -> Array:
        return jnp.asarray(values).astype(layout.dtype)[None]

    rtol, atol, dt, dtmax = jax.tree.map(lambda x: row(jnp.abs(x)), jax.lax.stop_gradient(accuracy))
    precision = jnp.finfo(layout.dtype)
    problem = Problem(
        *map(row, (y0, direction * times.ts, jumps, times.origin, direction)),
        jnp.maximum(rtol, precision.eps)[:, None],
        jnp.maximum(atol, precision.tiny / precision.eps)[:, None],
        dt,
        dtmax,
        params,
        System(equations.field, uses_time=equations.field.uses_time),
        Batch((), ((),) * len(params)),
    )
    # Each jump costs a step, which is not what max_steps guards against.
    settings = dataclasses.replace(settings, max_steps=settings.max_steps + len(jumps))
    outcome = solve_problem(problem, settings)

    ys, cost = layout.unflatten(outcome.ys[0]), None
    if equations.has_cost:
        ys, cost = ys[0], ys[1][-1]
    count = evaluations(problem, settings, outcome.steps + outcome.rejected)
    stats = Stats(outcome.steps[0], outcome.rejected[0], count[0])
    t_reached = problem.user_time(outcome.t)[0]
    return retype(Solution(times.given, ys, cost, outcome.status[0], t_reached, stats), devices)
