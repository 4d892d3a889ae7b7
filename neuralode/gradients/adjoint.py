"""The default gradient: the adjoint ODE, solved along the recorded trajectory under error control.

    d costate / dt  = -(df/dy)^T costate         plus a jump of ys_bar[k] at each ts[k]
    d gradient / dt = -(df/dparams)^T costate

docs/adjoint.md derives these in the same names.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.batch import select
from neuralode.gradients.adjoint_error import ErrorCheck, StepError, Terms
from neuralode.gradients.backward import Pullback, Seed, linearise, pull_through_jump
from neuralode.gradients.method import Inputs, Moving
from neuralode.gradients.reverse import ReverseMode
from neuralode.problem import Outcome, Problem, Settings
from neuralode.solution import Status
from neuralode.stepping.control import Adaptive, Control, Retrace, largest
from neuralode.stepping.dense import Step, point_cotangents, step_containing
from neuralode.stepping.loop import Progress, Trial, march
from neuralode.stepping.record import Record, integrate_recording, rewind
from neuralode.stepping.runge_kutta import stage_slopes
from neuralode.stepping.sums import combine, total
from neuralode.stepping.tableau import Tableau

# Slow growth, so that one estimate that is small by luck cannot license a far too long step.
GROWTH = 2.0
MOST_STACKED_PARAMETERS = 50_000


def adjoint_stages(
    tableau: Tableau, pullbacks: list[Pullback], h: Array, sources: list[Array]
) -> Terms:
    """One step of the adjoint ODE: the forward tableau, transposed and run from last to first.

    `sources[i]` is the costate that acts on stage i directly. Returns what each stage adds to the
    costate and to the gradient.
    """
    to_costate: list[Array] = []
    to_gradient: list[Moving] = []
    for i in reversed(range(len(pullbacks))):
        stage_costate = combine([1, *tableau.a[i + 1 :, i]], [sources[i], *to_costate])
        costate_term, gradient_term = pullbacks[i](h[:, None] * stage_costate)
        to_costate.insert(0, costate_term)
        to_gradient.insert(0, gradient_term)
    return to_costate, to_gradient


def _run(stages: Callable[..., Terms], sources: list[list[Array]], stacked: bool) -> list[Terms]:
    """Run several sets of sources through the stages. Stacked, they share small matrix products."""
    if len(sources) == 1 or not stacked:
        return [stages(x) for x in sources]
    terms = jax.vmap(stages)([jnp.stack(same_stage) for same_stage in zip(*sources)])
    return [jax.tree.map(operator.itemgetter(i), terms) for i in range(len(sources))]


class State(NamedTuple):
    costate: Array
    gradient: Moving
    peak: Array  # the largest that each component of the costate has been
    glimpsed: Moving  # how large trial steps have shown each entry of the gradient to get
    events: Array  # how many crossings lie before the costate


@dataclass(frozen=True)
class AdjointStepper:
    """Carries the costate back through one window, in the forward steps or in parts of them."""

    problem: Problem
    settings: Settings
    params: Moving
    ys_bar: Array
    window: Step

    @property
    def control(self) -> Control:
        if self.problem.dt is not None:
            return Retrace(self.problem.dt)
        return Adaptive(self.settings.tableau.error_power, GROWTH)

    @property
    def max_steps(self) -> int:
        return 2 * self.settings.max_steps

    def unfinished(self, t: Array, state: State) -> Array:
        return -t > self.window.start[0]

    def limit(self, t: Array, state: State) -> Array:
        return -step_containing(self.window, -t).start

    def attempt(self, t: Array, t_next: Array, state: State, active: Array) -> Trial:
        problem, tableau = self.problem, self.settings.tableau
        recorded = step_containing(self.window, -t)
        # Idle samples take a step of no length at their start, where the field is finite.
        start, end = jnp.where(active, -t_next, 0), jnp.where(active, -t, 0)
        y, y_end = select(active, (recorded(start), recorded.points[-1]), (problem.y0,) * 2)
        h = end - start

        # Redo the step forwards, keeping the field's transposed Jacobians at each stage.
        evaluate, pullbacks = linearise(problem, self.params)
        slopes = stage_slopes(tableau, problem, start, h, y, evaluate=evaluate)
        stages = functools.partial(adjoint_stages, tableau, pullbacks, h)

        # The loss reaches the step through its end, and through the saves that lie inside it.
        crossing, events = recorded.crossing, state.events
        if crossing is not None:
            # Counted, not timed: a replay may place an event a rounding error away.
            events, due = crossing.earlier, active & (crossing.earlier < state.events)
            crossing = select(due, crossing, jax.tree.map(jnp.zeros_like, crossing))
        through_jump = pull_through_jump(problem, self.params, end, y_end, crossing)
        points_bar = point_cotangents(self.ys_bar, problem.ts, start, end, len(tableau.dense) - 1)
        points_bar[-1] += through_jump(select(active, state.costate, 0))[0]

        def sources(entering: list[Array]) -> list[Array]:
            return [combine(weights, entering) for weights in tableau.dense.T]

        solved = None
        if problem.dt is not None:
            exact = jax.tree.map(lambda _: jnp.zeros(()), self.params)
            error = StepError(largest(0 * state.costate), exact, state.peak, state.glimpsed)
        else:
            size = jnp.abs(y) + h[:, None] * jnp.abs(slopes[0])
            check = ErrorCheck(problem, tableau, pullbacks, end, h, size, points_bar, *state[1:4])
            # Samples add to one gradient, so they must pass the check first. A lone one need not.
            alone, stacked = len(y) == 1, check.entries <= MOST_STACKED_PARAMETERS
            results = _run(stages, check.sources() + [sources(points_bar)] * alone, stacked)
            solved = results.pop() if alone else None
            error = check.judge(results)

        def commit(accepted: Array) -> tuple[State, None]:
            entering = select(accepted, points_bar, [0] * len(points_bar))
            to_costate, to_gradient = solved or stages(sources(entering))
            to_gradient.append(through_jump(select(accepted, state.costate, 0))[1])
            costate = select(accepted, total([*entering, *to_costate]), state.costate)
            # A rejected step adds zero times its Jacobian, which need not be finite.
            gradient = jax.tree.map(
                lambda so_far, ratio, *terms: (
                    so_far + select((ratio <= 1) & accepted.any(), total(terms), 0)
                ),
                *(state.gradient, error.of_params, *to_gradient),
            )
            peak = select(accepted, jnp.maximum(state.peak, error.costate_size), state.peak)
            return State(
                costate, gradient, peak, error.glimpsed, select(accepted, events, state.events)
            ), None

        # A whole forward step that passes speaks for the next whole one, whatever its length.
        whole = (start == recorded.start) & (end == recorded.end) & (error.ratio <= 1)
        return Trial(jnp.where(whole, 0, error.ratio), commit)


@dataclass(frozen=True)
class Adjoint(ReverseMode):
    """Solve the adjoint ODE along the recorded trajectory, under error control.

    `budget` is the record's target size in bytes. A larger one redoes less of a long solve.
    """

    budget: int = 2**21
    name: ClassVar[str] = "adjoint"

    def forward_pass(self, problem: Problem, settings: Settings) -> tuple[Outcome, Record]:
        return integrate_recording(problem, settings, self.budget)

    def backward_pass(
        self, problem: Problem, settings: Settings, params: Moving, record: Record, seed: Seed
    ) -> tuple[Progress, Inputs]:
        def remaining(progress: Progress) -> Array:
            return jnp.where(progress.status == Status.OK, -progress.t, 0)

        def through_window(carry: tuple[Progress, State, Record]) -> tuple[Progress, State, Record]:
            progress, state, record = carry
            record = rewind(problem, settings, record, remaining(progress))
            stepper = AdjointStepper(problem, settings, params, seed.ys_bar, record.window)
            return (*march(stepper, progress, state), record)

        zero = jnp.zeros_like(problem.y0)
        nothing = jax.tree.map(jnp.zeros_like, params)
        state = State(zero, nothing, zero, nothing, jnp.zeros_like(seed.last))
        progress, state, _ = jax.lax.while_loop(
            lambda carry: (remaining(carry[0]) > 0).any(),
            through_window,
            (Progress.start(-seed.start, problem.end), state, record),
        )
        return progress, Inputs(state.costate, state.gradient)
