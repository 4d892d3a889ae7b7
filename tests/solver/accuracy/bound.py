"""The bound that results at the default settings are held to, and short ways to get them."""

import jax
import jax.numpy as jnp
import numpy as np

from neuralode import solve


def assert_right(value, right, rtol=1e-3):
    bound = 100 * rtol * np.maximum(np.abs(right), 0.1)
    assert np.all(np.abs(np.asarray(value) - right) <= bound), (value, right)


def end(field, y0, span, **options):
    return solve(field, jnp.asarray(y0, float), [0, span], **options).ys[-1]


def value_and_log_gradient(loss, *at):
    value, gradient = jax.jit(jax.value_and_grad(loss, range(len(at))))(*at)
    return [value, *np.multiply(gradient, at)]
