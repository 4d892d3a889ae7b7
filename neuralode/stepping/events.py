"""Finding where a condition first crosses zero within a step."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import Params, Problem
from neuralode.stepping.dense import Crossing, Step

SAMPLES = 12  # intervals a step in which the conditions are looked at
MOST_TURNS = 4  # of a condition within a step; any more and a crossing could hide between samples
# Each round of the root search looks on both sides of the secant's guess, at these distances.
SEARCH = np.array([0.1, 1e-2, 1e-4, 1e-6, 1e-9, 1e-12])


class Watch(NamedTuple):
    """What a sample remembers of its events."""

    crossings: Array  # (samples,)
    time: Array  # (samples, events): of each one's last crossing
    # Just after an event its condition is at `level`, which stands for zero, give or take `band`.
    level: Array
    band: Array
    was_positive: Array  # before that crossing

    @classmethod
    def start(cls, problem: Problem) -> "Watch":
        zero = jnp.zeros((len(problem.y0), len(problem.system.events)), problem.y0.dtype)
        return cls(jnp.zeros(len(zero), jnp.int32), zero - jnp.inf, zero, zero, zero > 0)


class Probe(NamedTuple):
    """The conditions at one time a sample, or at several along a first axis."""

    t: Array
    y: Array
    values: Array
    positive: Array


class Found(NamedTuple):
    step: Step  # cut short at the crossing, if there is one
    watch: Watch
    roughness: Array  # at most one if the samples resolve the conditions
    piled_up: Array


def find_events(problem: Problem, step: Step, slope: Array, watch: Watch, good: Array) -> Found:
    """Look for the first crossing in each `good` step. `slope` is that at the step's start."""
    frozen = jax.lax.stop_gradient((problem, step, slope, watch))
    found, before, after, turns, stuck = _bracket(*frozen, good)
    fired = found[:, None] & _crossed(problem, before.positive, after.positive)
    end = jnp.where(found, after.t, step.end)

    # Widen the bracket, so that a field with a threshold here is seen from the proper sides.
    t_back, y_back = select(found, (before.t - after.t, before.y - after.y), (0, 0))
    *points, y_end = step.until(end)
    y_end += jax.lax.stop_gradient(select(found, after.y - y_back - y_end, 0))
    crossing = Crossing(watch.crossings, fired, 4 * t_back, 5 * y_back)

    soon = max(64 * problem.eps, 1e-7) * end[:, None]
    piled_up = (fired & (stuck | (end[:, None] - watch.time <= soon))).any(axis=1)
    watch = Watch(
        watch.crossings + found,
        jnp.where(fired, end[:, None], watch.time),
        jnp.where(fired, after.values, 0),
        jnp.where(fired, 8 * jnp.abs(after.values - before.values), 0),
        before.positive,
    )
    step = Step(step.start, end, (*points, y_end), crossing)
    return Found(step, watch, turns / MOST_TURNS, piled_up)


def _conditions(problem: Problem, t: Array, y: Array) -> Array:
    def of_sample(params: Params, t: Array, y: Array) -> Array:
        return jnp.stack([rule.condition(params, t, y) for rule in problem.system.events])

    return problem.batch.map(of_sample, problem.params, problem.user_time(t), y)


def _crossed(problem: Problem, was_positive: Array, positive: Array) -> Array:
    directions = np.array([rule.direction for rule in problem.system.events])
    return (positive != was_positive) & ((directions == 0) | (positive == (directions > 0)))


def _with_extremes(nodes: Array, values: Array) -> Array:
    """Each node after the first, preceded by the extremes of the parabolas through `values`.

    A condition that only just reaches zero does so near an extreme.
    """
    rises = jnp.diff(values, axis=0)
    bends = jnp.diff(rises, axis=0)
    bends = jnp.concatenate([bends[:1], bends])
    back = jnp.clip(jnp.nan_to_num(-0.5 - rises / bends), -1, 0)
    back = jnp.sort(back, axis=2) if back.shape[2] > 1 else back
    nodes = nodes[..., None] + jnp.pad(back, ((0, 0), (0, 0), (0, 1))) / SAMPLES
    return nodes.transpose(0, 2, 1).reshape(-1, values.shape[1])


def _bracket(
    problem: Problem, step: Step, slope: Array, watch: Watch, good: Array
) -> tuple[Array, Probe, Probe, Array, Array]:
    """Whether there is a crossing, the probes just before and after it, the most turns seen, and
    which conditions have not moved off zero since they last fired."""
    t0, y0, h = step.start, step.points[0], step.end - step.start
    conditions = functools.partial(_conditions, problem)
    at_start, rate = jax.jvp(conditions, (t0, y0), (jnp.ones_like(t0), slope))
    on_surface = jnp.abs(at_start - watch.level) <= watch.band
    offset = jnp.where(on_surface, at_start, 0)

    def look(times: Array) -> tuple[Array, Array, Array]:
        ys = jax.vmap(step.__call__)(times)
        return times, ys, jax.vmap(conditions)(times, ys) - offset

    nodes = jnp.asarray(np.linspace(0, 1, SAMPLES + 1)[1:, None], h.dtype)
    even = jnp.concatenate([(at_start - offset)[None], look(t0 + nodes * h)[2]])
    rises = jnp.diff(even, axis=0)
    signs = jnp.sign(rises) * (jnp.abs(rises) > 1e-3 * jnp.abs(even).max(axis=0))
    turns = (signs[1:] * signs[:-1] < 0).sum(axis=0).max(axis=1).astype(h.dtype)
    noise = jnp.maximum(watch.band, 8 * problem.eps * jnp.abs(even[1]))

    def first_crossing(start: Probe, *later: Array) -> tuple[Array, Probe, Probe]:
        """`later` are times, states and values after `start`, in order."""
        dead = jnp.where(on_surface & (start.t == t0)[:, None], noise, 0)
        positive = jnp.where(jnp.abs(later[2]) <= dead, start.positive, later[2] > 0)
        probes = Probe(*(jnp.concatenate([a[None], b]) for a, b in zip(start, (*later, positive))))
        hits = _crossed(problem, probes.positive[:-1], probes.positive[1:]).any(axis=2)
        index, sample = jnp.argmax(hits, axis=0), jnp.arange(len(t0))
        before, after = (Probe(*(x[i, sample] for x in probes)) for i in (index, index + 1))
        return hits.any(axis=0), before, after

    # A condition that starts at zero is on the side that it moves to.
    resting_side = jnp.where(watch.band > 0, watch.was_positive, even[1] > 0)
    positive = jnp.where(on_surface, jnp.where(rate == 0, resting_side, rate > 0), at_start > 0)
    nodes = _with_extremes(nodes, even)
    times = jnp.where(nodes < 1, jnp.minimum(t0 + nodes * h, step.end), step.end)
    found, *bracket = first_crossing(Probe(t0, y0, even[0], positive), *look(times))
    found &= good & (turns <= MOST_TURNS)
    stuck = on_surface & (watch.band > 0) & (rate == 0) & (jnp.abs(bracket[0].values) <= noise)

    def narrow(carry: tuple) -> tuple:
        searching, before, after = carry
        width, crossed = after.t - before.t, _crossed(problem, before.positive, after.positive)
        secants = jnp.nan_to_num(before.values / (before.values - after.values))
        guess = jnp.clip(jnp.min(secants, axis=1, initial=1, where=crossed), 0, 1)[None]
        # The outermost two reach well across, so the bracket shrinks even if the guess is poor.
        low, high = guess / 2, (guess + 1) / 2
        near = guess + jnp.asarray(np.r_[-SEARCH, 0, SEARCH[::-1]], h.dtype)[:, None]
        nodes = jnp.concatenate([low, jnp.clip(near, low, high), high])
        looked = look(jnp.clip(before.t + nodes * width, before.t, after.t))
        again, *new = first_crossing(
            before, *(jnp.concatenate([a, b[None]]) for a, b in zip(looked, after))
        )
        before, after = select(searching & again, new, [before, after])
        left = after.t - before.t
        return searching & (left < width) & (left > 2 * problem.eps * after.t), before, after

    start: tuple = (found, *bracket)
    _, before, after = jax.lax.while_loop(lambda carry: carry[0].any(), narrow, start)
    before, after = (x._replace(values=x.values + offset) for x in (before, after))
    return found, before, after, turns, stuck
