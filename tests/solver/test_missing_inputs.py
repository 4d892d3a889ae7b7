"""Inputs with missing values, against SciPy's curves through the samples that are there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference_curves import curve_through

from neuralode import Input, solve

NAN = np.nan
KINDS = ["held", "linear", "cubic"]


def gappy(count, *channels):
    random = np.random.default_rng(0)
    ts, values = np.cumsum(random.uniform(0.2, 1, count)), random.normal(size=(count, *channels))
    return ts, np.where(random.random(values.shape) < 0.4, NAN, values)


@pytest.mark.parametrize("kind", KINDS)
def test_each_channel_passes_through_its_own_samples_in_any_units(kind):
    ts, values = gappy(14, 2, 2)
    values[:3, 0, 0] = values[-3:, 0, 1] = NAN
    values[:, 1, 1] = np.sin(ts)
    at = np.linspace(-1, ts[-1] + 1, 200)
    right = np.transpose([curve_through(ts, x, kind)(at) for x in values.reshape(14, 4).T])

    def in_units(second, metre):
        return Input(ts * second, values * metre, kind)(at * second) / metre

    found = jax.jit(jax.vmap(in_units))(np.array([1, 1e-6, 1e7]), np.array([1, 1e8, 1e-9]))
    np.testing.assert_allclose(found.reshape(3, 200, 4), [right] * 3, atol=2e-5)


def test_a_lone_value_is_constant_and_a_jump_survives_a_gap():
    ts = np.array([0, 1, 2, 2, 3, 4.0])
    values = np.array([[NAN, NAN, NAN, 7, NAN, NAN], [0, NAN, 2, 5, NAN, 3]]).T
    found = jax.jit(lambda at: Input(ts, values, "cubic")(at))(np.array([-1, 0.5, 1.9, 2, 3.5, 9]))
    np.testing.assert_allclose(found.T, [[7] * 6, [0, 0.5, 1.9, 5, 3.5, 3]], atol=1e-6)


@pytest.mark.slow  # 150 samples are so many that the solver reads them from tables
@pytest.mark.parametrize(("kind", "count"), [("held", 12), ("linear", 12), ("cubic", 150)])
def test_gradient_of_a_solve_in_values_and_times(kind, count, x64):
    ts, values = gappy(count, 2)
    span = np.array([0, ts[-1] + 1])

    def ours(ts, values):
        drive = Input(ts, values, kind)
        return solve(lambda t, y: t * drive(t).sum(), 0.0, span, rtol=1e-9).ys[-1]

    def right(ts, values):
        """Three Gauss points between samples are exact."""
        nodes, weights = np.polynomial.legendre.leggauss(3)
        edges = np.r_[span[0], ts, span[1]][:, None]
        halves = np.diff(edges, axis=0) / 2
        at = edges[:-1] + halves * (1 + nodes)
        return sum(np.sum(halves * weights * at * curve_through(ts, x, kind)(at)) for x in values.T)

    value, (by_ts, by_values) = jax.jit(jax.value_and_grad(ours, (0, 1)))(ts, values)
    assert value == pytest.approx(right(ts, values), rel=1e-7)
    assert not by_values[np.isnan(values)].any()
    later, higher = 1e-5 * np.cos(7 * ts), 1e-5 * np.sin(np.arange(2.0 * count)).reshape(-1, 2)
    for found, dt, dv in [(by_ts @ later, later, 0), (np.sum(by_values * higher), 0, higher)]:
        rise = right(ts + dt, values + dv) - right(ts - dt, values - dv)
        assert found == pytest.approx(rise / 2, rel=1e-5)


def test_devices_and_samples_with_and_without_gaps(two_devices):
    ts, values = np.arange(4.0), np.tile([0.0, 1, 2, 3], (4, 1))
    values[0, 1] = NAN
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    halfway = jax.vmap(lambda values: Input(ts, values, "cubic")(1.5))
    sharded = jax.shard_map(halfway, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    found = jax.jit(jax.grad(lambda values: sharded(values).sum()))(values)
    np.testing.assert_allclose(found[1:], [np.array([-1, 9, 9, -1]) / 16] * 3, atol=1e-6)
    alone = [curve_through(ts, 0 * values[0] + unit, "cubic")(1.5) for unit in np.eye(4)]
    np.testing.assert_allclose(found[0], alone, atol=1e-6)


def test_a_channel_with_no_value_is_named_or_else_stays_nan():
    values = np.array([[1, NAN], [NAN, NAN]])
    with pytest.raises(ValueError, match=r"values\[:, 1\] is all NaN"):
        Input([0, 1], values)
    found = jax.jit(lambda values: Input([0, 1], values)(0.5))(values)
    np.testing.assert_array_equal(found, [1, NAN])


def test_a_complete_input_holds_only_its_times_and_values():
    """Saved parameters are known by these paths."""
    leaves = jax.tree.leaves_with_path(Input([0, 1], jnp.ones(2), "cubic"))
    assert [jax.tree_util.keystr(path) for path, _ in leaves] == [".ts", ".values"]
