"""Events and impulses, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuralode import Adjoint, Event, Impulses, SolveError, solve

pytestmark = pytest.mark.usefixtures("x64")
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


@pytest.fixture(params=[(1e-3, 1e-6), (1e-8, 1e-10)], ids=["loose", "tight"])
def tol(request):
    return dict(zip(("rtol", "atol"), request.param))


def falling(t, y, gravity=9.81):
    return jnp.array([y[1], -gravity])


def test_threshold_in_the_field(tol):
    def loss(p):
        switch = Event(lambda t, y: y - 1, lambda t, y: y)
        return solve(lambda t, y: jnp.where(y < 1, p, 3), 0.0, [0, 1], event=switch, **tol).ys[-1]

    assert jax.grad(loss)(2.0) == pytest.approx(0.75, rel=100 * tol["rtol"])


def test_time_of_a_fall(tol):
    def landing(height):
        ground = Event(lambda t, y: y[0])
        solution = solve(falling, jnp.array([height, 0]), [0, 1, 5], event=ground, **tol)
        return solution.event_time, solution

    (time, solution), by_height = jax.value_and_grad(landing, has_aux=True)(10.0)
    assert time == pytest.approx(np.sqrt(20 / 9.81), rel=1e-9)
    assert by_height == pytest.approx(1 / np.sqrt(20 * 9.81), rel=1e-9)
    np.testing.assert_allclose(solution.event_state, [0, -np.sqrt(20 * 9.81)], atol=1e-9)
    assert solution.ok
    assert np.isnan(solution.ys[:, 0]).tolist() == [False, False, True]


@pytest.mark.parametrize(("direction", "sign"), [(0, -1), (1, -1), (-1, 1)])
def test_first_of_two_crossings_in_one_step(direction, sign):
    def crossing(level):
        event = Event(lambda t, y: y[0] - level, direction=direction)
        return solve(falling, jnp.array([0, 10.0]), [0, 10], event=event)

    levels = jnp.array([4, 5.0968, 6])  # the top is at 5.09684
    solution = jax.vmap(crossing)(levels)
    right = (10 + sign * jnp.sqrt(100 - 2 * 9.81 * levels)) / 9.81
    np.testing.assert_allclose(solution.event_time, right, rtol=1e-9)
    assert solution.event_index.tolist() == [0, 0, -1]


def bouncing(height, gravity, restitution, ts, **options):
    bounce = Event(lambda t, y: y[0], lambda t, y: y * jnp.array([1, -restitution]))
    return solve(falling, jnp.array([height, 0]), ts, args=gravity, event=bounce, **options).ys


def bounced(height, gravity, restitution, t, bounces):
    speed = jnp.sqrt(2 * gravity * height) * restitution ** jnp.arange(bounces + 1)
    since = t - (2 * speed[:-1].sum() - speed[0]) / gravity
    return speed[-1] * since - gravity * since**2 / 2


@pytest.mark.parametrize("gradient", ["adjoint", "backprop", "forward"])
def test_ten_bounces_with_a_save_on_the_first(gradient):
    inputs, ts = (10.0, 5.0, 0.9), [0, 2, 25]  # the first bounce is at exactly t = 2

    def ours(*inputs):
        ys = bouncing(*inputs, ts, gradient=gradient)
        return ys[2, 0] + ys[1, 0] ** 2

    got = jax.jit(jax.value_and_grad(ours, (0, 1, 2)))(*inputs)
    right = jax.value_and_grad(bounced, (0, 1, 2))(*inputs, 25, 10)
    assert right[0] > 0
    np.testing.assert_allclose(jax.tree.leaves(got), jax.tree.leaves(right), rtol=1e-8)


def test_many_bounces_in_a_batch_are_replayed():
    def ours(restitution, height):
        return bouncing(height, 9.81, restitution, [0, 200], gradient=Adjoint(budget=0))[-1, 0]

    heights = jnp.array([1.0, 7.0])
    got = jax.jit(jax.grad(lambda e: jax.vmap(ours, (None, 0))(e, heights).sum()))(1.0)
    counts = np.floor((200 / np.sqrt(2 * heights / 9.81) + 1) / 2).astype(int)
    right = sum(jax.grad(bounced, 2)(h, 9.81, 1.0, 200, int(n)) for h, n in zip(heights, counts))
    assert got == pytest.approx(float(right), rel=1e-7)


@pytest.mark.slow
def test_second_derivative_through_bounces():
    got = jax.jit(jax.grad(jax.grad(lambda e: bouncing(10.0, 9.81, e, [0, 5])[-1, 0])))(0.8)
    assert got == pytest.approx(float(jax.hessian(bounced, 2)(10.0, 9.81, 0.8, 5, 2)), rel=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("restitution", [0.8, 0.0])
def test_events_that_pile_up(dtype, restitution):
    with jax.enable_x64(dtype == np.float64), pytest.raises(SolveError, match="pile up"):
        bouncing(10.0, 9.81, restitution, [0, 20])


def test_several_events_two_of_them_at_once():
    def run(rate):
        refills = [
            Event(lambda t, y, i=i: y[i] - 0.5, lambda t, y, i=i: y.at[i].set(1)) for i in (0, 1)
        ]
        events = [*refills, Event(lambda t, y: t - 1)]
        return solve(lambda t, y: -rate * y, jnp.ones(2), [0, 3], event=events, **TIGHT)

    assert run(1.0).event_index == 2
    got = jax.jacrev(lambda rate: run(rate).event_state)(1.0)
    np.testing.assert_allclose(got, -2 / np.e, rtol=1e-7)


def test_condition_that_oscillates_while_the_state_rests():
    tick = Event(lambda t, y: jnp.sin(7 * t + 1), lambda t, y: y + 1)
    assert solve(lambda t, y: 0 * y, 0.0, [0, 30], event=tick).ys[-1] == pytest.approx(211 // np.pi)


@pytest.mark.parametrize("gradient", ["adjoint", "backsolve", "backprop", "forward"])
def test_repeated_doses(gradient):
    ts = jnp.array([0, 1, 4, 4.5, 9.0])

    def ours(rate, times, amounts):
        options = {"impulses": Impulses(times, amounts), "gradient": gradient, **TIGHT}
        return (solve(lambda t, y: -rate * y, 0.5, ts, **options).ys ** 2).sum()

    def exact(rate, times, amounts):
        since = ts[:, None] - times
        doses = jnp.where(since > 0, amounts * jnp.exp(-rate * since), 0)
        return ((0.5 * jnp.exp(-rate * ts) + doses.sum(axis=1)) ** 2).sum()

    # Out of order, one at the start, one on a save and one after the end.
    inputs = 0.4, jnp.array([6.0, 0, 2, 4, 11]), jnp.array([1.0, 2, 3, 4, 5])
    got, right = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*inputs) for f in (ours, exact))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(right)):
        np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-9)
