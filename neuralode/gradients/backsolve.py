"""The augmented system of Chen et al. 2018: state, costate and gradient, all solved backwards.

Steps are controlled on the state and the costate only, the seminorm of Kidger et al. 2021. At each
save the rebuilt state is compared with the forward one, and a drift is a failure.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.core.solution import Status
from neuralode.gradients.adjoint.error_control import Estimate, costate_error, slack
from neuralode.stepping.control import Control, control_for, largest, state_error
from neuralode.stepping.forward import integrate
from neuralode.stepping.jumps import cross_jump, pick, previous_jump
from neuralode.stepping.loop import Progress, Trial, march
from neuralode.stepping.runge_kutta import Stage, stage_slopes
from neuralode.stepping.sums import combine, total
from neuralode.transforms.backward import Seed, linearise, pull_through_jump
from neuralode.transforms.method import Inputs, Moving
from neuralode.transforms.reverse import ReverseMode

GROWTH = 4.0
DRIFT_TOLERANCES = 50
GROSS_DRIFT = 0.1  # of the state's size: the bound for fixed steps, which promise no tolerance


class Sample(NamedTuple):
    y: Array
    costate: Array
    save: Array  # the index of the next save on the way back
    y_peak: Array
    costate_peak: Array
    drifted: Array


State = tuple[Sample, Moving]  # and the gradient so far


@dataclass(frozen=True)
class BacksolveStepper:
    problem: Problem
    settings: Settings
    params: Moving
    ys: Array
    ys_bar: Array

    @property
    def control(self) -> Control:
        return control_for(self.problem, self.settings.tableau, GROWTH)

    @property
    def max_steps(self) -> int:
        return 2 * self.settings.max_steps + self.problem.ts.shape[1]

    def unfinished(self, t: Array, state: State) -> Array:
        return (t < 0) & ~state[0].drifted

    def limit(self, t: Array, h: Array, state: State) -> Array:
        save_time = pick(self.problem.ts, state[0].save)
        return -jnp.maximum(save_time, previous_jump(self.problem, -t))

    def attempt(self, t: Array, t_next: Array, state: State, active: Array) -> Trial:
        problem, tableau, (sample, gradient) = self.problem, self.settings.tableau, state
        start, end = jnp.where(active, -t, 0), jnp.where(active, -t_next, 0)
        h = (end - start)[:, None]
        evaluate, pullbacks = linearise(problem, self.params)
        stage_costates = []

        def augmented(stage: Stage, both: Array) -> Array:
            y, costate = both
            stage_costates.append(costate)
            return jnp.stack([evaluate(stage, y), -pullbacks[-1](costate)[0]])

        both = jnp.stack(select(active, (sample.y, sample.costate), (problem.y0, 0)))
        slopes = stage_slopes(tableau, problem, start, h[:, 0], both, evaluate=augmented)
        y, costate = both + h * combine(tableau.b, slopes)
        costate_size = jnp.maximum(jnp.abs(sample.costate), jnp.abs(costate))

        error = largest(0 * (y + costate))
        if tableau.error is not None and problem.dt is None:
            of_y, of_costate = h * combine(tableau.error, slopes)
            estimate = Estimate(of_costate, costate_size)
            error += jnp.maximum(
                state_error(
                    problem, tableau, of_y, both[0], y, jnp.maximum(jnp.abs(y), sample.y_peak)
                ),
                costate_error(problem, estimate, sample.costate_peak, slack(y.shape[1])),
            )
        # One sample's NaN would reach the gradient that all share, so then all try again.
        error = jnp.where(jnp.isfinite(error).all(where=active), error, jnp.maximum(error, 1.01))

        def commit(accepted: Array) -> tuple[State, None]:
            terms = [
                pullback(select(accepted, -float(b) * h * stage_costate, 0))[1]
                for b, pullback, stage_costate in zip(tableau.b, pullbacks, stage_costates)
                if b != 0
            ]
            # Jumps add to the state, so the same amount comes off again.
            crossed = accepted & (end < start) & (end > 0)
            before = select(crossed, y - (cross_jump(problem, end, y) - y), problem.y0)
            pulled, jump_term = pull_through_jump(problem, self.params, end, before)(
                select(crossed, costate, 0)
            )
            stepped = Sample(
                select(crossed, before, y),
                select(crossed, pulled, costate),
                sample.save,
                jnp.maximum(sample.y_peak, jnp.abs(y)),
                jnp.maximum(sample.costate_peak, costate_size),
                sample.drifted,
            )
            stepped = select(end == pick(problem.ts, sample.save), self.at_save(stepped), stepped)
            new_gradient = jax.tree.map(
                lambda so_far, *terms: so_far + jnp.where(accepted.any(), total(terms), 0),
                *(gradient, *terms, jump_term),
            )
            return (select(accepted, stepped, sample), new_gradient), None

        return Trial(error, commit)

    def at_save(self, sample: Sample) -> Sample:
        """Check the rebuilt state, go on from the saved one, and add the loss's cotangent."""
        problem, saved = self.problem, pick(self.ys, sample.save)
        t = pick(problem.ts, sample.save)
        expected = select(t > 0, saved, cross_jump(problem, t, saved))
        spread = min(saved.shape[1] ** 0.5, 10)  # among many components, some are small by chance
        rtol = DRIFT_TOLERANCES * jnp.maximum(problem.rtol, 10 * problem.eps)
        rtol = jnp.minimum(rtol * spread, jnp.maximum(rtol, 5 * GROSS_DRIFT))
        size = jnp.maximum(sample.y_peak, jnp.abs(expected))
        tolerance = (rtol if problem.dt is None else GROSS_DRIFT * spread) * size
        close = jnp.abs(sample.y - expected) <= tolerance + DRIFT_TOLERANCES * problem.atol
        return sample._replace(
            y=saved,
            costate=sample.costate + pick(self.ys_bar, sample.save),
            save=sample.save - 1,
            drifted=~close.all(axis=1),
        )


@dataclass(frozen=True)
class Backsolve(ReverseMode):
    """Rebuild the state backwards beside the costate. Keeps no record; fails on drift."""

    name: ClassVar[str] = "backsolve"
    unsupported: ClassVar[frozenset[str]] = frozenset({"events", "implicit solvers"})

    def forward_pass(self, problem: Problem, settings: Settings) -> tuple[Outcome, Outcome]:
        outcome = integrate(problem, settings)
        return outcome, outcome

    def backward_pass(
        self, problem: Problem, settings: Settings, params: Moving, record: Outcome, seed: Seed
    ) -> tuple[Progress, Inputs]:
        y, costate = pick(record.ys, seed.last), pick(seed.ys_bar, seed.last)
        undrifted = jnp.zeros(len(y), bool)
        sample = Sample(y, costate, seed.last - 1, jnp.abs(y), jnp.abs(costate), undrifted)
        mean_step = record.t / jnp.maximum(record.steps, 1)
        progress, (sample, gradient) = march(
            BacksolveStepper(problem, settings, params, record.ys, seed.ys_bar),
            Progress.start(-pick(problem.ts, seed.last), jnp.where(mean_step > 0, mean_step, 1)),
            (sample, jax.tree.map(jnp.zeros_like, params)),
        )
        # Steps that give out on the way back are the same fault at its worst.
        lost = sample.drifted | (progress.status != Status.OK)
        progress = progress._replace(status=jnp.where(lost, Status.DRIFT, 0).astype(jnp.int32))
        return progress, Inputs(sample.costate, gradient)
