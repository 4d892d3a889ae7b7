"""JAX's transformations around `solve`, against the closed form of y' = -p y."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from neuralode import MLPField, solve

pytestmark = pytest.mark.usefixtures("x64")


def numerical(p, y0=1.5, t=0.8, **options):
    ts = jnp.array([0, t / 2, t])
    options = {"solver": "bosh3", "rtol": 1e-7, "atol": 1e-9} | options
    return solve(lambda t, y: -p * y, y0, ts, **options).ys[1:].sum()


def exact(p, y0=1.5, t=0.8):
    return y0 * (jnp.exp(-p * t / 2) + jnp.exp(-p * t))


def assert_same(transform, *arguments, **options):
    ours = jax.jit(transform(lambda *x: numerical(*x, **options)))(*arguments)
    for got, right in zip(jax.tree.leaves(ours), jax.tree.leaves(transform(exact)(*arguments))):
        np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-8)


def vmap(f):
    return lambda p: jax.vmap(f)(p * jnp.array([1.0, 2.0])).sum()


def scan(f):
    return lambda p: jax.lax.scan(lambda x, _: (x + f(x), None), p, length=2)[0]


TRANSFORMS = {
    "jit": jax.jit,
    "grad": jax.grad,
    "vmap": vmap,
    "scan": scan,
    "checkpoint": jax.checkpoint,
}
ORDERS = list(itertools.permutations(TRANSFORMS))
# An order and its reverse put each transformation both inside and outside of each other one.
QUICK = {ORDERS[0], ORDERS[0][::-1], ORDERS[40], ORDERS[40][::-1]}


@pytest.mark.parametrize(
    "order",
    [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow, id="-".join(x)) for x in ORDERS],
)
def test_every_order(order):
    ours, right = numerical, exact
    for name in order:
        ours, right = TRANSFORMS[name](ours), TRANSFORMS[name](right)
    assert ours(0.7) == pytest.approx(float(right(0.7)), rel=1e-4)


@pytest.mark.parametrize("gradient", ["adjoint", "backsolve", "backprop", "forward"])
def test_nested_vmap_over_parameters_states_and_times(gradient):
    def transform(f):
        f = jax.vmap(jax.vmap(jax.vmap(f, (None, 0, None)), (0, None, None)), (None, None, 0))
        return jax.value_and_grad(lambda *x: (f(*x) ** 2).sum(), (0, 1, 2))

    arguments = jnp.array([0.5, 2.0]), jnp.array([1.0, -2.0, 3.0]), jnp.array([0.3, -1.0])
    assert_same(transform, *arguments, gradient=gradient)


def test_gradient_per_sample():
    assert_same(lambda f: jax.vmap(jax.grad(f, (0, 1)), (None, 0)), 0.7, jnp.array([1.0, 2.0]))


SECOND_ORDER = {
    "forward over reverse": lambda f: jax.jacfwd(jax.grad(f)),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(f)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "forward over forward": lambda f: jax.jacfwd(jax.jacfwd(f)),
}


@pytest.mark.parametrize(
    ("gradient", "mode"),
    [
        pytest.param(
            g,
            mode,
            marks=() if g == "adjoint" and mode == "forward over reverse" else pytest.mark.slow,
        )
        for g in ("adjoint", "backsolve", "backprop", "forward")
        for mode in SECOND_ORDER
    ],
)
def test_hessian_in_parameter_state_and_time(gradient, mode):
    def transform(f):
        return SECOND_ORDER[mode](lambda x: f(*x) ** 2)

    assert_same(transform, jnp.array([0.7, 1.5, 0.8]), gradient=gradient)


def test_hessian_at_rest_is_under_error_control():
    def misfit(p):
        return solve(lambda t, y: p - y, 1.0, [0, 10]).ys[-1] - 1

    product = jax.jit(lambda p: jax.jvp(jax.grad(lambda p: misfit(p) ** 2), (p,), (1e-9,))[1])(1.0)
    assert product / 1e-9 == pytest.approx(2 * (1 - np.exp(-10)) ** 2, rel=1e-2)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(check_vma):
    mesh = Mesh(np.array(jax.devices()), "samples")

    def transform(f):
        sharded = jax.shard_map(
            jax.vmap(f, (None, 0, 0)),
            mesh=mesh,
            in_specs=(PartitionSpec(), PartitionSpec("samples"), PartitionSpec("samples")),
            out_specs=PartitionSpec("samples"),
            check_vma=check_vma,
        )
        return jax.value_and_grad(lambda *x: sharded(*x).sum(), (0, 1))

    values = jnp.arange(1.0, 2 * mesh.size + 1)  # later devices take more steps
    assert_same(transform, 0.7, values, values)


def test_shard_map_with_a_field_that_closes_over_its_shard():
    def loss(rate, weight):
        def field(t, y):
            return -jnp.where(weight > 0, jax.nn.softplus(rate), rate) * weight * y

        return solve(field, jnp.ones(1), [0, 1], rtol=1e-6).ys[-1]

    mesh = Mesh(np.array(jax.devices()), "x")
    shards = PartitionSpec("x")
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=(PartitionSpec(), shards), out_specs=shards)
    weights = jnp.linspace(0.1, 5, mesh.size)
    gradient = jax.jit(jax.grad(lambda rate: sharded(rate, weights).sum()))(0.3)
    right = jax.grad(lambda rate: jnp.exp(-jax.nn.softplus(rate) * weights).sum())(0.3)
    np.testing.assert_allclose(gradient, right, rtol=1e-4)


def test_new_weights_need_no_compilation(caplog):
    def run(seed):
        field = MLPField(2, 8, activation=jax.nn.softplus, key=jax.random.key(seed))
        as_module = solve(field, jnp.ones(2), [0, 1]).ys
        return as_module, solve(lambda t, y: field(t, y), jnp.ones(2), [0, 1]).ys

    first = run(0)
    with jax.log_compiles():
        second = run(1)
    assert "Compiling" not in caplog.text
    assert np.array_equal(*second)
    assert not np.allclose(first[0], second[0])


def test_closed_over_values_are_never_stale():
    rate = {"now": 1.0}

    def field(t, y):
        return -rate["now"] * y

    for rate["now"] in (1.0, 2.0, np.array([3.0]), np.array([0.5])):
        ys = solve(field, jnp.ones(1), [0, 1], rtol=1e-6).ys
        np.testing.assert_allclose(ys[-1], np.exp(-rate["now"]), rtol=1e-4)


def test_equinox_filters():
    class Decay(eqx.Module):
        rate: jax.Array
        name: str = "decay"

        def __call__(self, t, y):
            return -self.rate * y

    @eqx.filter_jit
    @eqx.filter_grad
    def gradient(field, y0):
        return eqx.filter_vmap(solve, in_axes=(None, 0, None))(field, y0, (0.0, 1.0)).ys[:, 1].sum()

    assert gradient(Decay(jnp.array(1.0)), jnp.ones(3)).rate == pytest.approx(-3 / np.e, rel=1e-3)
