"""Gradients against closed forms and the variational equation, and the memory that they take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_systems import table

from neuralode import Adjoint, solve

pytestmark = pytest.mark.usefixtures("x64")

METHODS = ["adjoint", "backsolve", "backprop", "forward"]
MATRIX = jnp.array([[-0.1, 1.0], [-2.0, -0.3]], jnp.float32)


def assert_close(got, right, rtol):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(right), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * np.abs(b).max())


@pytest.mark.parametrize("gradient", METHODS)
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-9)])
def test_linear_system_against_the_matrix_exponential(gradient, dtype, rtol):
    ts = np.linspace(0, 3, 150 if dtype == np.float64 else 7, dtype=dtype)

    def ours(matrix, y0):
        options = {"gradient": gradient, "rtol": rtol, "atol": rtol / 100}
        return jnp.sin(solve(lambda t, y: matrix @ y, y0, ts, **options).ys).sum()

    def exact(matrix, y0):
        return jnp.sin(jax.vmap(lambda t: jax.scipy.linalg.expm(t * matrix) @ y0)(ts)).sum()

    inputs = MATRIX.astype(dtype), jnp.array([1, 0.5], dtype)
    got, right = (jax.jit(jax.grad(f, (0, 1)))(*inputs) for f in (ours, exact))
    assert got[0].dtype == dtype
    assert_close(got, right, 30 * rtol)


@pytest.mark.parametrize("gradient", METHODS)
def test_running_cost(gradient):
    def cost(p, y0, end):
        options = {"gradient": gradient, "rtol": 1e-8, "cost": lambda t, y, p: p**2 * y**2}
        return solve(lambda t, y, p: -p * y, y0, [0, end], args=p, **options).cost

    def exact(p, y0, end):
        return p * y0**2 * (1 - jnp.exp(-2 * p * end)) / 2

    got, right = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(0.7, 2.0, 1.5) for f in (cost, exact))
    assert_close(got, right, 1e-5)


@pytest.mark.parametrize(
    "seeds", [range(24, 30), pytest.param(range(1000), marks=pytest.mark.slow)]
)
def test_random_systems_are_within_the_bound(seeds):
    found = table(seeds)
    assert found.worst.max() < 100
    assert found.raised["float64"].sum() < 0.01 * found.draws["float64"].sum()


def test_fixed_steps_give_the_derivative_of_what_was_computed():
    def loss(p):
        ys = solve(lambda t, y: -p * y, 1.0, [0, 0.3, 1], solver="euler", dt=0.25).ys
        return ys[1]

    assert_close(jax.grad(loss)(2.0), jax.grad(lambda p: (1 - p / 4) * (1 - p / 20))(2.0), 1e-12)


def test_long_solves_are_replayed_from_checkpoints():
    """Far more windows than checkpoints, and samples that end in different ones."""

    def ours(rate, end):
        def field(t, y):
            return rate * jnp.array([y[1], -y[0]])

        options = {"rtol": 1e-9, "atol": 1e-11, "gradient": Adjoint(budget=0)}
        solution = solve(field, jnp.array([1.0, 0]), end * jnp.linspace(0, 1, 200), **options)
        return solution.ys[:, 0].sum(), solution.stats.steps

    def loss(rate):
        values, steps = jax.vmap(ours, (None, 0))(rate, ends)
        return values.sum(), steps

    ends = jnp.array([1.0, 40.0, 300.0])
    got, steps = jax.jit(jax.grad(loss, has_aux=True))(1.1)
    right = jax.grad(lambda rate: jnp.cos(rate * jnp.outer(ends, jnp.linspace(0, 1, 200))).sum())
    assert steps.max() > 5000
    assert_close(got, right(1.1), 1e-6)


@pytest.mark.parametrize(
    ("gradient", "grows"), [("adjoint", False), ("backsolve", False), ("backprop", True)]
)
def test_memory_against_steps(gradient, grows):
    def memory(steps):
        def loss(rates):
            options = {"dt": 1 / steps, "gradient": gradient, "solver": "heun"}
            return solve(
                lambda t, y: jnp.tanh(rates * y), jnp.ones(500), [0, 1], **options
            ).ys.sum()

        compiled = jax.jit(jax.grad(loss)).lower(jnp.ones(500)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    ratio = memory(5000) / memory(500)
    assert ratio > 5 if grows else ratio == 1


def test_weak_parameter_beside_a_strong_one_in_the_same_array():
    def loss(p):
        def field(t, y):
            return jnp.array([1e6 * p[0] - y[0], 1e-6 * p[1] * jnp.sin(20 * t)])

        return solve(field, jnp.ones(2), [0, 3]).ys[-1].sum()

    right = [1e6 * (1 - np.exp(-3)), 1e-6 * (1 - np.cos(60)) / 20]
    np.testing.assert_allclose(jax.grad(loss)(jnp.array([1e-6, 0.0])), right, rtol=0.02)


def test_forcing_through_a_clock_in_the_state():
    def loss(p, frequency):
        def field(t, y):
            return jnp.array([1, p * jnp.sin(frequency * y[0])])

        return solve(field, jnp.ones(2), [0, 10]).ys[-1, 1]

    frequencies = jnp.linspace(0.5, 20, 200)
    got = jax.lax.map(lambda frequency: jax.grad(loss)(0.0, frequency), frequencies)
    right = (jnp.cos(frequencies) - jnp.cos(11 * frequencies)) / frequencies
    assert np.all(np.abs(got - right) < 0.1 * np.maximum(np.abs(right), 0.1))


def test_small_motion_about_a_large_equilibrium():
    got = jax.grad(lambda k: solve(lambda t, y: k * (1000 - y), 1001.0, [0, 3]).ys[-1])(1.0)
    assert got == pytest.approx(-3 * np.exp(-3), rel=0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradients_that_are_only_rounding_or_that_switch_on(dtype):
    def loss(shift, gain):
        def field(t, y):
            share = jax.nn.softmax(y[:3] + shift)  # the shift cancels exactly
            return jnp.append(share, gain * jax.nn.relu(1 - y[3]) + 1)

        return solve(field, jnp.arange(4, dtype=dtype) / 6, [0, 2], rtol=1e-5).ys[-1].sum()

    by_shift, by_gain = jax.grad(loss, (0, 1))(dtype(0.3), dtype(0))
    assert abs(by_shift) < 100 * np.finfo(dtype).eps
    assert by_gain == pytest.approx(0.125, rel=1e-3)


@pytest.mark.parametrize("gradient", ["adjoint", "backsolve", "forward"])
def test_samples_with_nan_leave_the_shared_gradient_clean(gradient):
    def loss(p):
        def run(y0, own):
            options = {"throw": False, "gradient": gradient, "rtol": 1e-6}
            return solve(lambda t, y: -p * jnp.sqrt(own) * y, y0, [0, 1], **options)

        solution = jax.vmap(run)(jnp.array([jnp.nan, 1, 1]), jnp.array([1, -1.0, 1]))
        return jnp.where(solution.ok, solution.ys[:, 1] ** 2, 0).sum()

    assert jax.jit(jax.grad(loss))(1.0) == pytest.approx(-2 * np.exp(-2), rel=1e-4)


def test_backward_failure_is_as_loud_as_a_forward_one():
    def loss(rate, **options):  # at rest, so only the costate is stiff
        return solve(lambda t, y: rate * (1 - y), 1.0, [0, 1], max_steps=200, **options).ys[-1]

    with pytest.raises(RuntimeError, match=r"backward pass failed at t = 0\.99.*stiff"):
        jax.grad(loss)(1e7).block_until_ready()
    assert np.isnan(jax.grad(loss)(1e7, throw=False))
