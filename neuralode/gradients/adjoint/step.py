"""The default gradient: the adjoint ODE, solved along the recorded trajectory under error control.

    d costate / dt  = -(df/dy)^T costate         plus a jump of ys_bar[k] at each ts[k]
    d gradient / dt = -(df/dparams)^T costate

docs/adjoint.md derives these in the same names.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.core.solution import Status
from neuralode.gradients.adjoint.error_control import ErrorCheck, Scales, Terms
from neuralode.gradients.adjoint.rules import Rule, continuous_rule, discrete_rule
from neuralode.stepping.control import Adaptive, Control, Retrace, largest
from neuralode.stepping.dense import Step, fraction, point_cotangents, step_containing
from neuralode.stepping.jumps import count_before, pick, smooth_stretch
from neuralode.stepping.loop import Progress, Trial, march
from neuralode.stepping.record import Record, integrate_recording, rewind
from neuralode.stepping.runge_kutta import stage_slopes
from neuralode.stepping.sums import combine, total
from neuralode.transforms.backward import (
    Pullback,
    Seed,
    held_back,
    keep_accepted,
    linearise,
    pull_through_jump,
)
from neuralode.transforms.method import Inputs, Moving
from neuralode.transforms.reverse import ReverseMode

# Slow growth, so that one estimate that is small by luck cannot license a far too long step.
GROWTH = 2.0


def adjoint_stages(rule: Rule, pullbacks: list[Pullback], h: Array, sources: list[Array]) -> Terms:
    """One step of the adjoint ODE: what each stage adds to the costate and to the gradient."""
    to_costate: list[Array] = []
    to_gradient: list[Moving] = []
    for source, row, pullback in zip(sources, rule.a, pullbacks):
        stage_costate = combine([1, *row], [source, *to_costate])
        costate_term, gradient_term = pullback(h[:, None] * stage_costate)
        to_costate.append(costate_term)
        to_gradient.append(gradient_term)
    return to_costate, to_gradient


class State(NamedTuple):
    costate: Array
    gradient: Moving
    scales: Scales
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
        return 2 * self.settings.max_steps + self.problem.ts.shape[1]

    @property
    def discrete(self) -> bool:
        """Fixed steps promise their own derivative, and stiff states do not interpolate well."""
        return self.problem.dt is not None or self.settings.tableau.implicit

    def unfinished(self, t: Array, state: State) -> Array:
        return -t > self.window.start[0]

    def limit(self, t: Array, h: Array, state: State) -> Array:
        start, ts = step_containing(self.window, -t).start, self.problem.ts
        if self.discrete or ts.shape[1] <= 2:
            return -start
        # Passing a save costs accuracy, so stop at one that has no other within a step of it.
        index = count_before(ts, -t, inclusive=False) - 1
        lone = pick(ts, index) - pick(ts, jnp.maximum(index - 1, 0)) > h
        return -jnp.where(lone, jnp.maximum(start, pick(ts, index)), start)

    def linearised(self, recorded: Step, start: Array, h: Array) -> tuple[Rule, list[Pullback]]:
        """The rule for a step, and the field's transposed Jacobians at each of its stages."""
        problem, tableau = self.problem, self.settings.tableau
        evaluate, pullbacks = linearise(problem, self.params)
        if self.discrete:
            stage_slopes(tableau, problem, start, h, recorded(start), evaluate=evaluate)
            return discrete_rule(tableau), pullbacks[::-1]
        bounds = smooth_stretch(problem, start, after=True)
        first, last = (fraction(recorded.start, recorded.end, t) for t in (start, start + h))

        def pullback_at(node: float) -> Pullback:
            t, y = start + (1 - node) * h, recorded.at_fraction(last - node * (last - first))
            evaluate(lambda varied, y: varied.slope(jnp.clip(t, *bounds), y), y)
            return pullbacks.pop()

        at_node = {node: pullback_at(node) for node in sorted(set(tableau.c.tolist()))}
        return continuous_rule(tableau), [at_node[node] for node in tableau.c]

    def attempt(self, t: Array, t_next: Array, state: State, active: Array) -> Trial:
        problem, recorded = self.problem, step_containing(self.window, -t)
        # Idle samples take a step of no length at their start, where the field is finite.
        start, end = jnp.where(active, -t_next, 0), jnp.where(active, -t, 0)
        recorded = recorded._replace(
            start=jnp.where(active, recorded.start, 0),
            end=jnp.where(active, recorded.end, 0),
            points=tuple(select(active, point, problem.y0) for point in recorded.points),
        )
        rule, pullbacks = self.linearised(recorded, start, end - start)

        # The loss reaches the step through its end, and through the saves that lie inside it.
        crossing, events = recorded.crossing, state.events
        if crossing is not None:
            # Counted, not timed: a replay may place an event a rounding error away.
            events, due = crossing.earlier, active & (crossing.earlier < state.events)
            crossing = select(due, crossing, jax.tree.map(jnp.zeros_like, crossing))
        through_jump = pull_through_jump(problem, self.params, end, recorded.points[-1], crossing)
        arriving, jump_term = through_jump(select(active, state.costate, 0))
        points_bar = point_cotangents(self.ys_bar, problem.ts, start, end, rule.degree)
        points_bar[-1] += arriving

        def stages(sources: list[Array]) -> Terms:
            return adjoint_stages(rule, pullbacks, end - start, sources)

        to_costate, to_gradient = stages([combine(row, points_bar) for row in rule.sources])
        costate = total(points_bar) + combine(rule.b, to_costate)
        gradient = jax.tree.map(
            lambda so_far, at_jump, *terms: so_far + at_jump + combine(rule.b, terms),
            *(state.gradient, jump_term, *to_gradient),
        )

        error, scales = largest(0 * costate), state.scales
        if problem.dt is None:
            check = ErrorCheck(
                problem, self.settings.tableau, recorded, start, end, points_bar, state.gradient
            )
            if self.discrete:
                error, scales = check.of_transposed(stages, pullbacks[0], scales)
            else:
                error, scales = check.of_embedded((to_costate, to_gradient), scales)

        def commit(accepted: Array) -> tuple[State, None]:
            return State(
                select(accepted, costate, state.costate),
                keep_accepted(problem, accepted, gradient, state.gradient),
                scales._replace(peak=select(accepted, scales.peak, state.scales.peak)),
                select(accepted, events, state.events),
            ), None

        # A whole forward step that passes speaks for the next whole one, whatever its length.
        whole = (start == recorded.start) & (end == recorded.end) & (error <= 1)
        held = held_back(problem, self.params, active & (error > 1))
        return Trial(jnp.where(whole, 0, error), commit, held=held)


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
        state = State(zero, nothing, Scales(zero, nothing), jnp.zeros_like(seed.last))
        progress, state, _ = jax.lax.while_loop(
            lambda carry: (remaining(carry[0]) > 0).any(),
            through_window,
            (Progress.start(-seed.start, problem.end), state, record),
        )
        return progress, Inputs(state.costate, state.gradient)
