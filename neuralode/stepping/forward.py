"""The forward solve: steps are taken a window at a time, and saves are read off each window."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.batch import select
from neuralode.problem import Outcome, Problem, Settings
from neuralode.solution import Status
from neuralode.stepping.control import (
    Adaptive,
    Control,
    Fixed,
    first_step,
    guard_weight,
    largest,
    state_error,
)
from neuralode.stepping.dense import Step, write_saves
from neuralode.stepping.diagnosis import diagnose
from neuralode.stepping.jumps import cross_jump, jumps_around, smooth_stretch
from neuralode.stepping.loop import Progress, Trial, running, trial_step
from neuralode.stepping.runge_kutta import combine, control_points, stage_slopes

GROWTH = 10.0
WINDOW_BYTES = 2**20


class State(NamedTuple):
    y: Array
    slope: Array | None  # at y, where the last step's final stage has already given it


class Position(NamedTuple):
    """All that is needed to go on from some point of a solve."""

    progress: Progress
    state: State


@dataclass(frozen=True)
class ForwardStepper:
    """Advances y' = f(t, y) until each sample has reached or passed `stop`."""

    problem: Problem
    settings: Settings
    stop: Array

    @property
    def control(self) -> Control:
        if self.problem.dt is not None:
            return Fixed(self.problem.dt)
        return Adaptive(self.settings.tableau.error_power, GROWTH, self.problem.dtmax)

    @property
    def max_steps(self) -> int:
        return self.settings.max_steps

    def unfinished(self, t: Array, state: State) -> Array:
        return t < self.stop

    def limit(self, t: Array, state: State) -> Array:
        if not self.problem.jumps.shape[1]:
            return self.problem.end
        return jnp.minimum(jumps_around(self.problem, t, after=True)[1], self.problem.end)

    def attempt(self, t: Array, t_next: Array, state: State, active: Array) -> Trial:
        problem, tableau, h = self.problem, self.settings.tableau, t_next - t
        y = cross_jump(problem, t, state.y)
        bounds = smooth_stretch(problem, t, after=True)
        slopes = stage_slopes(tableau, problem.slope, t, h, y, bounds, state.slope)
        points = control_points(tableau, h, y, slopes)

        if tableau.error is None or problem.dt is not None:
            error = largest(0 * points[-1])
        else:
            # Forcing is what can oscillate between the stages without the state showing it.
            estimate = jnp.abs(combine(tableau.error, slopes))
            if problem.system.uses_time and tableau.guard is not None:
                guard = guard_weight(problem, tableau) * combine(tableau.guard, slopes)
                estimate = jnp.maximum(estimate, jnp.abs(guard))
            motion = h[:, None] * jnp.maximum(jnp.abs(slopes[0]), jnp.abs(slopes[-1]))
            error = state_error(problem, tableau, h[:, None] * estimate, y, points[-1], motion)

        def commit(accepted: Array) -> tuple[State, Step]:
            slope = None if state.slope is None else slopes[tableau.end_stage or 0]
            step = Step(t, jnp.where(accepted, t_next, t), tuple(points))
            return select(accepted, State(points[-1], slope), state), step

        return Trial(error, commit)


def reuses_slope(problem: Problem, settings: Settings) -> bool:
    return settings.tableau.end_stage is not None and not problem.jumps.shape[1]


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
    state = State(problem.y0, slope if reuses_slope(problem, settings) else None)
    ys = jnp.where(problem.ts[..., None] == 0, problem.y0[:, None], jnp.nan)
    return Position(progress, state), ys


def finish(problem: Problem, settings: Settings, position: Position, ys: Array) -> Outcome:
    progress = position.progress
    # Only a loop of fixed length ends while a sample is still running.
    cut_short = (progress.status == Status.OK) & (progress.t < problem.end)
    progress = progress._replace(status=progress.status + Status.MAX_STEPS.value * cut_short)
    frozen = jax.lax.stop_gradient((problem, progress, position.state.y))
    status = diagnose(*frozen)
    return Outcome(ys, progress.t, status, progress.steps, progress.rejected)


def empty_window(problem: Problem, settings: Settings, budget: int = WINDOW_BYTES) -> Step:
    points = len(settings.tableau.dense)
    step_bytes = points * problem.y0.size * problem.y0.dtype.itemsize
    length = min(max(budget // max(step_bytes, 1), 8), 32)
    never = jnp.full((length, len(problem.y0)), jnp.inf, problem.y0.dtype)
    return Step(never, never, (jnp.zeros((length, *problem.y0.shape), problem.y0.dtype),) * points)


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


def integrate(problem: Problem, settings: Settings) -> Outcome:
    """Solve, keeping nothing for a backward pass."""
    stepper = ForwardStepper(problem, settings, problem.end)
    position, ys = begin(problem, settings)
    position, _, ys = jax.lax.while_loop(
        lambda carry: running(stepper, *carry[0]).any(),
        lambda carry: advance_window(stepper, *carry),
        (position, empty_window(problem, settings), ys),
    )
    return finish(problem, settings, position, ys)
