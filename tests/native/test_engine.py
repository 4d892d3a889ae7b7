"""Solves run as machine code wherever they can, with the results of XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import neuralode
from neuralode import solve
from neuralode.native import machine

TS = np.array([0, 0.4, 1.5])
slow = pytest.mark.slow


def decay(t, y, rate):
    return -rate * y


def end(y0, rate, **options):
    options = {"backend": "native", "rtol": 1e-5, "atol": 1e-8} | options
    return solve(decay, y0, TS, args=rate, **options).ys[-1]


def backends(function):
    """The engine of each pass that `function(monitor)` runs."""
    seen = []
    jax.block_until_ready(function(lambda work: seen.append((work.phase, work.backend))))
    jax.effects_barrier()
    return dict(seen)


@pytest.mark.parametrize(
    "gradient",
    ["adjoint", "backprop", *(pytest.param(x, marks=slow) for x in ("backsolve", "reversible"))],
)
def test_every_method_runs_natively_by_default(gradient):
    def slope(monitor):
        found = jax.grad(end, 1)(2.0, 0.7, gradient=gradient, backend="auto", monitor=monitor)
        np.testing.assert_allclose(found, -3 * np.exp(-1.05), rtol=1e-3)

    assert set(backends(slope).values()) == {"native"}


def test_large_constants_stay_inside_the_machine_code():
    rates = np.linspace(0.1, 1, 600, dtype="float32")
    field = jax.jit(lambda t, y, scale: -scale * rates * y)

    def total(scale):
        return solve(field, jnp.ones(600), [0, 1], args=scale, backend="native").ys[-1].sum()

    expected = np.exp(-rates).sum(), -rates @ np.exp(-rates)
    np.testing.assert_allclose(jax.value_and_grad(total)(1.0), expected, rtol=1e-3)


def test_a_large_network_and_a_complex_state_are_left_to_xla():
    weights = jnp.eye(1024)

    def large(monitor):
        return solve(lambda t, y: -weights @ y, jnp.ones(1024), TS, monitor=monitor).ys

    assert backends(large) == {"forward": "xla"}
    assert backends(lambda monitor: end(1j, 1, backend="auto", monitor=monitor))["forward"] == "xla"


def test_forcing_it_names_the_reason():
    with pytest.raises(ValueError, match=r"backend='native' .*complex"):
        end(1j, 1.0)
    with pytest.raises(ValueError, match="exported"):
        jax.export.export(jax.jit(lambda y: end(y, 1.0, throw=False)))(1.0)


@slow
def test_a_backward_pass_that_cannot_be_compiled_still_reads_the_tiles():
    @jax.custom_vjp
    def negated(y):
        return -y

    negated.defvjp(lambda y: (-y, None), lambda _, bar: ((bar * 1j * 1j).real,))

    def slopes(monitor):
        def total(y0):
            return jax.vmap(lambda y: solve(lambda t, y: negated(y), y, TS, monitor=monitor).ys)(y0)

        found = jax.grad(lambda y0: total(y0)[:, -1].sum())(jnp.ones(40))
        np.testing.assert_allclose(found, np.exp(-1.5), rtol=1e-2)

    assert backends(slopes) == {"forward": "native", "backward": "xla"}


@pytest.mark.parametrize("gradient", ["adjoint", pytest.param("backprop", marks=slow)])
def test_uneven_tiles_of_an_inner_level_give_the_closed_form(gradient):
    y0, rates = np.linspace(1, 2, 37, dtype="f4"), np.array([0.5, 1, 3], "f4")

    def loss(y0, rates, scales):
        over_starts = jax.vmap(lambda y, s, r: end(y, r * s, gradient=gradient), (0, 0, None))
        ends = jax.vmap(over_starts, (None, None, 0))(y0, scales, rates)
        return jnp.sum(ends**2)

    def exact(y0, rates, scales):
        return jnp.sum((y0 * jnp.exp(-1.5 * rates[:, None] * scales)) ** 2)

    ours, right = (jax.jit(jax.grad(f, (0, 1, 2)))(y0, rates, y0 / 2) for f in (loss, exact))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3), ours, right)


@slow
def test_bits_do_not_depend_on_the_number_of_cores(monkeypatch):
    y0, found = jnp.linspace(1, 9, 200), []
    for cores in (1, 5):
        monkeypatch.setattr(machine, "CORES", cores)
        jax.clear_caches()
        slope = jax.jit(jax.grad(lambda rate: jax.vmap(lambda y: end(y, rate))(y0).sum()))
        found += [float(slope(0.7)) for _ in range(20)]
    assert len(set(found)) == 1


def test_a_failure_in_a_tile_names_its_sample():
    y0 = jnp.ones(70).at[69].set(jnp.nan)
    with pytest.raises(RuntimeError, match="in sample 69 at"):
        jax.block_until_ready(jax.vmap(lambda y: end(y, 1.0))(y0))


def test_under_shard_map_and_vmap_outside_grad():
    mesh, rates = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jnp.arange(1.0, 5)
    slopes = jax.vmap(jax.grad(lambda rate: end(2.0, rate)))
    sharded = jax.shard_map(
        slopes, mesh=mesh, in_specs=PartitionSpec("x"), out_specs=PartitionSpec("x")
    )
    np.testing.assert_allclose(jax.jit(sharded)(rates), -3 * np.exp(-1.5 * rates), rtol=1e-3)


@slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("solver", ["tsit5", "kvaerno5"])
@pytest.mark.parametrize("derivative", [jax.jacrev, jax.jacfwd, jax.hessian])
def test_events_and_doses_agree_with_xla(solver, derivative):
    def ends(p, backend):
        event = neuralode.Event(lambda t, y: y[0] - 0.5, lambda t, y: y * p[1], -1)
        options = {"event": event, "impulses": neuralode.Impulses(TS[1:2], p[None])}
        options |= {"solver": solver, "rtol": 1e-8, "atol": 1e-10, "backend": backend}
        return solve(lambda t, y: -p[0] * y * y[::-1], jnp.ones(2), TS, **options).ys[-1]

    ours, xla = (derivative(ends)(jnp.array([1.3, 1.6]), x) for x in ("native", "xla"))
    np.testing.assert_allclose(ours, xla, rtol=1e-6)


def test_eager_calls_compile_once(monkeypatch):
    slope = jax.grad(end, 1)
    slope(2.0, 0.7)
    monkeypatch.setattr("neuralode.native.call.translate", None)
    monkeypatch.setattr("neuralode.native.runtime.pack", None)
    np.testing.assert_allclose(slope(1.0, 0.2), -1.5 * np.exp(-0.3), rtol=1e-3)
