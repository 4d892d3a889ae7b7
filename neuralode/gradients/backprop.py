"""The baseline: JAX differentiates the steps that the forward solve took, whatever they resolve."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.stepping.dense import Step, write_saves
from neuralode.stepping.forward import ForwardStepper, Position, begin, blank_step, finish
from neuralode.stepping.loop import running, trial_step
from neuralode.transforms.method import Gradient, Inputs, checked

DEFAULT_BYTES = 2**23


@dataclass(frozen=True)
class Backprop(Gradient):
    """Differentiate the unrolled steps. Memory is set aside for `max_steps` trials.

    By default each step keeps its start and is redone on the way back. `recompute=False` keeps all
    its intermediate values instead, which takes far more memory.
    """

    recompute: bool = True
    name: ClassVar[str] = "backprop"

    def default_max_steps(self, state_bytes: int) -> int:
        return min(max(DEFAULT_BYTES // (16 * state_bytes), 256), 4096)

    def jvp(self, problem: Problem, settings: Settings, tangents: Inputs) -> tuple[Outcome, Array]:
        if problem.system.events:
            problem = _first_order_only(problem)

        def solve(inputs: Inputs) -> tuple[Array, Outcome]:
            outcome = self._unrolled(inputs.into(problem), settings)
            return outcome.ys, outcome

        _, ys_dot, outcome = jax.jvp(solve, (tangents.of(problem),), (tangents,), has_aux=True)
        ys_dot = jnp.where((problem.ts <= outcome.t[:, None])[..., None], ys_dot, 0)
        return checked(problem, settings, outcome), ys_dot

    def _unrolled(self, problem: Problem, settings: Settings) -> Outcome:
        """The forward solve with scans in place of while loops, in two levels so that the steps
        which are not needed can be skipped a window at a time."""
        stepper = ForwardStepper(problem, settings, problem.end)
        length = min(settings.max_steps, max(16, math.isqrt(settings.max_steps)))

        def if_running(position: Position, work: Callable[[], Any], idle: Any) -> Any:
            return jax.lax.cond(running(stepper, *position).any(), work, lambda: idle)

        def step(position: Position, _: None) -> tuple[Position, Step]:
            def work() -> tuple[Position, Step]:
                progress, state, taken = trial_step(stepper, *position)
                return Position(progress, state), taken

            idle = position, blank_step(problem, settings, position.progress.t)
            return if_running(position, work, idle)

        def window(carry: tuple[Position, Array], _: None) -> tuple[tuple[Position, Array], None]:
            position, ys = carry

            def work() -> tuple[Position, Array]:
                body = jax.checkpoint(step, prevent_cse=False) if self.recompute else step
                reached, steps = jax.lax.scan(body, position, length=length)
                span = position.progress.t, reached.progress.t
                return reached, write_saves(ys, problem.ts, steps, *span, chunked=False)

            return if_running(position, work, carry), None

        windows = math.ceil(settings.max_steps / length)
        (position, ys), _ = jax.lax.scan(window, begin(problem, settings), length=windows)
        return finish(problem, position, ys)


@jax.custom_jvp
def _first_order_only(problem: Problem) -> Problem:
    return problem


@_first_order_only.defjvp
def _refuse(primals: tuple, tangents: tuple) -> tuple:
    raise ValueError(
        "gradient='backprop' does not support second derivatives through events. Use "
        "gradient='adjoint', the default"
    )
