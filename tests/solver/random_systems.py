"""Seeded random systems, and their gradients from the variational equation solved by diffrax.

`python tests/solver/random_systems.py 1000` prints the worst error over that many draws.
"""

import functools
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import neuralode

KINDS = ("at rest", "near rest", "contracting", "forced", "badly scaled")
TOLERANCES = ((1e-3, 1e-6), (1e-8, 1e-10))


def draw(seed):
    """Returns the kind, the differentiated inputs and the constants of one system."""
    rng = np.random.default_rng(seed)
    kind, size = KINDS[seed % 5], (1, 3)[seed // 5 % 2]

    def log_uniform(low, high, shape=size):
        return np.exp(rng.uniform(np.log(low), np.log(high), shape))

    coupling = rng.normal(size=(size, size)) * log_uniform(0.1, 3, ())
    rates = log_uniform(0.02, 60 if kind == "contracting" else 3)
    centre = rng.normal(size=size) * rng.integers(2)
    offset = {"at rest": 0, "near rest": 1e-4}.get(kind, rng.integers(4) > 0)
    scaled = kind == "badly scaled"
    params = {
        "matrix": coupling - coupling.T - np.diag(rates),
        "layer": rng.normal(size=(size, size)) * 0.5 * (offset == 1) * rng.integers(2),
        "forcing": rng.normal(size=size) * (kind == "forced") * rng.choice([0, 1e-4, 1]),
    }
    state_units = log_uniform(1e-2, 1e4) if scaled else np.ones(size)
    units = {k: log_uniform(1e-4, 1e4, v.shape) ** scaled for k, v in params.items()}
    span = rng.uniform(1, 10)
    constants = {
        "units": units,
        "state_units": state_units,
        "centre": centre,
        "frequency": log_uniform(0.3, 30),
        "phase": rng.uniform(0, 2 * np.pi, size) * rng.integers(2),
        "ts": np.array([0, *np.sort(rng.uniform(0, span, 3)), span]),
        "weights": rng.normal(size=(5, size))
        * (rng.random((5, 1)) < [[1], [0.3], [0.3], [0.3], [1]]),
        "loss_scale": log_uniform(1e-8, 1e8, ()),
    }
    y0 = (centre + offset * rng.normal(size=size)) * state_units
    return kind, (y0, {k: v * units[k] for k, v in params.items()}), constants


def field(t, y, params, constants):
    matrix, layer, forcing = (
        params[k] / constants["units"][k] for k in ("matrix", "layer", "forcing")
    )
    x = y / constants["state_units"]
    wave = jnp.sin(constants["frequency"] * t + constants["phase"])
    slope = matrix @ (x - constants["centre"]) + layer @ jnp.tanh(x + 0.5) + forcing * wave
    return slope * constants["state_units"]


def loss_of(ys, constants):
    return constants["loss_scale"] * jnp.sum(constants["weights"] * ys / constants["state_units"])


@jax.jit
def variational_gradient(inputs, constants):
    """Short fixed steps of order 8, so that no error control is trusted."""
    flat, unravel = ravel_pytree(inputs)

    def slope(t, state, _):
        def of(y, flat):
            return field(t, y, unravel(flat)[1], constants)

        by_state, by_inputs = jax.jacfwd(of, (0, 1))(state[0], flat)
        return of(state[0], flat), by_state @ state[1] + by_inputs

    ts = constants["ts"]
    grid = jnp.append(jnp.linspace(ts[:-1], ts[1:], 1000, endpoint=False).T.ravel(), ts[-1])
    _, sensitivities = diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        diffrax.Dopri8(),
        ts[0],
        ts[-1],
        None,
        (inputs[0], jnp.eye(len(inputs[0]), len(flat))),
        saveat=diffrax.SaveAt(ts=ts),
        stepsize_controller=diffrax.StepTo(grid),
    ).ys
    return jax.vmap(loss_of, (2, None))(sensitivities, constants)


@functools.partial(jax.jit, static_argnums=(2, 3))
def default_gradient(inputs, constants, rtol, atol):
    def loss(inputs):
        y0, params = inputs
        solution = neuralode.solve(
            lambda t, y: field(t, y, params, constants), y0, constants["ts"], rtol=rtol, atol=atol
        )
        return loss_of(solution.ys, constants)

    return ravel_pytree(jax.grad(loss)(inputs))[0]


def errors_in_rtol(seed):
    """For each tolerance, the worst entry's error over rtol * max(|right|, 0.1).

    The floor of 0.1 is taken in the units in which the system was drawn.
    """
    _, inputs, constants = draw(seed)
    units = ravel_pytree((constants["state_units"], constants["units"]))[0]
    right = variational_gradient(inputs, constants)
    size = np.maximum(np.abs(right), 0.1 * constants["loss_scale"] / units)
    return [
        float(np.max(np.abs(default_gradient(inputs, constants, rtol, atol) - right) / size) / rtol)
        for rtol, atol in TOLERANCES
    ]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    errors = np.array([errors_in_rtol(seed) for seed in range(int(sys.argv[1]))])
    for (rtol, _), column in zip(TOLERANCES, errors.T):
        worst = ", ".join(f"{column[i]:.1f} (seed {i})" for i in np.argsort(-column)[:4])
        print(f"rtol {rtol:g}: error over rtol: median {np.median(column):.2f}, worst {worst}")
