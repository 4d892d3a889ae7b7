"""Stochastic equations, against closed forms along the same Brownian path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p
from scipy import stats

from neuralode import Event, Impulses, Input, Noise, solve
from neuralode.stepping.stochastic.brownian import Brownian
from neuralode.stepping.stochastic.normals import threefry

KEY = jax.random.key(0)
slow = pytest.mark.slow


def keys(count):
    return jax.random.split(KEY, count)


def brownian(key, ts, shape=()):
    """The path of a key, from a solve of dy = dW in other steps than any test takes."""
    noise = Noise(lambda t, y: jnp.ones(shape), key)
    return solve(lambda t, y: 0 * y, jnp.zeros(shape), ts, noise=noise, dt=0.37, solver="euler").ys


def geometric(p, key, ts=(0, 1), calculus="ito", **options):
    noise = Noise(lambda t, y: p[1] * y, key, calculus)
    return solve(lambda t, y: p[0] * y, p[2], ts, noise=noise, **options).ys


def geometric_closed_form(p, w, t=1.0, calculus="ito"):
    return p[2] * jnp.exp((p[0] - (calculus == "ito") * p[1] ** 2 / 2) * t + p[1] * w)


def order(errors, ratio):
    return np.log(errors[0] / errors[1]) / np.log(ratio)


def test_hash_is_threefry():
    words = jax.random.bits(KEY, (4, 50), jnp.uint32)
    np.testing.assert_array_equal(threefry(words[:2], words[2:], 20), threefry2x32_p.bind(*words))


@pytest.mark.slow
def test_increments_and_areas_have_the_right_law():
    path = Brownian(jax.random.bits(KEY, (20_000, 2), jnp.uint32), 2)
    over = jax.jit(lambda *ends: path.increment(*(jnp.full(20_000, x) for x in ends)))
    for times in [(0, 0.3, 0.7), (0.01, 5, 5.001), (1e4, 1e4 + 0.1, 1e4 + 0.2), (0, 1e-9, 3e-9)]:
        a, b, c = np.float32(times)
        first, second, whole = over(a, b), over(b, c), over(a, c)
        scaled = np.hstack(
            [
                x / np.sqrt(h / k)
                for own, h in [(first, b - a), (second, c - b)]
                for x, k in zip(own, (1, 12))
            ]
        )
        np.testing.assert_allclose(scaled.T @ scaled / 20_000, np.eye(8), atol=0.035)
        assert min(stats.kstest(x, "norm").pvalue for x in scaled.T) > 1e-4
        integral = (b - a) * (first.area + first.w / 2) + (c - b) * (second.area + second.w / 2)
        mean = (integral + (c - b) * first.w) / (c - a)
        np.testing.assert_allclose(
            [first.w + second.w, mean],
            [whole.w, whole.area + whole.w / 2],
            atol=2e-4 * (c - a) ** 0.5,
        )


@pytest.mark.parametrize(("paths", "motions"), [(3, 20_000), (20_000, 3)])
def test_motions_stay_independent_in_large_arrays(paths, motions):
    """jaxlib 0.10.2 miscompiles some sums over arrays this long, and then repeats a row."""
    path = Brownian(jax.random.bits(KEY, (paths, 2), jnp.uint32), motions)
    w = jax.jit(lambda t: path.increment(t, 1.5 * t).w)(jnp.full(paths, 2.0))
    np.testing.assert_allclose(np.cov(w, rowvar=paths == 3), np.eye(3), atol=0.04)


@pytest.mark.parametrize(
    ("solver", "calculus", "expected"),
    [
        ("euler", "ito", 0.5),
        pytest.param("heun", "ito", 0.5, marks=slow),
        ("milstein", "ito", 1),
        pytest.param("euler", "stratonovich", 1, marks=slow),
        ("heun", "stratonovich", 1),
        pytest.param("milstein", "stratonovich", 1, marks=slow),
    ],
)
def test_strong_order_with_diagonal_noise(solver, calculus, expected):
    """dy = sqrt(1 + y^2) o dW + sqrt(1 + y^2) dt / 4 is solved by sinh(t / 4 + W)."""

    def drift(t, y):
        return jnp.sqrt(1 + y**2) / 4 + (calculus == "ito") * y / 2

    def last(key, dt):
        noise = Noise(lambda t, y: jnp.sqrt(1 + y**2), key, calculus)
        return solve(drift, jnp.zeros(2), [0, 1], noise=noise, dt=dt, solver=solver).ys[-1]

    right = np.sinh(0.25 + jax.vmap(lambda key: brownian(key, [0, 1], (2,))[-1])(keys(400)))
    run = jax.jit(jax.vmap(last, (0, None)))
    errors = [np.abs(run(keys(400), dt) - right).mean() for dt in (0.02, 0.002)]
    assert order(errors, 10) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("solver", "expected"),
    [("sra1", 1.5), *(pytest.param(x, 1, marks=slow) for x in ("euler", "heun"))],
)
def test_strong_order_with_additive_noise(solver, expected, x64):
    """The reference is Heun's method in NumPy, in short steps along the same path."""
    ts = np.linspace(0, 1, 2**14 + 1)
    y, h = np.ones(64), ts[1]
    for t, dw in zip(ts, np.diff(jax.vmap(lambda key: brownian(key, ts))(keys(64))).T):
        kick = (1 + t + h / 2) * dw
        y = y + kick + h * (np.sin(y) + np.sin(y + h * np.sin(y) + kick)) / 2

    def last(key, dt):
        noise = Noise(lambda t, y: 1 + t, key)
        return solve(lambda t, y: jnp.sin(y), 1.0, [0, 1], noise=noise, dt=dt, solver=solver).ys[-1]

    run = jax.jit(jax.vmap(last, (0, None)))
    errors = [np.abs(run(keys(64), dt) - y).mean() for dt in (0.1, 0.01)]
    assert order(errors, 10) == pytest.approx(expected, abs=0.17)


@pytest.mark.parametrize("calculus", ["ito", "stratonovich"])
@pytest.mark.parametrize("solver", ["euler", pytest.param("heun", marks=slow)])
def test_shared_motions_in_both_calculi(solver, calculus):
    volatility = jnp.array([[0.5, 0.2, 0], [-0.3, 0.1, 0.4]])

    def last(key):
        noise = Noise(lambda t, y: y[:, None] * volatility, key, calculus)
        options = {"noise": noise, "dt": 1e-3, "solver": solver}
        return solve(lambda t, y: 0.1 * y, jnp.ones(2), [0, 1], **options).ys[-1]

    w = jax.vmap(lambda key: brownian(key, [0, 1], (3,))[-1])(keys(32))
    correction = (calculus == "ito") * (volatility**2).sum(axis=1) / 2
    right = np.exp(0.1 - correction + w @ volatility.T)
    np.testing.assert_allclose(jax.vmap(last)(keys(32)), right, rtol=0.03)


@pytest.mark.parametrize(("calculus", "mean"), [("ito", 0), ("stratonovich", 0.5)])
def test_diagonal_noise_that_reads_other_entries_keeps_its_meaning(calculus, mean):
    """Of dx = (x + 5 z) dW1 with dz = dW2, only the part in x itself differs between calculi."""

    def last(key):
        noise = Noise(lambda t, y: jnp.array([1 + 5 * y[1] + y[0], 1]), key, calculus)
        options = {"noise": noise, "dt": 0.002, "solver": "milstein"}
        return solve(lambda t, y: 0 * y, jnp.zeros(2), [0, 0.1], **options).ys[-1, 0]

    assert jax.vmap(last)(keys(8000)).mean() == pytest.approx(np.expm1(0.1 * mean), abs=0.02)


@pytest.mark.parametrize("calculus", ["ito", "stratonovich"])
@pytest.mark.parametrize("unit", [1.0, pytest.param(1e-12, marks=slow)])
def test_gradient_of_geometric_brownian_motion(calculus, unit):
    p, ts = jnp.array([0.3, 0.6, 2 * unit]), jnp.array([0, 0.33333, 0.33333, 0.71, 1])
    w = jax.vmap(lambda key: brownian(key, ts))(keys(20))

    def ours(p):
        options = {"dt": 1 / 3000, "solver": "milstein"}
        return jax.vmap(lambda key: geometric(p, key, ts, calculus, **options))(keys(20)).sum()

    right = jax.grad(lambda p: geometric_closed_form(p, w, ts, calculus).sum())(p)
    np.testing.assert_allclose(jax.grad(ours)(p), right, rtol=1e-3)


@pytest.mark.parametrize("solver", ["heun", "sra1"])
def test_gradient_is_the_derivative_of_the_computed_path(solver, x64):
    """A ReLU network with a cost, an input, doses and ragged saves, against differences."""
    ts = jnp.array([[0, 0.05, 0.31, 0.5, 2.5], [0, 0.5, 0.52, 0.9, 0.9]])

    def loss(weights):
        def one(key, ts):
            def drift(t, y):
                return jax.nn.relu(weights @ y) - y + Input([0, 1.234], weights[0])(t)

            def diffusion(t, y):
                return weights * (jnp.cos(t) if solver == "sra1" else jnp.tanh(y))

            solution = solve(
                *(drift, weights[1], ts),
                noise=Noise(diffusion, key, "stratonovich"),
                impulses=Impulses([0, 0.5], weights),
                cost=lambda t, y: y @ y,
                dt=0.013,
                solver=solver,
            )
            return jnp.sin(solution.ys).sum() + solution.cost

        return jax.vmap(one)(keys(2), ts).sum()

    weights, direction = 0.5 * jax.random.normal(KEY, (2, 2, 2))
    both = jax.jit(jax.value_and_grad(loss))
    difference = (both(weights + 1e-7 * direction)[0] - both(weights - 1e-7 * direction)[0]) / 2e-7
    np.testing.assert_allclose(jnp.vdot(both(weights)[1], direction), difference, rtol=1e-6)


def test_path_depends_on_its_key_alone(x64):
    p, ts = jnp.array([0.3, 0.6, 2.0]), np.array([0, 0.123, 0.3, 0.5, 0.777, 1])
    path = geometric(p, KEY, ts, dt=0.1)
    for some in ([0, 5], [0, 1], [0, 2], [0, 3, 4]):
        np.testing.assert_allclose(geometric(p, KEY, ts[some], dt=0.1), path[np.array(some)], 1e-13)
    batch = jax.vmap(lambda key: geometric(p, key, ts, dt=0.1, backend="xla"))
    np.testing.assert_allclose(batch(jnp.stack([keys(2)[0], KEY]))[1], path, 1e-13)
    with jax.enable_x64(False):
        np.testing.assert_allclose(geometric(np.float32(p), KEY, ts, dt=0.1), path, rtol=1e-3)


def test_saves_between_steps_have_the_right_distribution():
    """One step covers all the saves, so a straight line would give t^2 in place of t."""
    ts = np.array([0, 0.1, 0.25, 0.3])
    w = jax.vmap(lambda key: brownian(key, ts))(keys(20_000))
    np.testing.assert_allclose(w.T @ w / len(w), np.minimum.outer(ts, ts), rtol=0.05)


def test_long_path_in_float32_settles_at_the_right_variance():
    noise = Noise(lambda t, y: jnp.full(16, 2**0.5), KEY)
    ys = solve(lambda t, y: -y, jnp.zeros(16), np.linspace(0, 4000, 1001), noise=noise, dt=0.1).ys
    assert ys[500:].var() == pytest.approx(1, abs=0.05)


def test_pytree_complex_and_backwards():
    y0 = {"a": 0j, "b": jnp.zeros(2)}
    noise = Noise(lambda t, y: {"a": 1 + 2j, "b": jnp.array([3.0, 4])}, KEY)
    drift = lambda t, y: {"a": 0j, "b": jnp.ones(2)}  # noqa: E731
    ys, w = solve(drift, y0, [5, 4], noise=noise, grid=[5, 4.2, 4]).ys, brownian(KEY, [0, 1], (3,))
    np.testing.assert_allclose(ys["a"][-1], (1 + 2j) * w[-1, 0], rtol=1e-5)
    np.testing.assert_allclose(ys["b"][-1], np.array([3, 4]) * w[-1, 1:] - 1, rtol=1e-5)


def test_memory_does_not_grow_with_the_steps():
    def scratch(steps):
        gradient = jax.grad(lambda p: geometric(p, KEY, dt=1 / steps)[-1])
        return jax.jit(gradient).lower(jnp.ones(3)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10_000) == scratch(100)


@pytest.mark.parametrize(
    ("options", "diffusion", "message"),
    [
        ({"dt": None}, lambda t, y: y, "give dt= or grid="),
        ({"solver": "tsit5"}, lambda t, y: y, "noise does not work with solver"),
        ({"solver": "sra1"}, lambda t, y: y, "for additive noise"),
        ({"solver": "milstein"}, lambda t, y: jnp.ones((2, 3)), "for diagonal noise"),
        ({"event": Event(lambda t, y: y[0])}, lambda t, y: y, "does not work with events"),
        ({"stiff": lambda t, y: y}, lambda t, y: y, "does not work with stiff"),
        ({}, lambda t, y: 0.1, r"diffusion returns shape \(\) for y"),
        ({}, lambda t, y: jnp.ones((3, 2)), r"diffusion returns shape \(3, 2\)"),
        ({"noise": None, "solver": "milstein"}, None, "give noise="),
        ({"noise": Noise(lambda t, y: y, 0)}, None, "must be one key"),
        ({"noise": lambda t, y: y}, None, "must be a neuralode.Noise"),
    ],
)
def test_what_is_not_supported_says_so(options, diffusion, message):
    given = {"noise": Noise(diffusion, KEY), "dt": 0.1} | options
    with pytest.raises((ValueError, TypeError), match=message):
        solve(lambda t, y: y, jnp.ones(2), [0, 1], **given)


def test_no_derivative_in_time_and_no_third_calculus():
    with pytest.raises(ValueError, match="no derivative in time"):
        jax.grad(lambda end: geometric(jnp.ones(3), KEY, [0, end], dt=0.1)[-1])(1.0)
    with pytest.raises(ValueError, match="calculus"):
        Noise(lambda t, y: y, KEY, "strat")
