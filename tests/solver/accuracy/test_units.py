"""Default settings on models in small, large and mixed units.

References are closed forms, or SciPy at 1e-12. Tests run in float32 unless they ask for `x64`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bound import assert_right, end, value_and_log_gradient

from neuralode import solve, steady_state


def test_decay_in_small_units():
    assert end(lambda t, y: -0.3 * y, 1e-9, 12) / 1e-10 == pytest.approx(0.27324, rel=1e-3)
    assert_right(end(lambda t, y: -1e-8 * y / (2e-7 + y), 1e-6, 300) / 1e-6, 0.00005)


def test_nanomolar_binding():
    def bound(kon):
        def field(t, y):
            return (kon * y[1] * y[2] - 1e-3 * y[0]) * jnp.array([1, -1, -1])

        return end(field, [0, 1e-8, 5e-9], 600)[0] / 5e-9

    assert_right(value_and_log_gradient(bound, 1e6), [0.84555, 0.13361])


def test_epidemic_from_a_tiny_seed():
    def infected(beta):
        def field(t, y):
            return jnp.array([-beta * y[0] * y[1], (beta * y[0] - 0.1) * y[1]])

        return end(field, [1, 1e-8], 50)[1]

    assert_right(value_and_log_gradient(infected, 0.5), [0.4781, 0.28859])


def test_steady_state_in_small_units():
    def level(q):
        return steady_state(lambda t, y: 1e-12 * q - 1e6 * y**2, 1e-7) / 1e-9

    np.testing.assert_allclose(value_and_log_gradient(level, 1.0), [1, 0.5], rtol=1e-4)


def test_forward_mode_in_large_units():
    derivative = jax.jacfwd(lambda p: end(lambda t, y: p / 1e9 - y, 1.0, 10))(1e9)
    assert 1e9 * derivative == pytest.approx(0.99995, rel=1e-3)


def test_units_change_nothing_but_rounding():
    """Powers of two round alike, so the steps must be the very same."""

    def run(rates, state_units, rate_units):
        def field(t, y):
            (a, b, _), k = y / state_units, rates / rate_units
            uptake = jnp.where(b > 0.2, k[1] * b * a, 0.3 * b)
            return (
                jnp.array([-k[0] * a, k[0] * a - uptake, uptake + k[2] * jnp.sin(t)]) * state_units
            )

        solution = solve(field, jnp.array([1.0, 0, 0]) * state_units, [0, 1, 6])
        return jnp.sum((solution.ys / state_units) ** 2), solution.stats

    gradient, rates, ones = jax.jit(jax.grad(run, has_aux=True)), np.array([0.7, 2, 0]), np.ones(3)
    state_units, rate_units = 2.0 ** np.array([[6, -40, 20], [-30, 0, 30]])
    plain, plain_stats = gradient(rates, ones, ones)
    scaled, scaled_stats = gradient(rates * rate_units, state_units, rate_units)
    assert scaled_stats == plain_stats
    np.testing.assert_allclose(scaled * rate_units, plain, rtol=1e-4)


def test_atol_like_the_state():
    def steps(atol):
        y0 = {"slow": 1.0, "fast": jnp.full(2, 1e-6)}
        field = lambda t, y: {"slow": -y["slow"], "fast": 40 * y["fast"][::-1] * jnp.array([1, -1])}  # noqa: E731
        return solve(field, y0, [0, 1], atol=atol, error_control="local").stats.steps

    assert steps({"slow": 1e-9, "fast": 1e-2}) < steps({"slow": 1e-2, "fast": None}) / 2
    with pytest.raises(ValueError, match="pytree of them like y0"):
        steps({"slow": 1e-9})


def test_chain_that_starts_empty():
    def last(rate):
        return end(lambda t, y: rate * (jnp.append(0, y[:-1]) - y), np.eye(12)[0], 8)[-1]

    right = 8.0**11 * np.exp(-8) / 39_916_800
    np.testing.assert_allclose(value_and_log_gradient(last, 1.0), [right, 3 * right], rtol=1e-2)


def test_saturated_units_do_not_stall_the_backward_pass():
    def loss(weights):
        solution = solve(
            lambda t, y: jnp.tanh(weights * y).mean(), 3.0, [0, 6], rtol=1e-5, monitor=passes.append
        )
        return solution.ys[-1]

    passes = []
    assert np.all(jax.grad(loss)(jnp.linspace(0.1, 3, 200)) > -1e-7)
    jax.effects_barrier()
    assert max(work.steps for work in passes) < 100


def test_slope_and_gradient_that_are_only_rounding_noise():
    def loss(p):
        def field(t, y):
            noise = jnp.sin(y[0]) ** 2 + jnp.cos(y[0]) ** 2 - 1
            return jnp.array([1 + p * noise, noise])

        solution = solve(field, jnp.array([0.3, 0]), [0, 5], rtol=1e-5)
        return solution.ys[-1].sum(), solution.stats.steps

    gradient, steps = jax.grad(loss, has_aux=True)(0.0)
    assert abs(gradient) < 1e-5 and steps < 200
