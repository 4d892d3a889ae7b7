"""The mechanistic fields of the bundled configs. `p` holds parameters and constants by name."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array

Named = Mapping[str, Array]


def oral_dose(t: Array, y: Array, p: Named) -> list[Array]:
    """A drug absorbed from the gut at rate ka and eliminated at rate ke, with clearance Cl."""
    gut, concentration = y
    return [-p["ka"] * gut, p["ka"] * p["ke"] * gut / p["Cl"] - p["ke"] * concentration]


def lotka_volterra(t: Array, y: Array, p: Named) -> list[Array]:
    prey, predators = y
    return [
        prey * (p["birth"] - p["predation"] * predators),
        predators * (p["conversion"] * prey - p["death"]),
    ]


def sir(t: Array, y: Array, p: Named) -> list[Array]:
    """An epidemic; the recovered are the rest of the population."""
    susceptible, infected = y
    infections = p["beta"] * susceptible * infected / p["population"]
    return [-infections, infections - p["gamma"] * infected]


def driven_decay(t: Array, y: Array, p: Named) -> Array:
    return p["drive"] * jnp.sin(5 * t) - p["decay"] * y
