"""From checked arguments to a `Problem`, and from its outcome to a `Solution`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from neuralode.core.batch import Batch, select
from neuralode.core.problem import Params, Problem, Settings
from neuralode.core.solution import Solution, Stats
from neuralode.internals.sharding import retype, untracked, varying_axes
from neuralode.solving.arguments import Accuracy, Times, as_times, is_traced
from neuralode.solving.equations import Equations, FullState
from neuralode.solving.inputs import declared_jumps
from neuralode.transforms.primitive import solve_problem

MOST_FOLDED = 256


class Given(NamedTuple):
    """The arrays of a solve. The first of `times.jumps` are those of the impulses."""

    y0: FullState
    times: Times
    accuracy: Accuracy
    params: Params
    amounts: PyTree


@functools.partial(jax.jit, static_argnums=(0, 1))
def solve_given(equations: Equations, settings: Settings, given: Given) -> Solution:
    devices = varying_axes(given)
    declared = declared_jumps(equations.field, given.params[: equations.field.parameters])
    given, declared = untracked((given, declared), devices)
    problem = _problem(equations, given, declared)
    # Each jump costs a step, which is not what max_steps guards against.
    settings = dataclasses.replace(settings, max_steps=settings.max_steps + problem.jumps.shape[1])
    outcome = solve_problem(problem, settings)

    saves = equations.layout.unflatten(outcome.ys[0])
    last = jax.tree.map(lambda x: x[-1], saves)
    count = settings.gradient.evaluations(problem, settings, outcome.steps + outcome.rejected)
    solution = Solution(
        ts=given.times.given,
        ys=saves.y,
        cost=last.cost,
        status=outcome.status[0],
        t_reached=problem.user_time(outcome.t)[0],
        stats=Stats(outcome.steps[0], outcome.rejected[0], count[0]),
    )
    if last.stopped is not None:
        stopped, nans = last.stopped > 0.5, jax.tree.map(lambda _: jnp.nan, last.y)
        solution = dataclasses.replace(
            solution,
            ys=select(saves.stopped < 0.5, saves.y, nans),
            t_reached=jnp.where(stopped, last.stop_time, solution.t_reached),
            event_time=jnp.where(stopped, last.stop_time, jnp.nan),
            event_state=select(stopped, last.y, nans),
            event_index=jnp.where(stopped, jnp.round(last.stopped) - 1, -1).astype(jnp.int32),
        )
    return retype(solution, devices)


def _problem(equations: Equations, given: Given, declared: list[Array]) -> Problem:
    layout, times, params, system = equations.layout, given.times, given.params, equations.system()
    direction = jnp.where(times.ts[-1] < 0, -1, 1)

    def row(values: ArrayLike) -> Array:
        return jnp.asarray(values).astype(layout.dtype)[None]

    jumps = row(direction * jnp.concatenate([times.jumps, *(x - times.origin for x in declared)]))
    if jumps.size > MOST_FOLDED:  # XLA would sort constants as it compiles, and very slowly
        jumps = jax.lax.optimization_barrier(jumps)
    in_order = jnp.sort(jumps, stable=True)
    if given.amounts is not None:
        # Impulses at one time act as one, at the first of the jumps that lie there.
        count = len(jax.tree.leaves(given.amounts)[0])
        others = jax.tree.map(lambda _: jnp.zeros(count), given.y0._replace(y=None))
        amounts = jax.vmap(layout.flatten)(others._replace(y=given.amounts))
        slots = jnp.searchsorted(in_order[0], jumps[0, :count])
        params, own = (*params, jax.ops.segment_sum(amounts, slots, jumps.shape[1])), len(params)

        def at_jump(params: Params, index: Array, before: Array, after: Array, y: Array) -> Array:
            return layout.unflatten(y).unless_stopped(y + params[own][index], y)

        system = dataclasses.replace(system, at_jump=at_jump)

    accuracy = jax.tree.map(lambda x: row(jnp.abs(x)), jax.lax.stop_gradient(given.accuracy))
    precision = jnp.finfo(layout.dtype)
    return Problem(
        y0=row(layout.flatten(given.y0)),
        ts=row(direction * times.ts),
        jumps=in_order,
        origin=row(times.origin),
        direction=row(direction),
        rtol=jnp.maximum(accuracy.rtol, precision.eps)[:, None],
        atol=jnp.maximum(accuracy.atol, precision.tiny / precision.eps)[:, None],
        dt=accuracy.dt,
        dtmax=accuracy.dtmax,
        params=params,
        system=system,
        batch=Batch((), ((),) * len(params)),
    )


class Trajectory(eqx.Module):
    """A solve that can be asked for its state at any times within its span.

    It keeps no steps, so it takes no memory however many there were. Each call redoes the solve,
    in the same steps, and is differentiable in the same ways.
    """

    given: Given
    equations: Equations = eqx.field(static=True)
    settings: Settings = eqx.field(static=True)

    def __call__(self, t: Any) -> PyTree:
        times, t = self.given.times, as_times(t, "t")
        return self._at(t - (times.origin if is_traced((t, times.origin)) else float(times.origin)))

    @jax.jit
    def _at(self, since: Array) -> PyTree:
        times, shape, since = self.given.times, jnp.shape(since), jnp.ravel(since)
        start, end = times.ts[:1], times.ts[-1:]
        inside = (since >= jnp.minimum(0, end)) & (since <= jnp.maximum(0, end))
        since = jnp.where(inside, since, 0)
        order = jnp.argsort(jnp.abs(since))
        ts = jnp.concatenate([start, since[order], end])
        given = self.given._replace(times=times._replace(given=ts, ts=ts))
        ys = solve_given(self.equations, self.settings, given).ys
        return jax.tree.map(
            lambda x: select(inside, x[1 + jnp.argsort(order)], jnp.nan).reshape(
                shape + x.shape[1:]
            ),
            ys,
        )
