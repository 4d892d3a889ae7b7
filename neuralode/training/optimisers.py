"""Optimisers that evaluate the loss exactly once a step.

A line search inside the step would compile the solver two or three times over and could not be
checkpointed. So L-BFGS proposes a trial point, and judges it on the next step.
"""

import enum
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import lazy_loader
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from neuralode.settings.training import LoopSettings

if TYPE_CHECKING:
    import optax
else:
    optax = lazy_loader.load("optax")  # least squares does without it


class Verdict(enum.IntEnum):
    CONTINUE = 0
    CONVERGED = 1
    FAILED = 2


class Evaluation(NamedTuple):
    loss: Array
    gradient: PyTree


class OptimiserState(NamedTuple):
    params: PyTree
    trial: PyTree  # where to evaluate next; None means at `params`
    loss: Array | float
    memory: Any


def _flat(tree: PyTree) -> Array:
    return ravel_pytree(tree)[0]


def _select(condition: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


class FirstOrder:
    """An optax transformation, whose updates are multiplied by the schedule's `factor`."""

    def __init__(
        self, transformation: "optax.GradientTransformation", bounds: tuple[PyTree, PyTree] | None
    ) -> None:
        self.transformation, self.bounds = transformation, bounds

    def init(self, params: PyTree) -> OptimiserState:
        loss = jnp.full((), jnp.inf, _flat(params).dtype)
        return OptimiserState(params, None, loss, self.transformation.init(params))

    def update(
        self, state: OptimiserState, found: Evaluation, factor: Array
    ) -> tuple[OptimiserState, Array]:
        updates, memory = self.transformation.update(found.gradient, state.memory, state.params)
        params = optax.apply_updates(state.params, optax.tree.scale(factor, updates))
        if self.bounds:
            params = jax.tree.map(jnp.clip, params, *self.bounds)
        finite = jnp.isfinite(found.loss + optax.tree.sum(params))
        verdict = jnp.where(finite, Verdict.CONTINUE, Verdict.FAILED)
        return OptimiserState(params, None, found.loss, memory), verdict


class _Line(NamedTuple):
    gradient: Array
    move: Array
    pairs: "optax.ScaleByLBFGSState"


class LBFGS:
    """optax's L-BFGS direction, with backtracking. It moves only to a better point."""

    def __init__(self) -> None:
        self.precondition = optax.scale_by_lbfgs(memory_size=20)

    def init(self, params: PyTree) -> OptimiserState:
        x = _flat(params)
        return OptimiserState(
            params,
            params,
            jnp.full((), jnp.inf, x.dtype),
            _Line(0 * x, 0 * x, self.precondition.init(x)),
        )

    def update(
        self, state: OptimiserState, found: Evaluation, factor: Array
    ) -> tuple[OptimiserState, Array]:
        trial, unravel = ravel_pytree(state.trial)
        found = found._replace(gradient=_flat(found.gradient))
        better = found.loss < state.loss
        shorter = state.memory._replace(move=0.3 * state.memory.move)
        memory = _select(better, self.accept(state.memory, trial, found), shorter)
        x = jnp.where(better, trial, _flat(state.params))
        loss = jnp.where(better, found.loss, state.loss)
        move = memory.move

        resolution = max(1e-12, float(jnp.finfo(x.dtype).eps))
        stuck = jnp.abs(memory.gradient @ move) <= resolution * jnp.abs(loss)
        # A trial point may be unsolvable. Ending at the edge of such points is no minimum, though,
        # and a better point without a gradient means that the gradient method broke.
        failed = (better & ~jnp.isfinite(found.gradient).all()) | (
            ~jnp.isfinite(found.loss) & (stuck | jnp.isinf(loss))
        )
        verdict = jnp.select([failed, stuck], [Verdict.FAILED, Verdict.CONVERGED], Verdict.CONTINUE)
        return OptimiserState(unravel(x), unravel(x + move), loss, memory), verdict

    def accept(self, memory: _Line, x: Array, found: Evaluation) -> _Line:
        gradient = found.gradient
        convex = (gradient - memory.gradient) @ memory.move > 0
        pairs = _select(convex, memory.pairs, self.precondition.init(x))
        direction, pairs = self.precondition.update(gradient, pairs, x)
        # Without positive curvature there is no natural length, so go downhill twice as far.
        length = jnp.where(memory.pairs.count > 0, 2 * jnp.linalg.norm(memory.move), 0.1)
        downhill = length * gradient / (jnp.linalg.norm(gradient) + jnp.finfo(x.dtype).tiny)
        return _Line(gradient, -jnp.where(convex, direction, downhill), pairs)


Optimiser = FirstOrder | LBFGS


def make_optimiser(settings: LoopSettings, bounds: tuple[PyTree, PyTree] | None) -> Optimiser:
    if settings.optimiser == "lbfgs":
        return LBFGS()
    rate = settings.learning_rate
    transformation = {
        "adam": optax.adam(rate, b1=settings.momentum),
        "adamw": optax.adamw(rate, b1=settings.momentum, weight_decay=settings.weight_decay),
        "sgd": optax.sgd(rate),
        "momentum": optax.sgd(rate, momentum=settings.momentum),
        "rmsprop": optax.rmsprop(rate),
    }[settings.optimiser or "adam"]
    if settings.clip:
        transformation = optax.chain(optax.clip_by_global_norm(settings.clip), transformation)
    return FirstOrder(transformation, bounds)


def schedule_factor(settings: LoopSettings, step: int) -> float:
    """What the learning rate is multiplied by at `step`."""
    if settings.schedule == "constant":
        return 1.0
    return 0.01 + 0.99 * (1 + math.cos(math.pi * step / max(settings.steps, 1))) / 2
