"""Finite differences of the reference loss, which share no gradient code with any method."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from neuralode.auditing.leaves import (
    magnitudes,
    named_leaves,
    norm,
    random_direction,
    ratio,
    shifted,
)
from neuralode.auditing.reference import Reference, Solved
from neuralode.auditing.sizes import Sizes

# As fractions of each parameter. The first nearly always settles it.
STEPS = (1e-4, 1e-3, 1e-5, 1e-2, 1e-6)
AGREEMENT = 1e-3
NOISE = 1e-7  # as a share of the loss, per change of a parameter by its own size
ENTRIES_CHECKED_SINGLY = 4


class Mismatch(NamedTuple):
    """A derivative along one direction in a leaf, by the reference and by differences."""

    leaf: str
    direction: np.ndarray  # of unit length
    reference: float
    differences: float | None  # None if no two step sizes gave the same answer

    def error_of(self, gradient: np.ndarray) -> float:
        """How far this leaf of a gradient is from the differences, relatively."""
        assert self.differences is not None
        error = abs(_along(gradient, self.direction) - self.differences)
        return ratio(error, max(abs(self.differences), abs(self.reference)))


def cross_check(solved: Solved, params: PyTree, sizes: Sizes) -> list[Mismatch]:
    """The leaves in which differences do not confirm the reference gradient."""
    rng, gradients = np.random.default_rng(0), named_leaves(solved.gradient)
    mismatches = []
    for name, leaf in named_leaves(params).items():
        checks = (
            _check(solved.reference, params, name, gradients[name], direction, sizes)
            for direction in _directions(leaf, rng)
        )
        found = [mismatch for mismatch in checks if mismatch is not None]
        mismatches += sorted(found, key=lambda mismatch: mismatch.differences is None)[:1]
    return mismatches


def _check(
    reference: Reference,
    params: PyTree,
    name: str,
    gradient: np.ndarray,
    direction: np.ndarray,
    sizes: Sizes,
) -> Mismatch | None:
    expected = _along(gradient, direction)
    # The usual size of the derivative along such a direction, whatever cancels along this one.
    usual = norm(gradient * direction) * sizes.gradient[name] / (norm(gradient) or np.inf)
    noise = NOISE * sizes.loss
    slopes = {}
    for step in STEPS:
        try:
            ahead, behind = (
                reference.value(shifted(params, {name: sign * step * direction}))
                for sign in (1, -1)
            )
        except RuntimeError:  # the moved parameters left the field's domain
            continue
        slopes[step] = (ahead - behind) / (2 * step)
        if abs(slopes[step] - expected) <= AGREEMENT * usual + noise:
            return None

    settled = (
        fine
        for fine, coarse in itertools.pairwise(slopes[step] for step in sorted(slopes))
        if abs(fine - coarse) <= 0.05 * min(abs(fine - expected), abs(fine) + noise)
    )
    length = norm(direction)
    measured = next((slope / length for slope in settled), None)
    return Mismatch(name, direction / length, expected / length, measured)


def _along(gradient: np.ndarray, direction: np.ndarray) -> float:
    return float(np.sum(gradient * direction).real)  # JAX's complex gradients are conjugated


def _directions(leaf: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if leaf.size > ENTRIES_CHECKED_SINGLY or np.iscomplexobj(leaf):
        yield random_direction(leaf, rng)
    else:
        yield from np.eye(leaf.size).reshape(leaf.size, *leaf.shape) * magnitudes(leaf)
