"""The floating-point leaves of parameters and gradients, on the host."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

Leaves = dict[str, np.ndarray]


def as_parameters(params: PyTree) -> PyTree:
    """Python floats become arrays, except beside a module's arrays, where they are settings."""

    def has_arrays(node: Any) -> bool:
        leaves = jax.tree.leaves(node) if isinstance(node, eqx.Module) else []
        return any(map(eqx.is_inexact_array, leaves))

    def convert(node: Any) -> Any:
        return np.asarray(node) if isinstance(node, float | complex) else node

    params = jax.tree.map(convert, params, is_leaf=has_arrays)
    if not named_leaves(params):
        raise ValueError("params holds no floating-point values to differentiate; write 1.0, not 1")
    return params


def widened(tree: PyTree) -> PyTree:
    """The tree with its floating-point arrays as NumPy's, in double precision.

    NumPy arrays are always copied: see `compiling` for why one must not serve both precisions.
    """

    def widen(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        return np.array(leaf, complex if np.iscomplexobj(leaf) else float)

    return jax.tree.map(widen, tree)


def named_leaves(tree: PyTree) -> Leaves:
    pairs = jax.tree.leaves_with_path(eqx.filter(widened(tree), eqx.is_inexact_array))
    return {_name(path): leaf for path, leaf in pairs if leaf.size}


def shifted(params: PyTree, shifts: Leaves) -> PyTree:
    """The parameters with the named leaves moved."""

    def shift(path: tuple[Any, ...], leaf: Any) -> Any:
        if _name(path) not in shifts:
            return leaf
        return np.asarray(np.asarray(leaf) + shifts[_name(path)], leaf.dtype)

    return jax.tree.map_with_path(shift, params)


def magnitudes(leaf: np.ndarray) -> np.ndarray:
    """What counts as a large change in each entry: its size or, at zero, its neighbours' or 1."""
    return np.where(leaf != 0, np.abs(leaf), norm(leaf) / math.sqrt(leaf.size) or 1.0)


def random_direction(leaf: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A change in every entry by about its own magnitude."""
    shape = (2, *leaf.shape)
    real, imaginary = rng.choice([-1, 1], shape) * rng.uniform(0.5, 1.5, shape)
    return magnitudes(leaf) * (real + 1j * imaginary if np.iscomplexobj(leaf) else real)


def norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(np.ravel(array)))


def relative_error(gradient: PyTree, reference: PyTree) -> float:
    """|gradient - reference| / |reference|, in the Euclidean norm over all leaves together.

    Against a reference of exactly zero it is the absolute error. It is infinite if the gradient
    is not finite.
    """
    ours, theirs = (list(named_leaves(as_parameters(t)).values()) for t in (gradient, reference))
    shapes = [[leaf.shape for leaf in leaves] for leaves in (ours, theirs)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the gradient has shapes {shapes[0]} but the reference {shapes[1]}")
    error = math.hypot(*(norm(a - b) for a, b in zip(ours, theirs)))
    return ratio(error, math.hypot(*map(norm, theirs)))


def ratio(error: float, size: float) -> float:
    return error / (size or 1.0) if math.isfinite(error) else math.inf


def _name(path: tuple[Any, ...]) -> str:
    return "params" + jax.tree_util.keystr(path)
