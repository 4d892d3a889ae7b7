"""Inputs and doses so many that a backward step sees only the nearby ones, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuralode import Impulses, Input, solve

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
KNOTS, VALUES = np.sort(RNG.uniform(-0.5, 10.5, 150)), RNG.normal(size=150)
TIGHT = {"rtol": 1e-8}


def ours(rate, knots, values, amounts, span):
    """Two held inputs and doses, all at the same times."""
    first, second = Input(knots, values, "held"), Input(knots, values**2, "held")
    doses = Impulses(KNOTS[::2] + 1e-3, amounts)
    field = lambda t, y: first(t) + second(t) - rate * y  # noqa: E731
    return solve(field, 0.0, jnp.array([0, span]), impulses=doses, **TIGHT).ys[-1]


def exact(rate, knots, values, amounts, span):
    ends = jnp.clip(jnp.concatenate([jnp.zeros(1), knots[1:], span[None]]), 0, span)
    times = KNOTS[::2] + 1e-3
    doses = jnp.where((times > 0) & (times < span), amounts * jnp.exp(rate * (times - span)), 0)
    return (values + values**2) @ jnp.diff(jnp.exp(rate * (ends - span))) / rate + doses.sum()


def test_gradient_in_values_times_and_doses_of_a_ragged_batch():
    def gradient(function):
        def loss(rate, knots, values, amounts):
            spans = jnp.array([10.0, 3.3, 7.1])
            return jax.vmap(function, (None, None, None, 0, 0))(
                rate, knots, values, amounts, spans
            ).sum()

        amounts = np.cos(np.arange(225.0)).reshape(3, 75)
        return jax.tree.leaves(
            jax.jit(jax.value_and_grad(loss, range(4)))(0.3, KNOTS, VALUES, amounts)
        )

    for got, right in zip(gradient(ours), gradient(exact), strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-6, atol=1e-8)


@pytest.mark.slow
def test_second_derivative_backwards_in_time():
    def loss(values):
        drive = Input(KNOTS, values)
        return solve(lambda t, y: drive(t) ** 2, 0.0, KNOTS[[-1, 0]], **TIGHT).ys[-1]

    def right(v):
        return -np.diff(KNOTS) @ (v[1:] ** 2 + v[1:] * v[:-1] + v[:-1] ** 2) / 3

    got, wanted = (
        jax.jit(lambda v, f=f: jax.jvp(jax.grad(f), (v,), (jnp.cos(v),)))(VALUES)
        for f in (loss, right)
    )
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-8)
