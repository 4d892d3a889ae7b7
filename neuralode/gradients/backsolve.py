"""The augmented system of Chen et al. 2018: state, costate and gradient, all solved backwards.

Steps are controlled on the state and the costate only, the seminorm of Kidger et al. 2021. At each
save the rebuilt state is compared with the forward one, and a drift is a failure.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.batch import select
from neuralode.gradients import backward
from neuralode.gradients.adjoint_error import Estimate, costate_error, slack
from neuralode.gradients.method import Inputs
from neuralode.gradients.reverse import ReverseMode
from neuralode.problem import Outcome, Problem, Settings
from neuralode.solution import Status
from neuralode.stepping.control import Adaptive, Control, Fixed, largest, state_error
from neuralode.stepping.forward import integrate
from neuralode.stepping.jumps import cross_jump, jumps_around, pick, smooth_stretch
from neuralode.stepping.loop import Progress, Trial, march
from neuralode.stepping.runge_kutta import combine, stage_slopes

GROWTH = 4.0
DRIFT_TOLERANCES = 50
FIXED_STEP_DRIFT = 0.1  # fixed steps promise no tolerance, so only a gross drift counts


class State(NamedTuple):
    y: Array
    costate: Array
    gradient: tuple[Array | None, ...]
    save: Array  # the index of the next save on the way back
    y_peak: Array
    costate_peak: Array
    drifted: Array


@dataclass(frozen=True)
class BacksolveStepper:
    problem: Problem
    settings: Settings
    params: tuple[Array | None, ...]
    ys: Array
    ys_bar: Array

    @property
    def control(self) -> Control:
        if self.problem.dt is not None:
            return Fixed(self.problem.dt)
        return Adaptive(self.settings.tableau.error_power, GROWTH, self.problem.dtmax)

    @property
    def max_steps(self) -> int:
        return 2 * self.settings.max_steps + self.problem.ts.shape[1]

    def unfinished(self, t: Array, state: State) -> Array:
        return (state.save >= 0) & ~state.drifted

    def limit(self, t: Array, state: State) -> Array:
        save_time = pick(self.problem.ts, state.save)
        if not self.problem.jumps.shape[1]:
            return -save_time
        return -jnp.maximum(save_time, jumps_around(self.problem, -t, after=False)[0])

    def attempt(self, t: Array, t_next: Array, state: State, active: Array) -> Trial:
        problem, settings, tableau = self.problem, self.settings, self.settings.tableau
        start, end = jnp.where(active, -t, 0), jnp.where(active, -t_next, 0)
        h, y = end - start, select(active, state.y, problem.y0)
        stages = []

        def slope(t: Array, both: Array) -> Array:
            y, costate = both
            value, pullback = jax.vjp(
                lambda y, params: problem.with_params(params).slope(t, y), y, self.params
            )
            stages.append((pullback, costate))
            return jnp.stack([value, -pullback(costate)[0]])

        both = jnp.stack([y, state.costate])
        bounds = smooth_stretch(problem, start, after=False)
        slopes = stage_slopes(tableau, slope, start, h, both, bounds)
        y_new, costate = both + h[:, None] * combine(tableau.b, slopes)
        costate_size = jnp.maximum(jnp.abs(state.costate), jnp.abs(costate))

        if tableau.error is None or problem.dt is not None:
            error = largest(0 * (y_new + costate))
        else:
            y_error, estimate = h[:, None] * combine(tableau.error, slopes)
            error = jnp.maximum(
                state_error(settings, y_error, y, y_new, jnp.inf),
                costate_error(
                    problem, settings, Estimate(estimate, costate_size), state.costate_peak
                ),
            )
        # One sample's NaN would reach the gradient that all share, so then all try again.
        error = jnp.where(jnp.isfinite(error).all(where=active), error, jnp.maximum(error, 1.01))

        def commit(accepted: Array) -> tuple[State, None]:
            weight = jnp.where(accepted, -h, 0)[:, None]
            terms = [
                pullback(float(b) * weight * costate)[1]
                for b, (pullback, costate) in zip(tableau.b, stages)
                if b != 0
            ]
            y, costate_new, jump_term = self.uncross(end, y_new, costate, accepted & (h < 0))
            gradient = jax.tree.map(
                lambda old, *new: old + jnp.where(accepted.any(), sum(new), 0),
                state.gradient,
                *terms,
                jump_term,
            )
            stepped = state._replace(
                y=y,
                costate=costate_new,
                y_peak=jnp.maximum(state.y_peak, jnp.abs(y)),
                costate_peak=jnp.maximum(state.costate_peak, costate_size),
                gradient=(),
            )
            stepped = select(end == pick(problem.ts, state.save), self.at_save(stepped), stepped)
            new = select(accepted, stepped, state._replace(gradient=()))
            return new._replace(gradient=gradient), None

        return Trial(error, commit)

    def uncross(self, t: Array, y: Array, costate: Array, moved: Array) -> tuple:
        """Undo a jump at `t`. Jumps add to the state, so the same amount comes off again."""
        if self.problem.system.at_jump is None:
            return y, costate, jax.tree.map(jnp.zeros_like, self.params)
        before = select(moved, 2 * y - cross_jump(self.problem, t, y), self.problem.y0)
        _, pullback = jax.vjp(
            lambda y, params: cross_jump(self.problem.with_params(params), t, y),
            before,
            self.params,
        )
        pulled, gradient = pullback(select(moved, costate, 0))
        return *select(moved, (before, pulled), (y, costate)), gradient

    def at_save(self, state: State) -> State:
        """Check the rebuilt state, go on from the saved one, and add the loss's cotangent."""
        saved, settings = pick(self.ys, state.save), self.settings
        rtol = DRIFT_TOLERANCES * max(settings.rtol, 10 * self.problem.eps)
        rtol = rtol if self.problem.dt is None else FIXED_STEP_DRIFT
        size = jnp.maximum(state.y_peak, jnp.abs(saved))
        tolerance = (
            min(rtol * slack(saved.shape[1]), max(rtol, 0.5)) * size
            + DRIFT_TOLERANCES * settings.atol
        )
        return state._replace(
            y=saved,
            costate=state.costate + pick(self.ys_bar, state.save),
            save=state.save - 1,
            drifted=~jnp.all(jnp.abs(state.y - saved) <= tolerance, axis=1),
        )


@dataclass(frozen=True)
class Backsolve(ReverseMode):
    """Rebuild the state backwards beside the costate. Keeps no record; fails if the state drifts."""

    name: ClassVar[str] = "backsolve"

    def forward_pass(self, problem: Problem, settings: Settings) -> tuple[Outcome, Outcome]:
        outcome = integrate(problem, settings)
        return outcome, outcome

    def backward_pass(
        self,
        problem: Problem,
        settings: Settings,
        inputs: Inputs,
        record: Outcome,
        seed: backward.Seed,
    ) -> tuple[Progress, Inputs]:
        problem = backward.with_stand_ins(problem, seed.last > 0)
        y, costate = pick(record.ys, seed.last), pick(seed.ys_bar, seed.last)
        gradient = jax.tree.map(jnp.zeros_like, inputs.params)
        undrifted = jnp.zeros(len(y), bool)
        state = State(y, costate, gradient, seed.last - 1, jnp.abs(y), jnp.abs(costate), undrifted)
        mean_step = record.t / jnp.maximum(record.steps, 1)
        start = Progress.start(-pick(problem.ts, seed.last), jnp.where(mean_step > 0, mean_step, 1))
        stepper = BacksolveStepper(problem, settings, inputs.params, record.ys, seed.ys_bar)
        progress, state = march(stepper, start, state)
        # Steps that give out on the way back are the same fault at its worst.
        lost = state.drifted | (progress.status != Status.OK)
        progress = progress._replace(status=jnp.where(lost, Status.DRIFT, 0).astype(jnp.int32))
        return progress, Inputs(state.costate, state.gradient)
