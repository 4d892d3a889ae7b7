"""The default gradient: the adjoint ODE, solved along the recorded trajectory under error control.

    d costate / dt  = -(df/dy)^T costate         plus a jump of ys_bar[k] at each ts[k]
    d gradient / dt = -(df/dparams)^T costate

docs/adjoint.md derives these in the same names.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralode.batch import along, select
from neuralode.gradients import backward
from neuralode.gradients.adjoint_error import Estimate, costate_error, parameter_error
from neuralode.gradients.method import Inputs, checked
from neuralode.gradients.reverse import ReverseMode
from neuralode.problem import Outcome, Problem, Settings
from neuralode.solution import Status
from neuralode.stepping.control import Adaptive, Control, Retrace, largest
from neuralode.stepping.dense import Step, point_cotangents, step_containing
from neuralode.stepping.jumps import cross_jump, smooth_stretch
from neuralode.stepping.loop import Progress, Trial, march
from neuralode.stepping.record import Record, integrate_recording, rewind
from neuralode.stepping.runge_kutta import combine, stage_slopes
from neuralode.stepping.tableau import Tableau

# Slow growth, so that one estimate that is small by luck cannot license a far too long step.
GROWTH = 2.0
Moving = tuple[Array | None, ...]  # the differentiated parameters, or their gradient
Pullback = Callable[[Array], tuple[Array, Moving]]  # v -> ((df/dy)^T v, (df/dparams)^T v)


def transposed_stages(
    tableau: Tableau, pullbacks: list[Pullback], h: Array, sources: list[Array]
) -> tuple[list[Array], list[Moving]]:
    """The stages of the adjoint ODE: the forward tableau, transposed and run from last to first.

    `sources[i]` is the costate that acts on stage i directly. Returns each stage's increment to the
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


class State(NamedTuple):
    costate: Array
    gradient: Moving
    peak: Array  # the largest that each component of the costate has been


@dataclass(frozen=True)
class AdjointStepper:
    """Carries the costate back through one window, in the forward steps or in parts of them."""

    problem: Problem
    settings: Settings
    params: Moving
    ys_bar: Array
    window: Step
    max_steps: int

    @property
    def control(self) -> Control:
        if self.problem.dt is not None:
            return Retrace(self.problem.dt)
        return Adaptive(self.settings.tableau.error_power, GROWTH)

    def unfinished(self, t: Array, state: State) -> Array:
        return -t > self.window.start[0]

    def limit(self, t: Array, state: State) -> Array:
        return -step_containing(self.window, -t).start

    def attempt(self, t: Array, t_next: Array, state: State, active: Array) -> Trial:
        problem, tableau = self.problem, self.settings.tableau
        recorded = step_containing(self.window, -t)
        # Idle samples take a step of no length at their start, where the field is known to be finite.
        start, end = jnp.where(active, -t_next, 0), jnp.where(active, -t, 0)
        y, h = select(active, recorded(start), problem.y0), end - start
        slopes, pullbacks = self.linearise(start, h, y)

        costate, jump_gradient = self.uncross(end, recorded.points[-1], state.costate, active)
        points_bar = point_cotangents(self.ys_bar, problem.ts, start, end, len(tableau.dense) - 1)
        points_bar[-1] += costate
        error, copy_errors, size = self.error(state, pullbacks, points_bar, end, h, y, slopes[0])

        def commit(accepted: Array) -> tuple[State, None]:
            seen = select(accepted, points_bar, [0] * len(points_bar))
            sources = [combine(weights, seen) for weights in tableau.dense.T]
            to_costate, to_gradient = transposed_stages(tableau, pullbacks, h, sources)
            costate = _total(*seen, *to_costate)
            increment = jax.tree.map(_total, *to_gradient, jump_gradient(accepted))
            # A rejected step adds zero times its Jacobian, which may not be finite.
            increment = jax.tree.map(lambda e, x: select(e <= 1, x, 0), copy_errors, increment)
            gradient = jax.tree.map(jnp.add, state.gradient, increment)
            peak = jnp.maximum(state.peak, size)
            costate, peak = select(accepted, (costate, peak), (state.costate, state.peak))
            return State(costate, gradient, peak), None

        return Trial(error, commit)

    def linearise(self, t: Array, h: Array, y: Array) -> tuple[list[Array], list[Pullback]]:
        """Redo a forward step, keeping the field's transposed Jacobians at each stage."""
        pullbacks: list[Pullback] = []

        def slope(t: Array, y: Array) -> Array:
            value, pullback = jax.vjp(
                lambda y, params: self.problem.with_params(params).slope(t, y), y, self.params
            )
            pullbacks.append(pullback)
            return value

        bounds = smooth_stretch(self.problem, t, after=True)
        return stage_slopes(self.settings.tableau, slope, t, h, y, bounds), pullbacks

    def uncross(self, t: Array, y: Array, costate: Array, active: Array) -> tuple[Array, Callable]:
        """Pull the costate back through a jump at `t`. The gradient's share awaits acceptance."""
        if self.problem.system.at_jump is None:
            return costate, lambda accepted: jax.tree.map(jnp.zeros_like, self.params)
        y = select(active, y, self.problem.y0)
        _, pullback = jax.vjp(
            lambda y, params: cross_jump(self.problem.with_params(params), t, y), y, self.params
        )
        return pullback(costate)[0], lambda accepted: pullback(select(accepted, costate, 0))[1]

    def error(
        self,
        state: State,
        pullbacks: list[Pullback],
        points_bar: list[Array],
        t: Array,
        h: Array,
        y: Array,
        slope: Array,
    ) -> tuple[Array, Any, Array]:
        problem, settings, tableau = self.problem, self.settings, self.settings.tableau
        if problem.dt is not None or tableau.error is None:
            zero = jax.tree.map(lambda _: jnp.zeros((), y.dtype), self.params)
            return largest(0 * slope), zero, state.peak
        degree = len(points_bar) - 1
        size = combine(np.linspace(0, 1, degree + 1) ** 0.3, [jnp.abs(x) for x in points_bar])
        probe = select(h > 0, jnp.copysign(size, _total(*points_bar[1:])), 0)
        sources = [float(weight) * probe for weight in tableau.error]
        to_costate, to_gradient = transposed_stages(tableau, pullbacks, h, sources)

        def estimate(*terms: Array) -> Estimate:
            return Estimate(
                _total(*terms), _total(*map(jnp.abs, terms)) / float(abs(tableau.error).sum())
            )

        of_costate = estimate(*to_costate)
        size += of_costate.size
        error = costate_error(problem, settings, Estimate(of_costate.error, size), state.peak)
        unit = (
            jnp.abs(y)
            + h[:, None] * jnp.abs(slope)
            + settings.atol / max(settings.rtol, problem.eps)
        )
        loss_scale = jnp.sum(jnp.maximum(state.peak, jnp.abs(probe)) * unit, axis=1)
        clock_noise = jnp.where(h > 0, problem.eps * t / h, 0)
        clock_noise = jnp.where(h > 0, clock_noise, 0)
        copy_errors = []
        for param, levels, gradient, *terms in zip(
            self.params, problem.batch.levels, state.gradient, *to_gradient
        ):
            if param is None:
                copy_errors.append(None)
                continue
            ratio = parameter_error(
                problem,
                settings,
                estimate(*terms),
                gradient,
                param,
                levels,
                loss_scale,
                clock_noise,
            )
            copy_errors.append(ratio)
            error = jnp.maximum(error, problem.batch.to_samples(ratio, levels))
        return error, tuple(copy_errors), size


def _total(*terms: Array) -> Array:
    return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class Adjoint(ReverseMode):
    """Solve the adjoint ODE along the recorded trajectory, under error control.

    `budget` is the size in bytes that the record aims for. A larger one redoes less of a long solve.
    """

    budget: int = 2**21
    name: ClassVar[str] = "adjoint"

    def forward_pass(self, problem: Problem, settings: Settings) -> tuple[Outcome, Record]:
        return integrate_recording(problem, settings, self.budget)

    def backward_pass(
        self,
        problem: Problem,
        settings: Settings,
        inputs: Inputs,
        record: Record,
        seed: backward.Seed,
    ) -> tuple[Progress, Inputs]:
        t = seed.start
        problem = backward.with_stand_ins(problem, t > 0)

        def remaining(progress: Progress) -> Array:
            return jnp.where(progress.status == Status.OK, -progress.t, 0)

        def through_window(carry: tuple[Progress, State, Record]) -> tuple[Progress, State, Record]:
            progress, state, record = carry
            record = rewind(problem, settings, record, remaining(progress))
            stepper = AdjointStepper(
                problem, settings, inputs.params, seed.ys_bar, record.window, 2 * settings.max_steps
            )
            return (*march(stepper, progress, state), record)

        zero = jnp.zeros_like(problem.y0)
        state = State(zero, jax.tree.map(jnp.zeros_like, inputs.params), zero)
        progress, state, _ = jax.lax.while_loop(
            lambda carry: (remaining(carry[0]) > 0).any(),
            through_window,
            (Progress.start(-t, problem.end), state, record),
        )
        stepper = AdjointStepper(problem, settings, inputs.params, seed.ys_bar, record.window, 0)
        costate, jump_gradient = stepper.uncross(0 * t, problem.y0, state.costate, t > 0)
        gradient = jax.tree.map(jnp.add, state.gradient, jump_gradient(t > 0))
        at_start = jnp.sum(seed.ys_bar, axis=1, where=problem.ts[..., None] == 0)
        return progress, Inputs(costate + at_start, gradient)
