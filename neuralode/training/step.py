"""One compiled training step: evaluate the loss on a batch, then let the optimiser move."""

import functools
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.core.solution import Work
from neuralode.training.checkpoint import History, RunPosition
from neuralode.training.compiling import compile_timed, jit_for_one_use
from neuralode.training.failures import Diagnosis
from neuralode.training.objective import Objective, batch_length, step_key
from neuralode.training.optimisers import (
    Evaluation,
    Optimiser,
    OptimiserState,
    Verdict,
)
from neuralode.training.parallel import Devices

FIRST_STEP_LIMIT = 64
LAST_STEP_LIMIT = 65_536


class StepResult(NamedTuple):
    state: OptimiserState
    gradient: PyTree
    loss: float
    solved: bool
    verdict: Verdict
    seconds: float


class TrainingStep:
    """Compiles the step once for each shape of batch, and notes the cost in `history`."""

    def __init__(
        self,
        objective: Objective,
        optimiser: Optimiser,
        options: Mapping[str, Any],
        devices: Devices,
        history: History,
    ) -> None:
        self.objective = objective
        self.optimiser = optimiser
        self.devices = devices
        self.history = history
        self._options, self._diagnosis = dict(options), Diagnosis(objective, jax.grad)
        self._frozen = eqx.filter(objective.params, eqx.is_inexact_array, inverse=True)
        self._programs: dict[tuple[Any, ...], jax.stages.Compiled] = {}
        unlimited = {**options, "gradient": "adjoint", "max_steps": LAST_STEP_LIMIT, "throw": False}
        self._passes: list[Work] = []
        self._unlimited_loss = jit_for_one_use(
            functools.partial(
                self._mean_loss, **unlimited, monitor=lambda w: self._passes.append(w)
            )
        )
        # Backprop pays for every step that `max_steps` allows, so its limit starts low and grows.
        self._fits_limit = options.get("gradient") == "backprop" and "max_steps" not in options

    def whole(self, params: PyTree) -> PyTree:
        """The trained arrays, joined with the rest of the user's parameters."""
        return eqx.combine(params, self._frozen)

    def options(self, position: RunPosition) -> dict[str, Any]:
        limit = {"max_steps": position.step_limit} if self._fits_limit else {}
        return self._options | limit

    def __call__(self, position: RunPosition, batch: PyTree, factor: float) -> StepResult:
        arguments = (
            position.state,
            self.devices.deal(batch),
            *self.devices.replicate((position.key, np.int32(position.step), np.float32(factor))),
        )
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(batch))
        name = (shapes, position.step_limit)
        if name not in self._programs:
            self._programs[name] = self._compile(name, arguments, position, batch_length(batch))
        began = time.perf_counter()
        state, gradient, report = self._programs[name](*arguments)
        loss, solved, verdict = np.asarray(report).tolist()
        seconds = time.perf_counter() - began
        return StepResult(state, gradient, loss, bool(solved), Verdict(int(verdict)), seconds)

    def gradient(self, position: RunPosition, batch: PyTree) -> PyTree:
        state = position.state
        if state.trial is not None:
            state = state._replace(trial=state.params)
        position = position._replace(state=state)
        outcome = self(position, batch, 0.0)
        if not outcome.solved and (limit := self.larger_limit(position, batch)):
            return self.gradient(position._replace(step_limit=limit), batch)
        return jax.device_get(outcome.gradient)

    def larger_limit(self, position: RunPosition, batch: PyTree) -> int | None:
        """A step limit to try next, if the fitted one is all that made an evaluation fail."""
        if not self._fits_limit or position.step_limit >= LAST_STEP_LIMIT:
            return None
        self._passes.clear()
        point = _point(jax.device_get(position.state))
        loss = float(self._unlimited_loss(point, batch, step_key(position.key, position.step)))
        jax.effects_barrier()
        if not np.isfinite(loss):
            return None
        usual = max(((w.steps + w.rejected) // w.samples for w in self._passes), default=0)
        return max(2 * position.step_limit, usual * 3 // 2)

    def explain_failure(self, position: RunPosition, batch: PyTree) -> str:
        point, key = _point(jax.device_get(position.state)), step_key(position.key, position.step)
        options = self.options(position)
        complaint = self._diagnosis(point, batch, key, options)
        return complaint or "the loss or its gradient is not finite; try a lower learning_rate"

    def _mean_loss(self, params: PyTree, batch: PyTree, key: Array, **options: Any) -> Array:
        return self.objective.mean_loss(self.whole(params), batch, key, **options)

    def _compile(
        self, name: tuple[Any, ...], arguments: tuple[Any, ...], position: RunPosition, length: int
    ) -> jax.stages.Compiled:
        # Errors are off because raising from compiled code costs time on every step.
        options = self.options(position) | {"throw": False}

        def evaluate(params: PyTree, batch: PyTree, keys: Array, weights: Array) -> Evaluation:
            def outputs(params: PyTree) -> Array:
                return self.objective.outputs(self.whole(params), batch, keys, **options)

            return Evaluation(
                *jax.value_and_grad(
                    lambda params: jnp.sum(weights * self.objective.losses(outputs(params)))
                )(params)
            )

        def step(
            state: OptimiserState, batch: PyTree, seed: Array, index: Array, factor: Array
        ) -> Any:
            keys = jax.random.split(step_key(seed, index), length)
            found = self.devices.total(evaluate, _point(state), batch, keys)
            moved, verdict = self.optimiser.update(state, found, factor)
            moved = jax.tree.map(lambda new, old: new.astype(old.dtype), moved, state)
            report = jnp.array([moved.loss, jnp.isfinite(found.loss), verdict])
            return moved, found.gradient, report

        program, seconds = compile_timed(step, *arguments)
        self.history.note_program(str(name), program, seconds)
        return program


def _point(state: OptimiserState) -> PyTree:
    return state.params if state.trial is None else state.trial
