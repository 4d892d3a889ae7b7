"""Stiff problems, against sensitivities from SciPy's Radau."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from neuralode import solve

pytestmark = pytest.mark.usefixtures("x64")


def robertson(t, y, k):
    slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return jnp.array([back - slow, slow - back - fast, fast])


def hires(t, y, k):
    bound = k[2] * y[5] * y[7]
    return jnp.array(
        [
            -k[0] * y[0] + k[1] * y[1] + 8.32 * y[2] + 0.0007,
            k[0] * y[0] - 8.75 * y[1],
            -10.03 * y[2] + k[1] * y[3] + 0.035 * y[4],
            8.32 * y[1] + k[0] * y[2] - 1.12 * y[3],
            -1.745 * y[4] + k[1] * (y[5] + y[6]),
            -bound + 0.69 * y[3] + k[0] * y[4] - k[1] * y[5] + 0.69 * y[6],
            bound - 1.81 * y[6],
            1.81 * y[6] - bound,
        ]
    )


def van_der_pol(t, y, k):
    return jnp.array([y[1], k[0] * (1 - y[0] ** 2) * y[1] - y[0]])


PROBLEMS = {
    "robertson": (robertson, [1, 0, 0], [0.04, 3e7, 1e4], [0, 0.4, 40, 4e3, 1e5]),
    "hires": (hires, [1, 0, 0, 0, 0, 0, 0, 0.0057], [1.71, 0.43, 280], [0, 5, 321.8122]),
    "van der Pol": (van_der_pol, [2, 0], [1000], [0, 500, 1000]),  # past the first fast jump
}


def radau_sensitivities(field, y0, k, ts):
    """The saves, and their derivatives in log k and in y0."""
    size = len(y0)

    def slope(t, flat):
        y, tangents = flat[:size], flat[size:].reshape(size, -1)
        by_y, by_k = jax.jacfwd(field, (1, 2))(t, y, k)
        forcing = jnp.concatenate([by_k * k, jnp.zeros((size, size))], axis=1)
        return jnp.append(field(t, y, k), by_y @ tangents + forcing)

    start = np.append(y0, np.eye(size, len(k) + size, len(k)))
    fast, jacobian = jax.jit(slope), jax.jit(jax.jacfwd(slope, 1))
    ys = solve_ivp(
        lambda t, y: np.array(fast(t, y)),
        (ts[0], ts[-1]),
        start,
        "Radau",
        ts,
        jac=lambda t, y: np.array(jacobian(t, y)),
        rtol=1e-8,
        atol=1e-12,
    ).y.T
    return ys[:, :size], ys[:, size:].reshape(len(ts), size, -1)


@pytest.mark.parametrize("name", PROBLEMS)
def test_gradient_against_radau(name):
    field, *arrays = PROBLEMS[name]
    y0, k, ts = (np.array(x, float) for x in arrays)
    ys, sensitivities = radau_sensitivities(field, y0, k, ts)
    weights = np.random.default_rng(0).normal(size=ys.shape) / np.abs(ys).max(axis=0)

    def loss(log_k, y0):
        options = {"solver": "kvaerno5", "rtol": 1e-9, "atol": 1e-13}
        return (weights * solve(field, y0, ts, args=jnp.exp(log_k), **options).ys).sum()

    got = np.concatenate(jax.jit(jax.grad(loss, (0, 1)))(np.log(k), y0))
    np.testing.assert_allclose(got, np.einsum("ti,tij->j", weights, sensitivities), rtol=1e-4)


@pytest.mark.parametrize(("solver", "order"), [("kvaerno3", 3), ("kvaerno4", 4), ("kvaerno5", 5)])
def test_order_of_convergence(solver, order):
    def error(steps):
        options = {"solver": solver, "dt": 2 / steps, "rtol": 1e-10, "atol": 1e-12}
        ys = solve(lambda t, y: y**2 * jnp.cos(t), 0.5, [0, 2], **options).ys
        return abs(ys[-1] - 1 / (2 - np.sin(2)))

    assert order - 0.5 < np.log2(error(40) / error(80)) < order + 1.2


@pytest.mark.parametrize("span", [1e5, 1e11])
def test_backward_pass_costs_about_what_the_forward_one_does(span):
    passes, (_, y0, k, _) = [], PROBLEMS["robertson"]
    options = {"solver": "kvaerno5", "monitor": passes.append}
    jax.grad(lambda k: solve(robertson, np.array(y0), [0, span], args=k, **options).ys[-1, 0])(
        np.array(k)
    )
    jax.effects_barrier()
    work = {x.phase: x for x in passes}
    assert work["backward"].steps <= 2 * work["forward"].steps
    assert work["backward"].evaluations <= 3 * work["forward"].evaluations


def test_stiff_costate_of_a_state_at_rest():
    def loss(rate, target, y0):
        def field(t, y):
            return jnp.array([rate * (target - y[0]), y[0] - y[1]])

        return solve(field, y0, [0, 1], solver="kvaerno5").ys[-1].sum()

    _, by_target, by_y0 = jax.grad(loss, (0, 1, 2))(1e7, 1.0, jnp.ones(2))
    np.testing.assert_allclose([by_target, *by_y0], [2 - 1 / np.e, 0, 1 / np.e], atol=1e-3)
