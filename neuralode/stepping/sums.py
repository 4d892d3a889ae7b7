"""Sums of arrays, written out so that they fuse into one loop and are never rounded to TF32."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def total(terms: Sequence[Array]) -> Array:
    return sum(terms[1:], terms[0])


def combine(weights: np.ndarray | Sequence[float], terms: Sequence[Array]) -> Array:
    used = [float(weight) * term for weight, term in zip(weights, terms) if weight != 0]
    return total(used) if used else jnp.zeros_like(terms[0])
