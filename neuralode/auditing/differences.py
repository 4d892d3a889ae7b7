"""Finite differences of the reference loss, which share no gradient code with any method."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from neuralode.auditing.leaves import magnitudes, named_leaves, norm, random_direction, shifted
from neuralode.auditing.reference import Reference
from neuralode.auditing.sizes import Sizes

# As fractions of each parameter. The first nearly always settles it.
STEPS = (1e-4, 1e-3, 1e-5, 1e-2, 1e-6)
AGREEMENT = 1e-3
NOISE = 1e-7  # as a share of the loss, per change of a parameter by its own size
ENTRIES_CHECKED_SINGLY = 4


class Mismatch(NamedTuple):
    """A derivative along one direction in a leaf, by the reference and by differences."""

    leaf: str
    reference: float
    differences: float | None  # None if no two step sizes gave the same answer


def cross_check(
    reference: Reference, params: PyTree, gradient: PyTree, sizes: Sizes
) -> list[Mismatch]:
    """The leaves in which differences do not confirm the reference gradient."""
    rng = np.random.default_rng(0)
    gradients = named_leaves(gradient)
    mismatches = []
    for name, leaf in named_leaves(params).items():
        found = []
        for direction in _directions(leaf, rng):
            length = norm(direction)

            def moved(step: float, shift: np.ndarray = direction, name: str = name) -> float:
                return reference.value(shifted(params, {name: step * shift}))

            expected = float(np.sum(gradients[name] * direction).real)
            # The usual size of the derivative along such a direction, whatever this one cancels.
            usual = norm(gradients[name] * direction)
            usual *= sizes.gradient[name] / (norm(gradients[name]) or np.inf)
            allowed = AGREEMENT * usual + NOISE * sizes.loss
            measured = _derivative(moved, expected, allowed)
            if measured is None or abs(measured - expected) > allowed:
                slope = None if measured is None else measured / length
                found.append(Mismatch(name, expected / length, slope))
        mismatches += sorted(found, key=lambda mismatch: mismatch.differences is None)[:1]
    return mismatches


def _directions(leaf: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if leaf.size > ENTRIES_CHECKED_SINGLY or np.iscomplexobj(leaf):
        yield random_direction(leaf, rng)
    else:
        yield from np.eye(leaf.size).reshape(leaf.size, *leaf.shape) * magnitudes(leaf)


def _derivative(moved: Callable[[float], float], expected: float, allowed: float) -> float | None:
    """A central difference that confirms `expected`, or else one that another step confirms."""
    slopes = {}
    for step in STEPS:
        try:
            slopes[step] = (moved(step) - moved(-step)) / (2 * step)
        except RuntimeError:  # the moved parameters left the field's domain
            continue
        if abs(slopes[step] - expected) <= allowed:
            return slopes[step]
    for fine, coarse in itertools.pairwise(slopes[step] for step in sorted(slopes)):
        if abs(fine - coarse) < 0.05 * abs(fine - expected):
            return fine
    return None
