"""The forward solve, against closed forms and SciPy."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from neuralode import Input, MLPField, solve
from neuralode.core.tableau import find_tableau

pytestmark = pytest.mark.usefixtures("x64")

ORDERS = {"euler": 1, "heun": 2, "midpoint": 2, "ralston": 2, "bosh3": 3, "rk4": 4}
ORDERS |= {"tsit5": 5, "dopri5": 5, "dopri8": 8}


def growth(t, y):
    return y**2 * jnp.cos(t)


def growth_solution(t):
    return 1 / (2 - np.sin(t))


@pytest.mark.parametrize(("solver", "order"), ORDERS.items())
def test_order_of_convergence(solver, order):
    ts = np.linspace(0, 6, 61) ** 2 / 6  # mostly between steps, so dense output is measured too
    counts = np.array([8, 16] if order > 5 else [48, 96])
    errors = [
        np.abs(solve(growth, 0.5, ts, solver=solver, dt=6 / n).ys - growth_solution(ts)).max()
        for n in counts
    ]
    assert order - 0.4 < np.log2(errors[0] / errors[1]) < order + 1.2


@pytest.mark.parametrize("solver", ["heun", "bosh3", "tsit5", "dopri8", diffrax.Dopri5()])
def test_adaptive_steps_follow_the_tolerance(solver):
    ts = np.linspace(0, 10, 300)
    for rtol in (1e-4, 1e-7):
        ys = solve(growth, 0.5, ts, solver=solver, rtol=rtol, atol=rtol / 100).ys
        assert np.abs(ys - growth_solution(ts)).max() < 20 * rtol


def test_diffrax_tableaus_are_laid_out_as_we_read_them():
    tableau = find_tableau("dopri5")
    np.testing.assert_allclose(tableau.c, [0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1])
    np.testing.assert_allclose(tableau.a[2, :2], [3 / 40, 9 / 40])
    assert (tableau.order, tableau.error_power, tableau.end_stage) == (5, 5, 6)


def test_network_against_scipy_in_both_directions():
    field, y0 = MLPField(3, 16, time_dependent=True, key=jax.random.key(0)), np.ones(3)
    for ts in (np.linspace(1, 6, 9), np.linspace(1, -4, 9)):
        right = solve_ivp(
            jax.jit(lambda t, y: field(t, y)), ts[[0, -1]], y0, "DOP853", ts, rtol=1e-11, atol=1e-12
        )
        np.testing.assert_allclose(
            solve(field, y0, ts, rtol=1e-9, atol=1e-11).ys, right.y.T, atol=1e-7
        )


def test_pytree_state_keeps_its_structure_and_types():
    y0 = {"a": np.ones((2, 3), np.float32), "b": (2, np.array([1j]))}
    ys = solve(lambda t, y: jax.tree.map(jnp.negative, y), y0, [0, 1], rtol=1e-6).ys
    assert [x.dtype for x in jax.tree.leaves(ys)] == [jnp.float32, jnp.float64, jnp.complex128]
    for start, leaf in zip(jax.tree.leaves(y0), jax.tree.leaves(ys), strict=True):
        np.testing.assert_allclose(leaf, [start, start / np.e], rtol=1e-5)


@pytest.mark.parametrize(("chosen", "highest"), [(None, True), ("default", False)])
def test_field_products_are_not_rounded_on_an_accelerator(chosen, highest, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_matmul_precision(chosen):
        lowered = jax.jit(lambda w: solve(lambda t, y: w @ y, w[0], [0, 1]).ys).lower(jnp.eye(2))
    assert ("HIGHEST" in lowered.as_text()) == highest


def test_real_start_of_a_complex_solution():
    assert complex(solve(lambda t, y: 1j * y, 1.0, [0, np.pi]).ys[-1]) == pytest.approx(
        -1, abs=1e-3
    )


def test_each_sample_takes_the_steps_it_would_alone():
    def run(rate):
        return solve(lambda t, y: jnp.cos(rate * t), 0.0, [0, 3])

    rates = jnp.array([0.1, 30.0])
    together, alone = jax.vmap(run)(rates), [run(rate) for rate in rates]
    assert together.stats.steps.tolist() == [x.stats["steps"] for x in alone]
    assert together.stats.steps[1] > 5 * together.stats.steps[0]
    np.testing.assert_allclose(together.ys[:, 1], jnp.sin(3 * rates) / rates, atol=1e-3)


def test_statistics_count_what_happened():
    calls = []

    def field(t, y):
        jax.debug.callback(calls.append, t)
        return jnp.cos(t**2) * y

    stats = solve(field, 1.0, [0, 8], dtmax=0.5).stats
    jax.effects_barrier()
    assert len(calls) == stats.evaluations > 1 + 6 * (stats.steps + stats.rejected)  # repeated
    assert solve(growth, 0.5, [0, 8], rtol=1, dtmax=0.25).stats.steps >= 32
    with jax.enable_x64(False):
        assert solve(growth, 0.5, [0, 1], solver="euler", dt=0.001).stats.steps == 1000


@pytest.mark.parametrize("kind", ["held", "linear", pytest.param("cubic", marks=pytest.mark.slow)])
def test_input_declares_a_pulse_that_no_step_would_find(kind):
    knots = np.array([0, 6.98, 6.99, 7.0, 7.01, 7.02, 20])

    def area(values, delay):
        pulse = Input(knots, values, kind)
        return solve(jax.jit(lambda t, y: pulse(2 * t - delay) * t), 0.0, [0, 10]).ys[-1]

    values = np.array([0, 0, 0, 100.0, 0, 0, 0])
    value, (by_values, by_delay) = jax.value_and_grad(area, (0, 1))(values, 1.0)
    centre = (7 + 1 + 0.005 * (kind == "held")) / 2
    assert value == pytest.approx(0.5 * centre, rel=1e-6)
    assert by_values[3] == pytest.approx(0.005 * centre, rel=1e-6)
    assert by_delay == pytest.approx(0.25, rel=1e-4)


def test_cubic_input_reproduces_a_parabola():
    knots, ts = np.array([0, 0.3, 1, 1.2, 2, 2]), jnp.linspace(0.3, 1.2, 7)
    np.testing.assert_allclose(jax.vmap(Input(knots, knots**2, "cubic"))(ts), ts**2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"field": lambda t, y: y[:2]}, r"returns shape \(2,\) for y, which has shape \(3,\)"),
        ({"field": lambda t, y: (y, y)}, r"returns \(array\(3,\), array\(3,\)\), but the state is"),
        ({"field": lambda y: y}, r"callable as field\(t, y\)"),
        ({"args": 1.0}, r"callable as field\(t, y, args\)"),
        ({"y0": {"a": "text"}}, r"y0\['a'\] is a str"),
        ({"ts": 1.0}, "ts must list the start"),
        ({"ts": np.zeros((2, 2))}, "use jax.vmap"),
        ({"solver": "tsit"}, "did you mean 'tsit5'"),
        ({"gradient": "adjiont"}, "did you mean 'adjoint'"),
        ({"rtol": -1}, "rtol must be"),
        ({"dt": 0}, "dt must be"),
        ({"dt": 1e-12}, "the limit is"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"jumps": [np.nan]}, r"jumps\[0\] is NaN"),
        ({"cost": lambda t, y: y}, "cost must return one number"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(**{"field": lambda t, y: -y, "y0": np.ones(3), "ts": [0, 1]} | changes)


@pytest.mark.slow
def test_input_of_thousands_of_samples():
    ts = np.linspace(0, 3, 2000)

    def area(values):
        drive = Input(ts, values)
        return solve(lambda t, y: drive(t), 0.0, [0, 3]).ys[-1]

    value, weights = jax.jit(jax.value_and_grad(area))(np.sin(ts))
    assert value == pytest.approx(1 - np.cos(3), rel=1e-4)
    np.testing.assert_allclose(weights[1:-1], ts[1], rtol=1e-2)
