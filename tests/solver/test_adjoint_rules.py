"""The step of the adjoint ODE: saves inside it, and samples that share its sum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuralode import solve
from neuralode.core.order_conditions import bernstein
from neuralode.core.tableau import find_tableau
from neuralode.gradients.adjoint.rules import continuous_rule

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("solver", ["heun", "bosh3", "tsit5", "dopri5", "dopri8"])
def test_a_save_acts_like_the_integral_up_to_it(solver):
    tableau, theta = find_tableau(solver), np.linspace(0, 1, 9)
    rule = continuous_rule(tableau)
    sources = rule.sources @ np.array(bernstein(theta, rule.degree))
    for power in range(rule.degree):
        integral = (rule.b * (1 - tableau.c) ** power) @ sources
        np.testing.assert_allclose(integral, theta ** (power + 1) / (power + 1), atol=1e-10)


@pytest.mark.parametrize("saves", [7, 3000])
@pytest.mark.parametrize(
    ("solver", "rtols"),
    [
        ("tsit5", (1e-3, 1e-6, 1e-9)),
        pytest.param("dopri8", (1e-3, 1e-9), marks=pytest.mark.slow),
        pytest.param("bosh3", (1e-3, 1e-7), marks=pytest.mark.slow),
        pytest.param("heun", (1e-3, 1e-5), marks=pytest.mark.slow),
    ],
)
def test_noisy_saves_of_an_oscillator_at_rest(saves, solver, rtols):
    rng = np.random.default_rng(0)
    ts, weights = np.r_[0, np.sort(rng.uniform(0, 10, saves))], rng.normal(size=saves + 1)

    def loss(force, y0, rtol):
        def field(t, y):
            return jnp.array([y[1], force - 4 * y[0]])

        return weights @ solve(field, y0, ts, solver=solver, rtol=rtol, atol=rtol / 100).ys[:, 0]

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    right = np.array([(1 - np.cos(2 * ts)) / 4, np.cos(2 * ts), np.sin(2 * ts) / 2]) @ weights
    for rtol in rtols:
        error = np.hstack(gradient(0.0, jnp.zeros(2), rtol)) - right
        assert np.abs(error).max() < 30 * rtol * np.abs(right).max()


def test_rejected_samples_add_nothing_to_the_gradient_that_they_share():
    """One parameter for each row of a grid of samples, and one for all; the columns differ."""
    rates, rows = jnp.array([0.01, 1.0, 40.0]), jnp.array([0.5, 1.0])

    def loss(rows, common):
        def one(own, rate):
            return solve(lambda t, y: rate * (own * common - y), own * 2, [0, 3], rtol=1e-6).ys[-1]

        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(rows, rates).sum()

    by_row, by_common = jax.jit(jax.grad(loss, (0, 1)))(rows, 2.0)
    np.testing.assert_allclose(by_row, 6, rtol=1e-4)
    np.testing.assert_allclose(by_common, 1.5 * (1 - np.exp(-3 * rates)).sum(), rtol=1e-4)


def test_lone_forcing_of_zero_amplitude_beside_a_large_array():
    frequencies = jnp.linspace(1, 40, 200)

    def loss(amplitude, weights, frequency):
        def field(t, y):
            return amplitude * jnp.sin(frequency * t) + jnp.sum(weights) * y

        return solve(field, 1.0, [0, 10]).ys[-1]

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    got = [gradient(0.0, jnp.zeros(2000), frequency)[0] for frequency in frequencies]
    np.testing.assert_allclose(got, (1 - np.cos(10 * frequencies)) / frequencies, atol=0.01)
