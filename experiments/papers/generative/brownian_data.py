"""Noisy readings of geometric Brownian motion, `dx = GROWTH x dt + VOLATILITY x dW`, and what is
known of it exactly. The numbers are those of Li et al. 2020."""

import numpy as np
from scipy.ndimage import convolve1d
from scipy.stats import norm

GROWTH, VOLATILITY = 1.0, 0.5
START, START_SPREAD = 0.1, 0.03
NOISE = 0.01
WAIT = 0.02
TIMES = WAIT * np.arange(51)
LOG_STEP = norm((GROWTH - VOLATILITY**2 / 2) * WAIT, VOLATILITY * WAIT**0.5)  # from row to row
SPACING = 0.01  # of the filter's grid, in the logarithm


def paths(count: int, random: np.random.Generator) -> np.ndarray:
    """Of shape `(count, rows)`, without the readings' noise."""
    steps = LOG_STEP.rvs((count, len(TIMES) - 1), random)
    starts = random.normal(START, START_SPREAD, (count, 1))
    return starts * np.exp(np.pad(steps, [(0, 0), (1, 0)]).cumsum(axis=1))


def mean(t: np.ndarray | float) -> np.ndarray | float:
    return START * np.exp(GROWTH * t)


def variance(t: np.ndarray | float) -> np.ndarray | float:
    return np.exp(2 * GROWTH * t) * START_SPREAD**2 + variance_from_diffusion(t)


def variance_from_diffusion(t: np.ndarray | float) -> np.ndarray | float:
    """What is left of the variance, on average, once the start is known."""
    return (START**2 + START_SPREAD**2) * np.exp(2 * GROWTH * t) * np.expm1(VOLATILITY**2 * t)


def log_likelihood(readings: np.ndarray) -> np.ndarray:
    """Of each series under the true model, by a filter on a grid that is even in `log |x|`."""
    sizes = np.exp(np.arange(-8, 1.5, SPACING))
    xs, reach = np.stack([sizes, -sizes]), round(5 * LOG_STEP.std() / SPACING)
    step = SPACING * LOG_STEP.pdf(SPACING * np.arange(-reach, reach + 1))
    chances = SPACING * sizes * norm.pdf(xs, START, START_SPREAD)
    total = np.zeros(len(readings))
    for row in readings.T:
        joint = chances * np.exp(-0.5 * ((row[:, None, None] - xs) / NOISE) ** 2)
        evidence = joint.sum(axis=(1, 2), keepdims=True)
        total += np.log(evidence.ravel() / (NOISE * np.sqrt(2 * np.pi)))
        chances = convolve1d(joint / evidence, step, mode="constant")
    return total
