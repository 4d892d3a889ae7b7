"""The adjoint of a stochastic solve: each recorded step, transposed, with the noise that it had.

That is the exact derivative of the computed path, in the drift and in the diffusion.
"""

import jax
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.problem import PerSample
from neuralode.gradients.adjoint.stepper import AdjointState, AdjointStepper
from neuralode.stepping.control import largest
from neuralode.stepping.dense import point_cotangents, step_containing
from neuralode.stepping.loop import Trial
from neuralode.stepping.stochastic.schemes import SCHEMES
from neuralode.stepping.stochastic.step import NoisyStep, advance
from neuralode.stepping.sums import total
from neuralode.transforms.backward import keep_accepted, pull_through_jump


class NoisyAdjointStepper(AdjointStepper):
    """The costate belongs to the earliest node that the pass has stepped back to."""

    def attempt(self, t: PerSample, t_next: PerSample, state: AdjointState, active: Array) -> Trial:
        problem, recorded = self.problem, step_containing(self.window, -t)
        assert problem.system.diffusion is not None
        # Idle samples take a step of no length at their start, where the field is finite.
        start, end = select(active, (-t_next, -t), (0, 0))
        step = select(active, recorded.noisy, NoisyStep.blank(problem))

        y, pullback = jax.vjp(
            lambda y, params: advance(problem.with_params(params), step._replace(y=y), start),
            *(step.y, self.params),
        )
        arriving, at_jump = pull_through_jump(problem, self.params, end, y)(
            select(step.onto_node, state.costate, 0)
        )
        (from_saves,) = point_cotangents(self.ys_bar, problem.ts, start, end, 0)
        costate, terms = pullback(arriving + from_saves)
        costate += select(~step.onto_node, state.costate, 0)
        gradient = jax.tree.map(lambda *x: total(x), state.gradient, terms, at_jump)

        def commit(accepted: Array) -> tuple[AdjointState, None]:
            gathered = keep_accepted(problem, accepted, gradient, state.gradient)
            new = select(accepted, costate, state.costate)
            return state._replace(costate=new, gradient=gathered), None

        evaluations = SCHEMES[problem.system.diffusion.scheme].evaluations
        return self._shown(Trial(largest(0 * costate), commit, evaluations), end, y, arriving)
