"""The residuals of an objective and their Jacobian, in forward mode, as NumPy and SciPy arrays."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy import sparse

from neuralode.settings.validation import SettingsError
from neuralode.training.checkpoint import History
from neuralode.training.compiling import compile_timed
from neuralode.training.objective import Objective, batch_length, step_key

MAX_UNKNOWNS = 5000
MAX_ENTRIES = 500_000_000


def flatten(params: PyTree) -> np.ndarray:
    """The trained arrays as one vector."""
    leaves = jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array))
    return np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float)


def unflatten(x: np.ndarray | Array, like: PyTree) -> PyTree:
    """`like`, with its trained arrays taken from the vector."""
    arrays, rest = eqx.partition(like, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(arrays)
    ends = np.cumsum([leaf.size for leaf in leaves])
    parts = [x[e - a.size : e].reshape(a.shape).astype(a.dtype) for a, e in zip(leaves, ends)]
    return eqx.combine(jax.tree.unflatten(structure, parts), rest)


def linearise(
    objective: Objective,
    x: np.ndarray,
    batch: PyTree,
    options: Mapping[str, Any],
    seed: np.ndarray | None = None,
    step: int = 0,
    history: History | None = None,
) -> tuple[np.ndarray, sparse.csr_array]:
    """Residuals, example by example, whose sum of squares is the mean loss; and their Jacobian.

    A failed solve gives NaN. The cost of compiling is noted in `history`.
    """
    arguments = x, batch, np.zeros(2, np.uint32) if seed is None else seed, np.int32(step)
    name = repr((jax.tree.map(np.shape, batch), sorted(options.items())))
    if name not in objective.jacobians:
        program, seconds = compile_timed(partial(_blocks, objective, options), *arguments)
        objective.jacobians[name] = program
        if history:
            history.note_program(name, program, seconds)
    residuals, blocks, columns = jax.device_get(objective.jacobians[name](*arguments))
    examples, rows, width = blocks.shape
    entries = blocks.ravel().astype(float) / examples**0.5
    layout = np.repeat(columns, rows, axis=0).ravel(), width * np.arange(examples * rows + 1)
    jacobian = sparse.csr_array((entries, *layout), shape=(examples * rows, len(x)))
    return residuals.ravel().astype(float) / examples**0.5, jacobian


def _blocks(
    objective: Objective,
    options: Mapping[str, Any],
    x: Array,
    batch: PyTree,
    seed: Array,
    step: Array,
) -> tuple[Array, Array, Array]:
    """For each example: its residuals, their derivatives in what it selects, and where that is."""

    def block(example: PyTree, key: Array) -> tuple[Array, Array, Array]:
        def selected(x: Array) -> PyTree:
            chosen = objective.select(unflatten(x, objective.params), example)
            return eqx.partition(chosen, eqx.is_inexact_array)

        def residuals(arrays: PyTree) -> tuple[Array, Array]:
            found = objective.loss(eqx.combine(arrays, rest), example, key, **options, throw=False)
            return (jnp.ravel(found),) * 2

        arrays, rest = selected(x)
        slopes, values = jax.jacfwd(residuals, has_aux=True)(arrays)
        places = jax.tree.leaves(selected(jnp.arange(len(x)))[0])
        slopes = [
            part.reshape(len(values), at.size) for part, at in zip(jax.tree.leaves(slopes), places)
        ]
        return values, jnp.hstack(slopes), jnp.hstack([at.ravel() for at in places]).astype(int)

    found = jax.vmap(block)(batch, jax.random.split(step_key(seed, step), batch_length(batch)))
    _check_size(len(x), found[1].size)
    return found


def _check_size(unknowns: int, entries: int) -> None:
    if unknowns > MAX_UNKNOWNS or entries > MAX_ENTRIES:
        raise SettingsError(
            f"least_squares takes at most {MAX_UNKNOWNS:,} parameters and {MAX_ENTRIES:,} Jacobian "
            f"entries, and this problem has {unknowns:,} and {entries:,}; use lbfgs or adam"
        )
