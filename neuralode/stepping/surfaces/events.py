"""Watching the events and the switches over one step, and cutting it short at the first of them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from neuralode.core.batch import select
from neuralode.core.problem import Counts, Params, PerSample, Problem, Sides, States
from neuralode.core.solution import Status
from neuralode.stepping.dense import Crossing, Step
from neuralode.stepping.jumps import smooth_stretch
from neuralode.stepping.surfaces.crossings import MOST_TURNS, NODES, Probe, first_crossing
from neuralode.stepping.surfaces.switches import cross_switches, free_modes
from neuralode.stepping.tolerance import NUDGE, nudged

BAND = 8  # an event's condition has left its surface once it is this many roundings from it
PILE_UP = 1e-7  # of the time: two crossings of one event that are closer than this have no end


class EventMemory(NamedTuple):
    """Each entry is `(samples, events)`."""

    time: Array  # of the last crossing
    # Just after that the condition is at `level`, which stands for zero, give or take `band`.
    level: Array
    band: Array
    side: Array  # the condition's sign before it


class Watch(NamedTuple):
    """What a sample remembers of its events and switches."""

    crossings: Counts
    events: EventMemory
    modes: Float[Array, "samples switches"]
    # A mode that is held past its switch can leave the field's domain, as in `sqrt(max(y, 0))`.
    # Then all are left free, until the next crossing.
    freed: Bool[Array, " samples"]

    @classmethod
    def start(cls, problem: Problem, t: PerSample) -> "Watch":
        zero = jnp.zeros((len(t), len(problem.system.events)), t.dtype)
        count, events = jnp.zeros(len(t), jnp.int32), EventMemory(zero - jnp.inf, zero, zero, zero)
        return cls(count, events, free_modes(problem, t, problem.y0), count > 0)

    def passing(self, y: States) -> Crossing:
        """The end of a step that crosses nothing."""
        sides = Sides(
            0 * y[:, 0], jnp.zeros_like(y), self.modes, self.modes, 0 * self.crossings - 1
        )
        return Crossing(self.crossings, self.events.band < 0, self.freed, sides)


class Found(NamedTuple):
    step: Step  # cut short at the crossing, if there is one
    watch: Watch
    roughness: PerSample  # at most one if the nodes resolve the gaps
    failure: Counts


def nothing_found(step: Step, watch: Watch) -> Found:
    crossing = watch.passing(jnp.zeros_like(step.points[0]))
    return Found(step._replace(crossing=crossing), watch, 0 * step.end, 0 * watch.crossings)


def find_crossing(
    problem: Problem, step: Step, slope: States, watch: Watch, wanted: Array
) -> Found:
    """Look at the step of each `wanted` sample. `slope` is that at the step's start."""
    found = _found(*jax.lax.stop_gradient((problem, step, slope, watch)), wanted)
    *points, y = step.until(found.step.end)
    y += jax.lax.stop_gradient(found.step.points[-1] - y)
    return found._replace(step=found.step._replace(points=(*points, y)))


def _found(problem: Problem, step: Step, slope: States, watch: Watch, wanted: Array) -> Found:
    system, count, memory = problem.system, len(problem.system.events), watch.events
    problem, bounds = (
        problem.replace(modes=watch.modes),
        smooth_stretch(problem, step.start, after=True),
    )

    def surfaces(t: PerSample, y: States) -> tuple[Array, Array]:
        """The conditions, then the switches' gaps; and which switches would change mode."""
        t, modes, gaps = jnp.clip(t, *bounds), watch.modes, watch.modes
        if system.switches is not None:
            _, modes, gaps = problem.switched_slope(t, y)
        values = jnp.concatenate([_conditions(problem, t, y), gaps], axis=1)
        return jnp.nan_to_num(values, nan=jnp.inf), modes != watch.modes

    y0, y1 = step.points[0], step.points[-1]
    early = step.start + float(NODES[0]) * (step.end - step.start)
    ys = [y0, nudged(y0, NUDGE * problem.eps), y1, nudged(y1, NUDGE * problem.eps), step(early)]
    times = [step.start, step.start, step.end, step.end, early]
    values, changed = jax.vmap(surfaces)(jnp.stack(times), jnp.stack(ys))
    # The end of a long step may be far larger than the place where it crosses.
    noise = jnp.minimum(*(jnp.abs(values[i + 1] - values[i]) for i in (0, 2)))

    at_start = values[0, :, :count]
    on_surface = jnp.abs(at_start - memory.level) <= memory.band
    side = _side(problem, step, slope, memory, on_surface, at_start, values[4, :, :count])
    signs = jnp.concatenate([side, jnp.ones_like(watch.modes)], axis=1)
    band = jnp.where(on_surface, memory.band, 0)

    def look(times: Array, widest: Array) -> Probe:
        values, changed = jax.vmap(surfaces)(times, jax.vmap(step.__call__)(times))
        gaps = signs * values
        own, others = gaps[..., :count], gaps[..., count:]
        left = ~on_surface | (jnp.maximum(widest[:, :count], jax.lax.cummax(own)) > band)
        events = jnp.where(left, own <= 0, own < jnp.minimum(side * at_start, 0) - band)
        switches = changed & (others <= -noise[:, count:])
        return Probe(times, gaps, jnp.concatenate([events, switches], axis=2))

    sharp = np.ones(count, bool)
    if system.switches is not None:
        sharp = np.append(sharp, system.switches.discontinuous)
    overdue = changed[0] & (values[0, :, count:] <= -noise[:, count:])
    start = Probe(step.start, signs * values[0], jnp.pad(overdue, ((0, 0), (count, 0))))
    search = first_crossing(problem, look, start, step.end, noise, sharp, wanted)
    before, after = search.before, search.limit
    cut = after.crossed.any(axis=1)

    directions = np.array([rule.direction for rule in system.events], int)
    met = after.crossed[:, :count]
    fired = met & ((directions == 0) | (directions == -side))
    # Widen the bracket, so that a field with a hidden threshold here is seen from the proper sides.
    y = select(cut, step(after.t), y1)
    t_back, y_back = select(cut, (before.t - after.t, step(before.t) - y), (0, 0))
    y -= select(fired.any(axis=1), y_back, 0)
    # No step follows the last one, so an event that stops the solve there must act just before.
    stops = (fired & np.array([rule.stops for rule in system.events], bool)).any(axis=1)
    end = jnp.where(stops & (after.t == problem.end), jnp.nextafter(after.t, 0), after.t)

    modes, switch, sliding = cross_switches(
        problem, jnp.clip(after.t, *bounds), step.end - step.start, y, cut, fired.any(axis=1)
    )
    sides = Sides(4 * t_back, 5 * y_back, watch.modes, modes, switch)
    crossing = Crossing(watch.crossings, fired, watch.freed, sides)

    soon = end[:, None] - memory.time <= max(64 * problem.eps, PILE_UP) * end[:, None]
    never_left = (band > 0) & (search.widest[:, :count] <= band)
    piled_up = (fired & (soon | never_left)).any(axis=1)
    failure = jnp.where(piled_up, Status.EVENTS_PILE_UP, jnp.where(sliding, Status.SLIDING, 0))
    rounding = BAND * jnp.abs(after.gaps - before.gaps)[:, :count] + noise[:, :count]
    kept = memory._replace(level=jnp.where(on_surface, memory.level, 0), band=band)
    crossed = EventMemory(end[:, None] + 0 * side, side * after.gaps[:, :count], rounding, side)
    watch = Watch(watch.crossings + cut, select(met, crossed, kept), modes, watch.freed & ~cut)
    step = Step(step.start, end, (*step.points[:-1], y), crossing)
    return Found(step, watch, search.turns / MOST_TURNS, failure.astype(jnp.int32))


def _conditions(problem: Problem, t: PerSample, y: States) -> Float[Array, "samples events"]:
    def of_sample(params: Params, t: Array, y: Array) -> Array:
        return jnp.array([rule.condition(params, t, y) for rule in problem.system.events], y.dtype)

    return problem.batch.map(of_sample, problem.params, problem.user_time(t), y)


def _side(
    problem: Problem,
    step: Step,
    slope: States,
    memory: EventMemory,
    on_surface: Array,
    at_start: Array,
    early: Array,
) -> Float[Array, "samples events"]:
    """The sign of each condition. One that starts at zero is on the side that it moves to."""
    conditions, start = functools.partial(_conditions, problem), (step.start, step.points[0])
    rate = jax.jvp(conditions, start, (jnp.ones_like(step.start), slope))[1]
    resting = jnp.where(memory.band > 0, memory.side, early)
    side = jnp.where(on_surface, jnp.where(rate == 0, resting, rate), at_start)
    return jnp.sign(side)
