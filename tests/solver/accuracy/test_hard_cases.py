"""Inputs on which common solvers return wrong gradients without a warning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuralode import SolveError, Status, failure_reason, solve

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(params=[(1e-3, 1e-6), (1e-8, 1e-10)], ids=["loose", "tight"])
def tol(request):
    return dict(zip(("rtol", "atol"), request.param))


def assert_right(value, right, tol, scale=1.0):
    bound = 100 * tol["rtol"] * np.maximum(np.abs(right), 0.1)
    assert np.all(np.abs(np.asarray(value) / scale - right) <= bound), (value, right)


def end(field, y0, span, **options):
    return solve(field, y0, [0, span], **options).ys[-1]


def test_at_and_near_an_equilibrium(tol):
    gradient = jax.jit(jax.grad(lambda p, y0: end(lambda t, y: p - y, y0, 10, **tol)))
    for y0 in (1.0, 1.0001):
        assert_right(gradient(1.0, y0), 1 - np.exp(-10), tol)


def test_at_rest_in_y0(tol):
    gradient = jax.grad(lambda y0: end(lambda t, y: -y, y0, 10, **tol))(0.0)
    assert gradient == pytest.approx(np.exp(-10), rel=100 * tol["rtol"])


def test_forcing_that_is_off_whatever_the_scale_of_the_loss(tol):
    def loss(p, scale):
        return scale * end(lambda t, y: -y + p * jnp.sin(5 * t), 0.0, 10, **tol)

    right, gradient = (np.sin(50) - 5 * np.cos(50) + 5 * np.exp(-10)) / 26, jax.jit(jax.grad(loss))
    for scale in (1.0, 1e-8, 1e8, 1e-200):
        assert_right(gradient(0.0, scale), right, tol, scale)


def test_pure_quadrature(tol):
    gradient = jax.grad(lambda p: end(lambda t, y: p * jnp.sin(5 * t), 1.0, 10, **tol))(0.0)
    assert_right(gradient, (1 - np.cos(50)) / 5, tol)


def test_zero_initialised_layer(tol):
    gradient = jax.grad(lambda w: end(lambda t, y: -y + w * jnp.tanh(y + 0.5), 0.0, 10, **tol))(0.0)
    assert_right(gradient, np.tanh(0.5) * (1 - np.exp(-10)), tol)


def van_der_pol(mu, **options):
    def field(t, y):
        return jnp.array([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    return end(field, jnp.array([2.0, 0.0]), 10, **options)[0]


def logistic(y0, **options):
    return end(lambda t, y: 3 * y * (1 - y), y0, 10, **options)


@pytest.mark.parametrize(
    ("loss", "at", "right"), [(van_der_pol, 2.0, 2.054426), (logistic, 0.1, 9.357623e-12)]
)
def test_state_that_cannot_be_solved_backwards(loss, at, right, tol):
    assert jax.grad(loss)(at, **tol) == pytest.approx(
        right, rel=max(100 * tol["rtol"], 1e-3), abs=0
    )
    with pytest.raises(RuntimeError, match=r"could not rebuild the state.*gradient='adjoint'"):
        jax.grad(loss)(at, gradient="backsolve", **tol).block_until_ready()


def decay(p, ts, **options):
    return solve(lambda t, y: -p * y, 1.0, ts, **options).ys.sum()


@pytest.mark.parametrize("gradient", ["adjoint", "backsolve", "backprop"])
def test_repeated_times_and_derivatives_in_time(gradient, tol):
    both = jax.jit(jax.grad(lambda p, ts: decay(p, ts, gradient=gradient, **tol), (0, 1)))
    for ts in ([0, 0.5, 0.5, 1], [0, 0, 1, 1], [1, 1, 1, 1], [0, 0.5, 1, 1], [1, 0.5, 0, 0]):
        ts = np.array(ts, float)
        ys = np.exp(ts[0] - ts)
        by_p, by_ts = both(1.0, ts)
        assert_right(by_p, ((ts[0] - ts) * ys).sum(), tol)
        assert_right(by_ts, [ys[1:].sum(), *-ys[1:]], tol)


def test_span_of_no_length(tol):
    assert_right(jax.grad(decay, 1)(1.0, jnp.array([1.0, 1.0]), **tol), [1, -1], tol)


def test_backwards_in_time(tol):
    assert_right(solve(lambda t, y: -y, 1.0, [1, 0], **tol).ys[-1], np.e, tol)


@pytest.mark.parametrize(("ts", "position"), [([0, 2, 1.0], 2), ([0, np.nan, 1], 1)])
def test_bad_times_are_named(ts, position):
    with pytest.raises(ValueError, match=rf"ts\[{position}\]"):
        decay(1.0, ts)
    with pytest.raises(RuntimeError, match=rf"ts\[{position}\]"):
        jax.jit(decay)(1.0, jnp.array(ts)).block_until_ready()


def test_timestamps_in_float32(tol):
    with jax.enable_x64(False):
        ys = solve(lambda t, y: -y / 60, 1.0, 1.7e9 + np.array([0, 60]), **tol).ys
        assert ys.dtype == jnp.float32
        assert ys[-1] == pytest.approx(np.exp(-1), abs=1e-4)
        with pytest.raises(ValueError, match="too coarse"):
            solve(lambda t, y: jnp.sin(t), 1.0, 1.7e9 + np.array([0, 60]))


def test_closure_to_second_order(tol):
    def loss(a):
        return end(lambda t, y: -a * y, 1.0, 1, **tol) + a**2

    second, first = jax.jit(jax.value_and_grad(jax.grad(loss)))(1.0)[::-1]
    assert_right(first, 2 - np.exp(-1), tol)
    assert_right(second, 2 + np.exp(-1), tol)


def test_integer_leaves(tol):
    def loss(p):
        return end(lambda t, y, args: -args[0] * args[1] * y, 1, 1, args=(p, jnp.array(2)), **tol)

    assert_right(jax.grad(loss)(1.0), -2 * np.exp(-2), tol)


def test_complex_state(tol):
    gradient = jax.grad(lambda p: end(lambda t, y: 1j * p * y, 1 + 0j, 1, **tol).real)(2.0)
    assert_right(gradient, -np.sin(2), tol)


def test_dropout_with_a_fixed_key(tol):
    key = jax.random.key(1)

    def field(t, y, p):
        return -p * y * jax.random.bernoulli(key, 0.5, y.shape)

    kept = jax.random.bernoulli(key, 0.5, (8,)).sum()
    assert 0 < kept < 8
    gradient = jax.grad(lambda p: end(field, jnp.ones(8), 1, args=p, **tol).sum())(1.0)
    assert_right(gradient, -kept * np.exp(-1), tol)


def test_nan_in_a_rejected_step(tol):
    gradient = jax.grad(lambda p: end(lambda t, y: -p * jnp.sqrt(y), 1.0, 1.9, **tol))(1.0)
    assert_right(gradient, -0.095, tol)


@jax.custom_jvp
def hidden_step(x):
    return 1.0 * (x > 0)


hidden_step.defjvps(None)


@pytest.mark.parametrize(
    ("field", "status", "time", "words"),
    [
        (lambda t, y: y**2, Status.BLOW_UP, 1, "blows up"),
        (lambda t, y: jnp.where(t > 0.5, jnp.nan, 1), Status.NON_FINITE, 0.5, "returned NaN"),
        (lambda t, y: 1e6 * (jnp.cos(t) - y), Status.STIFF, 0, "probably stiff"),
        (lambda t, y: 1e30 * hidden_step(t - 1.5), Status.STEP_UNDERFLOW, 1.5, "underflowed"),
        (lambda t, y: 1e4 * jnp.sin(1e5 * t), Status.MAX_STEPS, 0, "ran out. Raise"),
    ],
)
def test_failures_are_told_apart(field, status, time, words, tol):
    solution = solve(field, 1.0, [0, 2], throw=False, max_steps=2000, **tol)
    assert solution.status == status
    assert solution.t_reached == pytest.approx(time, abs=0.1)
    with pytest.raises(SolveError, match=words):
        solve(field, 1.0, [0, 2], max_steps=2000, **tol)


def blowing_up(p, **options):
    y0 = jnp.array([0.1, 0.2, 1.0])
    return jax.vmap(lambda y0: solve(lambda t, y: p * y**2, y0, [0, 2], **options))(y0)


def test_failure_under_jit_and_vmap_names_the_sample():
    with pytest.raises(RuntimeError) as caught:
        jax.jit(jax.grad(lambda p: blowing_up(p).ys[:2].sum()))(1.0).block_until_ready()
    assert failure_reason(caught.value).startswith("The forward pass failed in sample 2 at t = ")


def test_one_bad_sample_leaves_the_others_clean(tol):
    def loss(p):
        solution = blowing_up(p, throw=False, **tol)
        return solution.ys[:2, -1].sum(), solution

    gradient, solution = jax.grad(loss, has_aux=True)(1.0)
    assert_right(gradient, 2 * (0.125**2 + 1 / 9), tol)
    assert solution.ok.tolist() == [True, True, False]
    assert np.isnan(solution.ys[2, -1])


def test_one_moving_row_among_many_at_rest(tol):
    y0 = jnp.zeros((10_000, 2)).at[0, 0].set(1.0)
    x = end(lambda t, y: jnp.stack([y[:, 1], -y[:, 0]], axis=1), y0, 20, **tol)[0, 0]
    assert_right(x, np.cos(20), tol)


def test_fixed_step_solver_needs_dt():
    with pytest.raises(ValueError, match="Give dt="):
        end(lambda t, y: -y, 1.0, 5, solver="rk4")


def test_declared_pulse(tol):
    def loss(p):
        return end(lambda t, y: p * ((t > 5) & (t < 5.5)), 0.0, 10, jumps=[5, 5.5], **tol)

    assert_right(jax.value_and_grad(loss)(1.0), [0.5, 0.5], tol)


@pytest.mark.parametrize("gradient", ["adjoint", "backsolve", "backprop", "forward"])
def test_moving_jump(gradient, tol):
    def loss(p):
        return end(lambda t, y: 1.0 * (t < p), 0.0, 2, jumps=[p], gradient=gradient, **tol)

    assert_right(jax.grad(loss)(0.7), 1, tol)
