"""Times that round differently, inputs that could be lost, and errors that must be our own."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralode
from neuralode import (
    Event,
    Impulses,
    Input,
    SolveError,
    Status,
    solve,
    steady_state,
    unwrap_failures,
)
from neuralode.solving import assembly


def decay(t, y):
    return -y


@pytest.mark.parametrize("precise", [False, True])
def test_a_dose_on_a_save_whatever_their_types(precise):
    kinds = (list, np.array, lambda x: np.array(x, np.float32), lambda x: jnp.array(x, jnp.float32))
    with jax.enable_x64(precise):
        for of_saves in kinds:
            for of_doses in kinds:
                doses = Impulses(of_doses([8.7, 12.3]), np.ones(2))
                ys = solve(
                    lambda t, y: -0.1 * y, 0.0, of_saves([8.7, 12.3, 20.7]), impulses=doses
                ).ys
                np.testing.assert_allclose(
                    ys, [0, np.exp(-0.36), np.exp(-1.2) + np.exp(-0.84)], rtol=1e-3
                )


def test_timestamps_that_jit_has_rounded_are_refused():
    run = jax.jit(lambda ts: solve(lambda t, y: -0.02 * y, 1.0, ts).ys[-1])
    with pytest.raises(SolveError, match="Count time from the start"), unwrap_failures():
        float(run(1.7e9 + np.arange(0.0, 61, 10)))
    assert run(1_700_000_000 + np.arange(0, 61, 10)) == pytest.approx(0.30119, rel=1e-3)


def test_forcing_at_times_too_large_for_it_is_refused():
    def run(period):
        def field(t, y):
            return 2e-3 * jnp.sin(2 * np.pi * t / period) - 5e-4 * y

        return solve(field, 0.0, 1.7e9 + np.array([0, 3 * 86400]), throw=False).status

    assert (run(3600.0), run(3e7)) == (Status.COARSE_TIME, Status.OK)


@pytest.mark.parametrize("ts", [[0.1, 0.7], [0.7, 0.1]])
def test_field_is_never_called_outside_the_span(ts):
    def area(height):
        return solve(lambda t, y: height * jnp.sqrt((t - 0.1) * (0.7 - t)), 0.0, ts).ys[-1]

    np.testing.assert_allclose(
        np.abs(jax.value_and_grad(area)(10.0)), [1.41372, 0.141372], rtol=5e-3
    )


CALLS = {
    "in a gradient": lambda u: lambda t, y: jax.grad(jax.jit(lambda y: u(t) * y))(y),
    "in a checkpoint": lambda u: jax.checkpoint(lambda t, y: u(t)),
    "in a cond": lambda u: lambda t, y: jax.lax.cond(t > 1, lambda t: u(t), jnp.zeros_like, t),
    "periodically": lambda u: lambda t, y: u(3 * t % 10),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_input_keeps_its_times(call):
    pulse = Input([0, 5, 5.01], jnp.array([0, 100.0, 0]), kind="held")
    assert solve(call(pulse), 0.0, [0, 10]).ys[-1] == pytest.approx(1, rel=2e-3)


@pytest.mark.parametrize("precise", [False, True])
def test_bounces_on_a_raised_floor_pile_up(precise):
    bounce = Event(lambda t, y: y[0] - 3, lambda t, y: y * jnp.array([1, -0.7]))
    with jax.enable_x64(precise):
        solution = solve(
            lambda t, y: jnp.array([y[1], -9.81]),
            np.array([5.0, 0]),
            [0, 30],
            event=bounce,
            throw=False,
        )
    assert solution.status == Status.EVENTS_PILE_UP
    assert solution.t_reached == pytest.approx(np.sqrt(4 / 9.81) * 1.7 / 0.3, abs=0.05)


def doubling_time(rate, condition):
    return solve(lambda t, y: rate * y, 1.0, [0, 10], event=Event(condition)).event_time


@pytest.mark.parametrize(
    "condition", [lambda t, y: jnp.where(y < 2, -1.0, 1.0), lambda t, y: (y < 2) * 1.0]
)
def test_condition_that_only_jumps_is_refused(condition):
    with pytest.raises(TypeError, match="must pass through zero"):
        doubling_time(0.25, condition)


def test_condition_that_jumps_across_zero():
    got = jax.value_and_grad(doubling_time)(0.25, lambda t, y: jnp.where(y < 2, -1, t))
    np.testing.assert_allclose(got, [2.7726, -11.09], rtol=1e-3)


def test_narrow_miss_in_a_long_flight():
    near = Event(lambda t, y: jnp.linalg.norm(y - jnp.array([37, 0.05])) - 0.13)
    solution = solve(lambda t, y: jnp.array([1.0, 0]), jnp.zeros(2), [0, 100], event=near)
    assert solution.event_time == pytest.approx(36.88, abs=1e-3)


@pytest.mark.parametrize("ts", [[0, 1], [8.7, 20.7]])
def test_event_at_the_last_time(ts):
    solution = solve(decay, 1.0, ts, event=Event(lambda t, y: t - ts[1]))
    assert solution.event_time == pytest.approx(ts[1], rel=1e-6)
    assert solution.ys[-1] == pytest.approx(np.exp(ts[0] - ts[1]), rel=1e-2)


def test_complex_impulse_or_reset_of_a_real_start():
    dosed = solve(decay, 0.0, [0, 1], impulses=Impulses([0.5], np.array([1j]))).ys[-1]
    turned = solve(
        decay, np.exp(0.5), [0, 1], event=Event(lambda t, y: t - 0.5, lambda t, y: 1j * y)
    )
    np.testing.assert_allclose([dosed, turned.ys[-1]], 0.60653j, rtol=1e-3)


def test_eager_solves_compile_once():
    relu, soft = (
        neuralode.MLPField(2, 8, activation=f, key=jax.random.key(0))
        for f in (jax.nn.relu, jax.nn.relu6)
    )
    before = assembly._compiled.cache_info().misses
    for k in np.linspace(1.5, 3, 5).tolist():
        ys = solve(lambda t, y, k=k: 0 * (relu(t, y) + soft(t, y)) - k * y, jnp.ones(2), [0, 1]).ys
        assert ys[-1, 0] == pytest.approx(np.exp(-k), rel=1e-3)
    assert assembly._compiled.cache_info().misses == before + 1


def test_a_changed_custom_derivative_is_not_mistaken_for_the_old_one():
    def gradient(factor):
        scaled = jax.custom_jvp(lambda p: p)
        scaled.defjvp(lambda p, dot: (p[0], factor * dot[0]))
        return jax.grad(lambda p: solve(lambda t, y: scaled(p), 0.0, [0, 1]).ys[-1])(1.0)

    np.testing.assert_allclose([gradient(2.0), gradient(3.0)], [2, 3], rtol=1e-5)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda p: solve(lambda t, y: p * y**2, 1.0, [0, 2]).ys[-1], "blows up"),
        (lambda p: steady_state(lambda t, y: p + y**2, 0.3), "no isolated root"),
    ],
)
def test_one_way_to_catch_a_failure_after_a_success(run, words):
    compiled = jax.jit(run)
    assert np.isfinite(compiled(-1.0))
    for call in (compiled, run):
        with pytest.raises(SolveError, match=words) as caught, unwrap_failures():
            float(call(1.0))
        assert neuralode.failure_reason(caught.value) == str(caught.value)


def test_a_failure_whose_error_is_lost_still_spoils_the_result(monkeypatch):
    monkeypatch.setattr("neuralode.core.failures.raise_failure", lambda *_: None)
    loss = lambda p: solve(lambda t, y: p * y**2, 1.0, [0, 0.1, 2], max_steps=777).ys[1]  # noqa: E731
    assert np.isnan(jax.jit(jax.value_and_grad(loss))(1.0)).all()


def test_solver_objects_are_honoured_or_refused():
    class Damped(diffrax.Heun):
        def step(self, *args, **options):
            raise NotImplementedError

    for solver, name in (
        (Damped(), "step"),
        (diffrax.Kvaerno5(root_find_max_steps=3), "root_find"),
    ):
        with pytest.raises(TypeError, match=f"the {name}.* would be ignored"):
            solve(decay, 1.0, [0, 1], solver=solver)
    assert neuralode.core.tableau.find_tableau(diffrax.Kvaerno5()).implicit


def test_collective_under_vmap_is_refused():
    def run(y0):
        return solve(lambda t, y: jax.lax.pmean(y, "i") - y, y0, [0, 1]).ys

    with pytest.raises(ValueError, match="Stack the batch"):
        jax.vmap(run, axis_name="i")(jnp.arange(3.0))


def test_starts_sharded_on_an_explicit_mesh(two_devices):
    def loss(rate, y0s):
        return jax.vmap(lambda y0: solve(lambda t, y: -rate * y, y0, [0, 1]).ys[-1])(y0s).sum()

    mesh = jax.make_mesh((2,), ("batch",))
    y0s = jax.device_put(jnp.ones((4, 3)), jax.NamedSharding(mesh, jax.P("batch")))
    assert loss(1.0, y0s) == pytest.approx(12 / np.e, rel=1e-3)
    with jax.set_mesh(mesh):
        got = jax.jit(jax.value_and_grad(loss))(1.0, y0s)
    np.testing.assert_allclose(got, [12 / np.e, -12 / np.e], rtol=1e-3)


@pytest.mark.parametrize("method", ["adjoint", pytest.param("backprop", marks=pytest.mark.slow)])
def test_gradient_for_each_start_on_an_explicit_mesh(method, two_devices):
    def loss(rate, y0):
        return solve(lambda t, y: -rate * y, y0, [0, 1], gradient=method).ys[-1]

    with jax.set_mesh(jax.make_mesh((2,), ("batch",))):
        y0s = jax.device_put(jnp.arange(4.0), jax.P("batch"))
        got = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(1.0, y0s)
    np.testing.assert_allclose(got, -np.arange(4) / np.e, rtol=1e-3)


@jax.custom_vjp
def cube(y):
    return y**3


cube.defvjp(lambda y: (y**3, y), lambda y, bar: (3 * y**2 * bar,))


def test_field_with_a_custom_vjp():
    def stiff(k):
        return solve(lambda t, y: -k * cube(y), 1.0, [0, 1], solver="kvaerno5").ys[-1]

    np.testing.assert_allclose(jax.value_and_grad(stiff)(1.5), [0.5, -0.125], rtol=1e-2)
    level = jax.value_and_grad(lambda q: steady_state(lambda t, y: q - cube(y), 1.0))(8.0)
    np.testing.assert_allclose(level, [2, 1 / 12], rtol=1e-4)
    flow = neuralode.CNF(lambda t, y: cube(y), dim=1)  # y(0) = x / sqrt(1 + 2 x^2)
    right = -0.5 * np.log(2 * np.pi) - 1 / 6 - 1.5 * np.log(3)
    assert flow.log_prob(jnp.ones(1)) == pytest.approx(right, rel=1e-3)


def test_field_with_a_while_loop():
    def loss(k, **options):
        def field(t, y):
            return -jax.lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, k * x[1]), (0, y))[
                1
            ]

        return solve(field, 1.0, [0, 1], **options).ys[-1]

    for method in ("adjoint", "backprop"):
        with pytest.raises(ValueError, match="gradient='forward'"):
            jax.grad(loss)(1.0, gradient=method)
    assert jax.grad(loss)(1.0, gradient="forward") == pytest.approx(-2 / np.e, rel=1e-3)


def test_ordered_print_in_a_field_is_refused():
    def field(t, y):
        jax.debug.print("{}", t, ordered=True)
        return -y

    with pytest.raises(ValueError, match="ordered=False"):
        solve(field, 1.0, [0, 1])


def test_monitor_hears_of_a_solve_whose_result_is_unused():
    passes = []
    jax.jit(lambda y0: [solve(decay, y0, [0, 1], monitor=passes.append), 0][1])(1.0)
    jax.effects_barrier()
    assert [x.phase for x in passes] == ["forward"]
