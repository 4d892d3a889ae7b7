"""What the optimisation loop minimises. It knows nothing of time series."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

Batches = Callable[[int], PyTree]


class Stage(NamedTuple):
    """A share of the training steps, and the batch for each step.

    `batches(step)` gives arrays with the examples on the first axis. It must depend on the step
    alone: the step is the data position that a checkpoint records.
    """

    batches: Batches
    share: float = 1.0
    rate: float = 1.0  # multiplies the learning rate
    optional: bool = False  # training may end before it, if its solves are too sensitive


class Search(NamedTuple):
    """Where to look for the minimum. Each pytree is like the trained arrays of the parameters."""

    bounds: tuple[PyTree, PyTree] | None = None
    units: PyTree = None  # a sizeable change in each parameter; NaN leaves that to the Jacobian
    starts: Sequence[PyTree] = ()  # further points from which least squares sets out
    # A stage that least squares tries first, and a loss there that makes the earlier ones needless.
    shortcut: tuple[int, float] | None = None
    largest_unit: float = np.inf  # of those that the Jacobian gives


def _everything(params: PyTree, example: PyTree) -> PyTree:
    return params


def _no_data(step: int) -> np.ndarray:
    return np.zeros(1)


@dataclass(frozen=True)
class Objective:
    """A loss, the parameters to start from, and the batches.

    `loss(params, example, key, **solve_options)` sees one example and hands the options on to
    `solve`; the loop takes the mean over the batch. It returns a scalar, or, with
    `residuals=True`, an array whose sum of squares is the loss, which least squares needs.
    Every floating-point array in `params` is trained. The last stage is the real problem; earlier
    ones are easier versions of it. `identity` is JSON that tells this problem from another, so
    that a checkpoint is never resumed on other data. Where each example has parameters of its own,
    `select(params, example)` picks what the loss is given, which keeps the Jacobian sparse.
    """

    params: PyTree
    loss: Callable[..., Array]
    stages: Sequence[Stage] = (Stage(_no_data),)
    residuals: bool = False
    identity: Any = None
    select: Callable[[PyTree, PyTree], PyTree] = _everything
    search: Search = field(default_factory=Search)
    jacobians: dict[str, jax.stages.Compiled] = field(default_factory=dict, init=False, repr=False)

    def outputs(self, params: PyTree, batch: PyTree, keys: Array, **options: Any) -> Array:
        """What `loss` returns for each example."""

        def output(example: PyTree, key: Array) -> Array:
            return self.loss(self.select(params, example), example, key, **options)

        return jax.vmap(output)(batch, keys)

    def losses(self, outputs: Array) -> Array:
        if self.residuals:
            return jnp.sum(outputs.reshape(len(outputs), -1) ** 2, axis=1)
        if outputs.ndim != 1:
            raise ValueError(f"the loss of one example must be a scalar, not {outputs.shape[1:]}")
        return outputs

    def mean_loss(self, params: PyTree, batch: PyTree, key: Array, **options: Any) -> Array:
        keys = jax.random.split(key, batch_length(batch))
        return jnp.mean(self.losses(self.outputs(params, batch, keys, **options)))


def step_key(seed: np.ndarray | Array, step: int | np.integer | Array) -> Array:
    return jax.random.fold_in(
        jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32"), step
    )


def batch_length(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def take(examples: PyTree, rows: np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], examples)


def minibatches(examples: PyTree, size: int | None = None, seed: int = 0) -> Batches:
    """Batches of `size` examples, shuffled anew for each pass over them. `None` takes them all."""
    count = batch_length(examples)
    if size is None or size >= count:
        return lambda step: examples

    @functools.lru_cache(maxsize=1)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(count)

    def batch(step: int) -> PyTree:
        epoch, position = divmod(step, count // size)
        return take(examples, order(epoch)[position * size : (position + 1) * size])

    return batch
