"""Seeded random systems, and their gradients from short fixed steps of order 8 in diffrax.

`python tests/solver/random_systems.py 1000` prints, by kind, the worst error over that many draws
and how many raised.
"""

import functools
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from scipy.integrate import solve_ivp

import neuralode

KINDS = ("at rest", "near rest", "contracting", "forced", "oscillating", "switching")
SETTINGS = (("float64", 1e-3), ("float64", 1e-8), ("float32", 1e-3))
SIZES = (3, 1, 30, 3)
PIECES, STEPS = 96, 20  # of the reference: pieces of the span, and steps in each


def draw(seed):
    """The kind, the differentiated inputs and the constants of one system, all exact in float32."""
    rng = np.random.default_rng(seed)
    kind, size = KINDS[seed % 6], SIZES[seed // 6 % 4]
    size = max(size, 3) if kind == "oscillating" else size

    def log_uniform(low, high, shape=size):
        return np.exp(rng.uniform(np.log(low), np.log(high), shape))

    def units(shape):
        """From 1e-12 to 1e9, in half of the draws. Powers of two change no digit of the problem."""
        return 2.0 ** (rng.integers(-40, 31, shape) * (seed // 24 % 2))

    coupling = rng.normal(size=(size, size)) * log_uniform(0.1, 3, ()) * min(1, 2 / size**0.5)
    rotation, span = coupling - coupling.T, rng.uniform(1, 10)
    rates = log_uniform(0.02, 60 if kind == "contracting" else 3)
    centre = rng.normal(size=size) * rng.integers(2)
    offset = {"at rest": 0, "near rest": 1e-4, "switching": 1}.get(kind, rng.integers(4) > 0)
    layer = rng.normal(size=(size, size)) * min(0.5, size**-0.5) * (offset == 1) * rng.integers(2)
    if kind == "oscillating":  # Hamiltonian, so that the period depends on the amplitude
        bend = rng.uniform(0, 1 if size == 3 else 0.1) * (offset == 1)
        span = log_uniform(5, 100, ()) * 2 * np.pi / np.linalg.norm(rotation, 2) / (1 + bend)
        layer, rates = bend * rotation, rates * rng.integers(2) / span
    params = {
        "matrix": rotation - np.diag(rates),
        "layer": layer,
        "forcing": rng.normal(size=size) * (kind == "forced") * rng.choice([0, 1e-4, 1]),
    }
    if kind == "switching":
        # The first component meets a threshold, which pushes only the others, so nothing sticks.
        params["switch"] = np.array([centre[0] + 0.2 * rng.normal(), rng.uniform(0, span)])
        params["pushes"] = rng.normal(size=(3, size)) * [[1], [0.5], [1]]
    constants = {
        "units": {name: units(value.shape) for name, value in params.items()},
        "state_units": units(size),
        "centre": centre,
        "frequency": log_uniform(0.3, 30) * (kind != "oscillating"),
        "phase": rng.uniform(0, 2 * np.pi, size) * rng.integers(2),
        "ts": np.array([0, *np.sort(rng.uniform(0, span, 3)), span]),
        "weights": rng.normal(size=(5, size))
        * (rng.random((5, 1)) < [[1], [0.3], [0.3], [0.3], [1]]),
        "loss_scale": log_uniform(1e-8, 1e8, ()),
    }
    y0 = (centre + offset * rng.normal(size=size)) * constants["state_units"]
    inputs = y0, {name: value * constants["units"][name] for name, value in params.items()}
    return kind, *jax.tree.map(lambda x: np.float32(x).astype(float), (inputs, constants))


def surfaces(t, y, params, constants):
    level, time = params["switch"] / constants["units"]["switch"]
    return jnp.array([y[0] / constants["state_units"][0] - level, t - time])


def field(t, y, params, constants, sides=None):
    """With `sides`, the switches are held on those sides of their surfaces."""
    p = {name: value / constants["units"][name] for name, value in params.items()}
    x = y / constants["state_units"]
    wave = jnp.sin(constants["frequency"] * t + constants["phase"])
    slope = (
        p["matrix"] @ (x - constants["centre"])
        + p["layer"] @ jnp.tanh(x + 0.5)
        + p["forcing"] * wave
    )
    if "switch" in p:
        depth = x[0] - p["switch"][0]
        above, late = (depth > 0, t > p["switch"][1]) if sides is None else sides
        spring = jax.nn.relu(depth) if sides is None else above * depth
        others = jnp.arange(len(x)) > 0
        slope += jnp.where(above & others, p["pushes"][0], 0) + spring * p["pushes"][1]
        slope += jnp.where(late, p["pushes"][2], 0)
    return slope * constants["state_units"]


def loss_of(ys, constants):
    return constants["loss_scale"] * jnp.sum(constants["weights"] * ys / constants["state_units"])


fast_field = jax.jit(field)


def pieces(inputs, constants):
    """The ends of the reference's pieces, and the surface at each or -1. SciPy finds those."""
    (y0, params), ts = inputs, constants["ts"]
    ends = [(t, -1) for t in ts[1:]]
    if "switch" in params:
        units, (level, time) = (
            constants["state_units"],
            params["switch"] / constants["units"]["switch"],
        )
        arguments = jax.device_put((params, constants))
        found = solve_ivp(
            lambda t, x: np.asarray(fast_field(t, x * units, *arguments)) / units,
            ts[[0, -1]], y0 / units, events=lambda t, x: x[0] - level,
            rtol=1e-7, atol=1e-9, max_step=0.1,
        )  # fmt: skip
        ends += [(t, 0) for t in found.t_events[0]] + [(time, 1)]
    ends += [(t, -1) for t in np.linspace(0, ts[-1], PIECES - len(ends) + 2)[1:-1]]
    times, kinds = map(np.array, zip(*sorted(ends)))
    return times, kinds


@jax.jit
def reference_gradient(inputs, constants, times, kinds):
    """No error control is trusted. A piece that ends at a surface is put onto it by Newton's
    method, which gives its end the right derivative."""

    def loss(inputs):
        y0, params = inputs

        def piece(carry, end):
            (t, y, sides), (t_end, kind) = carry, end

            def advance(t, y, t_end, steps):
                h, tableau = (t_end - t) / steps, diffrax.Dopri8.tableau
                a = np.array(
                    [np.pad(row, (0, 13 - len(row))) for row in [[], *tableau.a_lower[:-1]]]
                )

                def step(y, t):
                    def stage(slopes, i):
                        row = jnp.asarray(a)[i]
                        slope = field(
                            t + h * row.sum(), y + h * row @ slopes, params, constants, sides
                        )
                        return slopes.at[i].set(slope), None

                    slopes = jax.lax.scan(stage, jnp.zeros((13, len(y))), jnp.arange(13))[0]
                    return y + h * tableau.b_sol[:-1] @ slopes, None

                return jax.lax.scan(step, y, t + h * jnp.arange(steps))[0]

            y = advance(t, y, t_end, STEPS)
            if "switch" in params:

                def newton(_, point):
                    slope = field(*point, params, constants, sides)
                    gap, rate = jax.jvp(
                        lambda t, y: surfaces(t, y, params, constants)[kind], point, (1.0, slope)
                    )
                    t_end = point[0] - jnp.where(kind >= 0, gap / rate, 0)
                    return t_end, advance(*point, t_end, 1)

                t_end, y = jax.lax.fori_loop(0, 3, newton, (t_end, y))
            return (t_end, y, sides ^ (jnp.arange(2) == kind)), y

        sides = (
            surfaces(0.0, y0, params, constants) > 0 if "switch" in params else jnp.zeros(2, bool)
        )
        ys = jax.lax.scan(piece, (0.0, y0, sides), (times, kinds))[1]
        return loss_of(
            jnp.vstack([y0, ys[jnp.searchsorted(times, constants["ts"][1:])]]), constants
        )

    return ravel_pytree(jax.grad(loss)(inputs))[0]


@jax.jit
def default_gradient(inputs, constants, rtol):
    """NaN where `solve` would have raised."""

    def loss(inputs):
        y0, params = inputs
        solution = neuralode.solve(
            lambda t, y: field(t, y, params, constants), y0, constants["ts"], rtol=rtol, throw=False
        )
        return loss_of(solution.ys, constants), solution.ok

    gradient, ok = jax.grad(loss, has_aux=True)(inputs)
    return jnp.where(ok, ravel_pytree(gradient)[0], jnp.nan)


@functools.cache
def right_gradient(seed):
    _, inputs, constants = draw(seed)
    with jax.enable_x64(True):
        return np.asarray(reference_gradient(inputs, constants, *pieces(inputs, constants)))


def error_in_rtol(seed, precision, rtol):
    """The worst entry's error over rtol * max(|right|, 0.1), or NaN if the solve raised.

    The floor of 0.1 is taken in the units in which the system was drawn.
    """
    (_, inputs, constants), right = draw(seed), right_gradient(seed)
    units = np.concatenate(
        [x.ravel() for x in jax.tree.leaves((constants["state_units"], constants["units"]))]
    )
    with jax.enable_x64(precision == "float64"):
        got = np.asarray(
            default_gradient(
                *jax.tree.map(lambda x: x.astype(precision), (inputs, constants)), rtol
            )
        )
    return (
        np.max(
            np.abs(got - right) / np.maximum(np.abs(right), 0.1 * constants["loss_scale"] / units)
        )
        / rtol
    )


def table(seeds):
    rows = [
        (*x, KINDS[seed % 6], seed, error_in_rtol(seed, *x)) for seed in seeds for x in SETTINGS
    ]
    frame = pd.DataFrame(rows, columns=["precision", "rtol", "kind", "seed", "error"]).set_index(
        "seed"
    )
    figures = {
        "draws": "size",
        "raised": lambda x: x.isna().sum(),
        "median": "median",
        "worst": "max",
    }
    return frame.groupby(["precision", "rtol", "kind"]).error.agg(
        **figures, at_seed=lambda x: x.fillna(0).idxmax()
    )


if __name__ == "__main__":
    print(table(range(*map(int, sys.argv[1:]))).to_string(float_format="{:.3g}".format))
