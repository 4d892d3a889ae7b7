"""One Runge-Kutta step."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralode.stepping.tableau import Tableau

Slope = Callable[[Array, Array], Array]
Bounds = tuple[Array | None, Array | None]


def total(terms: Sequence[Array]) -> Array:
    return sum(terms[1:], terms[0])


def combine(weights: np.ndarray | Sequence[float], terms: Sequence[Array]) -> Array:
    """A weighted sum. Written out, it fuses into one loop and is never rounded to TF32."""
    used = [float(weight) * term for weight, term in zip(weights, terms) if weight != 0]
    return total(used) if used else jnp.zeros_like(terms[0])


def stage_slopes(
    tableau: Tableau,
    slope: Slope,
    t: Array,
    h: Array,
    y: Array,
    bounds: Bounds,
    first: Array | None = None,
) -> list[Array]:
    """The slope of every stage of the step from `(t, y)`. `first` spares one evaluation."""
    slopes = [slope(jnp.clip(t, *bounds), y) if first is None else first]
    for row, node in zip(tableau.a[1:], tableau.c[1:]):
        stage_state = y + h[:, None] * combine(row, slopes)
        slopes.append(slope(jnp.clip(t + float(node) * h, *bounds), stage_state))
    return slopes


def control_points(tableau: Tableau, h: Array, y: Array, slopes: list[Array]) -> list[Array]:
    """The step as a Bezier curve, from `y` to the new state."""
    return [y, *(y + h[:, None] * combine(row, slopes) for row in tableau.dense[1:])]
