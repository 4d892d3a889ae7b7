import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuralode import SolveError, solve

pytestmark = pytest.mark.usefixtures("x64")


def test_gradient_is_exact_for_its_own_coarse_steps():
    @jax.jit
    def loss(p):
        def field(t, y):
            return jnp.array([y[1], -p * jnp.sin(y[0])])

        options = {"solver": "midpoint", "dt": 0.15, "gradient": "reversible"}
        return solve(field, jnp.ones(2), [0, 0.7, 2], **options).ys.sum()

    difference = float(loss(1 + 1e-6) - loss(1 - 1e-6)) / 2e-6
    assert jax.grad(loss)(1.0) == pytest.approx(difference, rel=1e-7)


def test_contraction_is_loud():
    with pytest.raises(SolveError, match="reversible scheme has become unstable"):
        solve(lambda t, y: 5 * (jnp.cos(t) - y), 0.0, [0, 20], gradient="reversible")


def test_rounding_that_destroys_the_way_back_is_loud():
    def loss(p):  # each step back magnifies rounding by 1 / 0.999
        options = {"solver": "euler", "dt": 2e-5, "gradient": "reversible"}
        return solve(lambda t, y: p * jnp.cos(y), np.float32(1), [0, 1], **options).ys[-1]

    with pytest.raises(RuntimeError, match="could not rebuild the state"):
        jax.grad(loss)(np.float32(1)).block_until_ready()
