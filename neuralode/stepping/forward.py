"""The forward solve: steps are taken a window at a time, and saves are read off each window."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.core.solution import Status
from neuralode.stepping.control import (
    Control,
    control_for,
    first_step,
    guard_weight,
    largest,
    state_error,
)
from neuralode.stepping.dense import Crossing, Step, write_saves
from neuralode.stepping.diagnosis import diagnose
from neuralode.stepping.events import Watch, find_events
from neuralode.stepping.jumps import count_before, cross_jump, next_jump, pick, smooth_stretch
from neuralode.stepping.loop import Progress, Trial, running, trial_step
from neuralode.stepping.resets import cross_events
from neuralode.stepping.runge_kutta import control_points, stage_slopes
from neuralode.stepping.sums import combine

GROWTH = 10.0
WINDOW_BYTES = 2**20


class State(NamedTuple):
    y: Array
    slope: Array | None  # at y, where the last step's final stage has already given it
    watch: Watch | None


class Position(NamedTuple):
    """All that is needed to go on from some point of a solve."""

    progress: Progress
    state: Any


@dataclass(frozen=True)
class ForwardStepper:
    """Advances y' = f(t, y) until each sample has reached or passed `stop`."""

    problem: Problem
    settings: Settings
    stop: Array

    @property
    def control(self) -> Control:
        return control_for(self.problem, self.settings.tableau, GROWTH)

    @property
    def max_steps(self) -> int:
        return self.settings.max_steps

    def unfinished(self, t: Array, state: State) -> Array:
        return t < self.stop

    def limit(self, t: Array, h: Array, state: State) -> Array:
        limit, ts = next_jump(self.problem, t), self.problem.ts
        if self.settings.tableau.implicit:  # stiff components do not interpolate well
            return jnp.minimum(limit, pick(ts, count_before(ts, t, inclusive=True)))
        return limit

    def attempt(self, t: Array, t_next: Array, state: State, active: Array) -> Trial:
        problem, tableau, h = self.problem, self.settings.tableau, t_next - t
        y = cross_jump(problem, t, state.y)
        slopes = stage_slopes(tableau, problem, t, h, y, first=state.slope)
        step = Step(t, t_next, tuple(control_points(tableau, h, y, slopes)))
        error, watch, failure = self.error(h, y, step.points[-1], slopes), None, None

        if state.watch is not None:
            good = active & (error <= 1)
            step, watch, roughness, piled_up = find_events(
                problem, step, slopes[0], state.watch, good
            )
            error = jnp.maximum(error, roughness**tableau.error_power)
            failure = jnp.where(piled_up, Status.EVENTS_PILE_UP, Status.OK)

        def commit(accepted: Array) -> tuple[State, Step]:
            y = cross_events(problem, step.end, step.points[-1], step.crossing)
            slope = None if state.slope is None else slopes[tableau.end_stage or 0]
            taken = step._replace(end=jnp.where(accepted, step.end, t))
            return select(accepted, State(y, slope, watch), state), taken

        return Trial(error, commit, step.end, failure)

    def error(self, h: Array, y: Array, y_new: Array, slopes: list[Array]) -> Array:
        problem, tableau = self.problem, self.settings.tableau
        if tableau.error is None or problem.dt is not None:
            return largest(0 * y_new)
        estimate = jnp.abs(combine(tableau.error, slopes))
        # Forcing is what can oscillate between the stages without the state showing it.
        if problem.system.uses_time and tableau.guard is not None:
            guard = guard_weight(problem, tableau) * combine(tableau.guard, slopes)
            estimate = jnp.maximum(estimate, jnp.abs(guard))
        motion = h[:, None] * jnp.maximum(jnp.abs(slopes[0]), jnp.abs(slopes[-1]))
        return state_error(problem, tableau, h[:, None] * estimate, y, y_new, motion)


def reuses_slope(problem: Problem, settings: Settings) -> bool:
    smooth = not problem.jumps.shape[1] and not problem.system.events
    return smooth and settings.tableau.end_stage is not None


def evaluations(problem: Problem, settings: Settings, trials: Array) -> Array:
    """How often a forward solve of so many trial steps evaluated the field."""
    reused = reuses_slope(problem, settings)
    return trials * (len(settings.tableau.a) - reused) + (reused or problem.dt is None)


def begin(problem: Problem, settings: Settings) -> tuple[Position, Array]:
    """The start of a solve, and its saves: y0 at the initial time and NaN until reached."""
    t = jnp.zeros_like(problem.end)
    slope = problem.slope(jnp.clip(t, *smooth_stretch(problem, t, after=True)), problem.y0)
    h = first_step(problem, settings.tableau, slope) if problem.dt is None else problem.dt
    ordered = jnp.all(jnp.diff(problem.ts) >= 0, axis=1) & jnp.isfinite(problem.end)
    ordered &= ~jnp.isnan(problem.jumps).any(axis=1)
    status = jnp.where(ordered, Status.OK, Status.BAD_TIMES).astype(jnp.int32)
    progress = Progress.start(t, jax.lax.stop_gradient(h))._replace(status=status)
    watch = Watch.start(problem) if problem.system.events else None
    state = State(problem.y0, slope if reuses_slope(problem, settings) else None, watch)
    ys = jnp.where(problem.ts[..., None] == 0, problem.y0[:, None], jnp.nan)
    return Position(progress, state), ys


def finish(problem: Problem, position: Position, ys: Array) -> Outcome:
    progress = position.progress
    # Only a loop of fixed length ends while a sample is still running.
    cut_short = (progress.status == Status.OK) & (progress.t < problem.end)
    progress = progress._replace(status=progress.status + Status.MAX_STEPS.value * cut_short)
    frozen = jax.lax.stop_gradient((problem, progress, position.state.y))
    status = diagnose(*frozen)
    return Outcome(ys, progress.t, status, progress.steps, progress.rejected)


def blank_step(problem: Problem, settings: Settings, t: Array) -> Step:
    """A step of no length at `t`."""
    zero, crossing = jnp.zeros_like(problem.y0), None
    if problem.system.events:
        watch = Watch.start(problem)
        crossing = Crossing(watch.crossings, watch.was_positive, zero[:, 0], zero)
    return Step(t, t, (zero,) * len(settings.tableau.dense), crossing)


def empty_window(problem: Problem, settings: Settings, budget: int = WINDOW_BYTES) -> Step:
    step = blank_step(problem, settings, jnp.full_like(problem.end, jnp.inf))
    length = min(max(budget // max(size_in_bytes(step), 1), 8), 32)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (length, *x.shape)), step)


def size_in_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def fill_window(stepper: ForwardStepper, position: Position, window: Step) -> tuple[Position, Step]:
    """Step until every sample has stopped or the window, which is overwritten, is full."""

    def has_room(carry: tuple[Array, Position, Step]) -> Array:
        row, position, window = carry
        return (row < len(window.end)) & running(stepper, *position).any()

    def step(carry: tuple[Array, Position, Step]) -> tuple[Array, Position, Step]:
        row, position, window = carry
        progress, state, taken = trial_step(stepper, *position)
        window = jax.tree.map(
            lambda rows, new: jax.lax.dynamic_update_index_in_dim(rows, new, row, 0), window, taken
        )
        return row + 1, Position(progress, state), window

    window = window._replace(end=jnp.full_like(window.end, jnp.inf))
    return jax.lax.while_loop(has_room, step, (jnp.uint32(0), position, window))[1:]


def advance_window(
    stepper: ForwardStepper, position: Position, window: Step, ys: Array
) -> tuple[Position, Step, Array]:
    """Fill one window and write the saves that it covers."""
    reached, window = fill_window(stepper, position, window)
    ys = write_saves(ys, stepper.problem.ts, window, position.progress.t, reached.progress.t)
    return reached, window, ys


def run(stepper: ForwardStepper, position: Position, ys: Array) -> tuple[Position, Array]:
    position, _, ys = jax.lax.while_loop(
        lambda carry: running(stepper, *carry[0]).any(),
        lambda carry: advance_window(stepper, *carry),
        (position, empty_window(stepper.problem, stepper.settings), ys),
    )
    return position, ys


def integrate(problem: Problem, settings: Settings) -> Outcome:
    """Solve, keeping nothing for a backward pass."""
    stepper = ForwardStepper(problem, settings, problem.end)
    return finish(problem, *run(stepper, *begin(problem, settings)))
