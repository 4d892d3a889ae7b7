"""Generated data. It is computed in NumPy, so it owes nothing to the solver under test."""

import math

import numpy as np

from experiments.configuration.schema import Generated
from neuralode.data import Dataset, from_arrays


def generate(system: str, size: Generated) -> Dataset:
    random = np.random.default_rng(size.seed)
    ts = np.linspace(0, size.duration, size.points)
    columns = {"spiral": _spiral, "driven_decay": _driven_decay}[system](ts, size.series, random)
    ys = np.stack(list(columns.values()), axis=-1)
    return from_arrays(ts, random.normal(ys, size.noise), names=list(columns))


def _spiral(ts: np.ndarray, series: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """The cubic spiral of Chen et al. 2018, from starts in a ring, by small Runge-Kutta steps."""

    def rate(y: np.ndarray) -> np.ndarray:
        return np.array([[-0.1, -2.0], [2.0, -0.1]]) @ (y * y * y)

    angle, radius = random.uniform([0, 0.7], [2 * np.pi, 1.3], (series, 2)).T
    y = radius * np.array([np.cos(angle), np.sin(angle)])
    substeps = math.ceil(ts[1] / 0.005)
    h = ts[1] / substeps
    ys = [y]
    for _ in ts[1:]:
        for _ in range(substeps):
            k1 = rate(y)
            k2 = rate(y + h / 2 * k1)
            k3 = rate(y + h / 2 * k2)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + rate(y + h * k3))
        ys.append(y)
    return dict(zip("xy", np.transpose(ys, (1, 2, 0))))


def _driven_decay(ts: np.ndarray, series: int, _: np.random.Generator) -> dict[str, np.ndarray]:
    """`y' = 10 sin 5t - 8 y` from rest, in closed form."""
    y = 10 * (8 * np.sin(5 * ts) - 5 * np.cos(5 * ts) + 5 * np.exp(-8 * ts)) / (8**2 + 5**2)
    return {"y": np.tile(y, (series, 1))}
