"""Default settings on fields with switches that nobody declared.

References are closed forms, or SciPy at 1e-12. Tests run in float32 unless they ask for `x64`.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from bound import assert_right, end, value_and_log_gradient

from neuralode import Status, solve
from neuralode.internals.tracing import trace


def test_contact_by_relu():
    def height(g, k):
        return end(lambda t, y: jnp.array([y[1], k * jax.nn.relu(-y[0]) - g]), [1, 0], 3)[0]

    assert_right(value_and_log_gradient(height, 9.81, 1000.0)[1:], [0.26829, 0.03255])


THRESHOLDS = {
    "where": lambda y, c: jnp.where(y < c, 1, 3),
    "twice": lambda y, c: 1.0 * (y < c) + 3.0 * (c - y <= 0),
    "sign": lambda y, c: 2 + jnp.sign(y - c),
    "cond": lambda y, c: jax.lax.cond(y < c, lambda: 1.0, lambda: 3.0),
    "floor": lambda y, c: 3 + 2 * jnp.floor((y - c) / 9),
    "argmax": lambda y, c: jnp.array([1.0, 3])[jnp.argmax(jnp.array([c, y]))],
    "scan": lambda y, c: jax.lax.scan(lambda s, x: (s + (y > c), x), 1.0, jnp.ones(2))[0],
}


@pytest.mark.parametrize("slope", THRESHOLDS.values(), ids=THRESHOLDS)
def test_threshold_in_the_state(slope):
    got = value_and_log_gradient(lambda c: end(lambda t, y: slope(y, c), 0.0, 2), 1.0)
    np.testing.assert_allclose(got, [4, -2], rtol=1e-4)


@pytest.mark.slow
def test_thresholds_met_at_once_have_their_own_derivatives():
    def ends(c):
        return end(lambda t, y: jnp.where(y < c, 1, jnp.arange(2, 5)), np.zeros(3), 2)

    for jacobian in (jax.jacrev, jax.jacfwd):
        np.testing.assert_allclose(jacobian(ends)(jnp.ones(3)), -np.diag([1, 2, 3]), atol=1e-4)


@pytest.mark.parametrize("jumps", [None, [0.7]])
def test_switch_in_time(jumps):
    got = jax.value_and_grad(lambda p: end(lambda t, y: 1.0 * (t < p), 0.0, 2, jumps=jumps))(0.7)
    np.testing.assert_allclose(got, [0.7, 1], rtol=1e-4)


PULSES = {
    "where": (lambda t: jnp.where((t > 8) & (t < 8.2), 5, 0), 1),
    "parabola": (lambda t: 5.0 * ((t - 8.1) ** 2 < 0.01), 1),
    "daily": (lambda t: 5.0 * (t % 24 < 0.2), 10),
    "crests": (lambda t: 1.0 * (jnp.sin(np.pi * t) > 0.99), 240 * np.arccos(0.99) / np.pi),
    "interp": (lambda t: jnp.interp(t, jnp.array([8, 8.1, 8.2]), jnp.array([0, 10.0, 0])), 1),
}


@pytest.mark.parametrize(("pulse", "area"), PULSES.values(), ids=PULSES)
def test_undeclared_pulse(pulse, area):
    assert end(lambda t, y: pulse(t), 0.0, 240) == pytest.approx(area, rel=2e-3)


@pytest.mark.slow
def test_second_derivative_through_a_kink():
    second = jax.jit(jax.grad(jax.grad(lambda a: end(lambda t, y: 1 + jax.nn.relu(y), -a, 2))))
    assert second(1.0) == pytest.approx(np.e, rel=1e-2)


@pytest.mark.parametrize(
    ("function", "jumps"),
    [
        *((f, False) for f in (jax.nn.relu, jax.nn.leaky_relu, jax.nn.elu, jax.nn.hard_tanh)),
        (lambda y: y * (y > 0), False),
        (lambda y: jnp.where(y > 2.5, y - 2.5, 0), False),
        (lambda y: jnp.where(y > 0, y, 1), True),
        (lambda y: jnp.where(y > 2.5, y, 0), True),
    ],
)
def test_kinks_are_told_from_jumps(function, jumps):
    program, _ = trace(lambda t, y: function(y), 0.0, jnp.ones(2))
    assert {site.jumps for site in program.comparisons.sites} == {jumps}


@pytest.mark.slow
def test_contact_whose_force_has_no_value_beyond_it(x64):
    def height(k):
        def field(t, y):
            depth = jnp.where(y[0] < 0, -y[0], 0)
            return jnp.array([y[1], k * depth**1.5 + 0.5 * (y[0] < 0) - 9.81])

        return end(field, [1, 0], 0.8, rtol=1e-9)[0]

    right = (height(5001.0) - height(4999.0)) / 2
    assert jax.grad(height)(5000.0) == pytest.approx(float(right), rel=1e-3)


def test_switch_in_a_field_that_has_no_derivative():
    def field(t, y):
        return jnp.where(
            y > 0.5, jax.pure_callback(np.negative, y, y, vmap_method="expand_dims"), 0
        )

    assert end(field, 1.0, 2) == pytest.approx(0.5, rel=1e-4)


def test_second_derivative_through_many_kinks_is_refused():
    def loss(a):
        return end(lambda t, y: jax.nn.relu(y - jnp.linspace(0, 1, 500)).mean(), a, 1)

    with pytest.raises(ValueError, match="too many to locate"):
        jax.eval_shape(jax.grad(jax.grad(loss)), 0.5)


def test_dry_friction_is_loud():
    def field(t, y):
        return jnp.array([y[1], -y[0] - 0.3 * jnp.sign(y[1])])

    solution = solve(field, jnp.array([1.0, 0]), [0, 20], throw=False)
    assert solution.status == Status.SLIDING
    assert solution.t_reached == pytest.approx(2 * np.pi, abs=0.01)


def test_draining_tank():
    def level(k):
        return end(lambda t, y: -k * jnp.sqrt(jnp.maximum(y, 0)), 1.0, 3)

    assert_right(value_and_log_gradient(level, 1.0), [0, 0])


def network_gradient(network, y0s, ts, **options):
    def loss(network):
        ys = jax.vmap(lambda y0: solve(lambda t, y: network(y), y0, ts, **options).ys)(y0s)
        return jnp.mean(ys**2)

    return jax.tree.leaves(eqx.filter_jit(eqx.filter_grad(loss))(network))


def reference_gradient(network, y0s, ts, dt):
    """Fixed steps so short that the kinks do not matter, in float64."""
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: x.astype(float) if eqx.is_array(x) else x, (network, y0s))
        return [np.asarray(x) for x in network_gradient(*wide, ts, solver="rk4", dt=dt)]


def test_small_relu_network_entry_by_entry():
    network, adam = eqx.nn.MLP(2, 2, 16, 2, key=jax.random.key(0)), optax.adam(1e-2)
    x, v = (points := jax.random.uniform(jax.random.key(1), (256, 2), minval=-3, maxval=3)).T
    weights, rest = eqx.partition(network, eqx.is_array)

    def misfit(weights):
        slopes = jax.vmap(eqx.combine(weights, rest))(points)
        return jnp.mean((slopes - jnp.stack([v, (1 - x**2) * v - x], axis=1)) ** 2)

    def step(_, carry):
        updates, state = adam.update(jax.grad(misfit)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    network = eqx.combine(jax.lax.fori_loop(0, 1500, step, (weights, adam.init(weights)))[0], rest)
    y0s, ts = points[:4] / 2, np.linspace(0, 10, 21)
    for got, right in zip(
        network_gradient(network, y0s, ts), reference_gradient(network, y0s, ts, 2e-4)
    ):
        assert_right(got, right)


def test_wide_relu_network_in_the_norm_and_cheaply():
    network = eqx.nn.MLP(16, 16, 128, 2, key=jax.random.key(0))
    network = jax.tree.map(lambda x: 2 * x if eqx.is_array(x) else x, network)
    y0s, ts, passes = jax.random.normal(jax.random.key(1), (64, 16)), [0, 1], []
    gradient = network_gradient(network, y0s, ts, monitor=passes.append)
    for got, right in zip(gradient, reference_gradient(network, y0s, ts, 2e-2)):
        assert np.linalg.norm(got - right) < 0.1 * np.linalg.norm(right)
    jax.effects_barrier()
    work = {x.phase: x.evaluations for x in passes}
    assert work["backward"] <= 4 * work["forward"] < 64 * 400  # its kinks are not located
