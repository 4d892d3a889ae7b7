"""Every cell of the table in docs/gradients.md: a right derivative, or our own refusal."""

import re
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuralode import Event, Impulses, Input, Noise, StepLog, solve

pytestmark = pytest.mark.usefixtures("x64")


def run(p, gradient, field=None, ts=(0, 0.4, 1), **options):
    """y' = -p y from one, unless a field is given."""
    defaults = {"solver": "bosh3", "rtol": 1e-6, "atol": 1e-9, "max_steps": 4000}
    return solve(field or (lambda t, y: -p * y), 1.0, ts, gradient=gradient, **defaults | options)


def end(*arguments, **options):
    return run(*arguments, **options).ys[-1]


def decay(p):
    return jnp.exp(-p)


def halving(p, g):
    return run(p, g, event=Event(lambda t, y: y - 0.5)).event_time


def noisy(p, g):
    """dy = -p y dt + p y o dW is solved by exp(p (W - t)), so its logarithm is linear in p."""
    noise = Noise(lambda t, y: p * y / 4, jax.random.key(0), "stratonovich")
    return jnp.log(end(p, g, noise=noise, dt=1e-3, solver="heun"))


def noisy_closed_form(p):
    noise = Noise(lambda t, y: 1.0, jax.random.key(0))
    return p * (solve(lambda t, y: 0.0, 0.0, [0, 1], noise=noise, dt=1).ys[-1] / 4 - 1)


def in_single(p, g):
    return end(p, g, lambda t, y: -(p * y).astype(jnp.float32))


# For each row: a function of p that uses the feature, and its closed form.
FEATURES = {
    "Parameters, `y0`, closures and `args`": (
        lambda p, g: run(p, g).ys[1],
        lambda p: decay(0.4 * p),
    ),
    "Fixed steps": (lambda p, g: end(p, g, dt=0.03), decay),
    "`grid`": (lambda p, g: end(p, g, grid=np.linspace(0, 1, 60) ** 2), decay),
    "Derivatives in `ts`": (lambda p, g: end(1.0, g, ts=[0, p]), decay),
    "`jumps`": (
        lambda p, g: end(p, g, lambda t, y: -p * y * (t < 0.5), jumps=[0.5]),
        lambda p: decay(p / 2),
    ),
    "Derivatives in `jumps`": (
        lambda p, g: end(p, g, lambda t, y: -y * (t < p), jumps=[p]),
        decay,
    ),
    "`cost`": (lambda p, g: run(p, g, cost=lambda t, y: y).cost, lambda p: (1 - decay(p)) / p),
    "`Input`": (
        lambda p, g: end(p, g, lambda t, y: -y * Input([0, 0.3, 1], jnp.array([0, 2 * p, 0]))(t)),
        decay,
    ),
    "`Impulses`": (
        lambda p, g: end(1.0, g, impulses=Impulses([0.5], [p])),
        lambda p: decay(1) + p * decay(0.5),
    ),
    "`Event`": (halving, lambda p: np.log(2) / p),
    "Dense output": (
        lambda p, g: run(p, g, dense=True).evaluate(jnp.array([p, 0.1]))[0],
        lambda p: decay(p**2),
    ),
    "Implicit solvers": (lambda p, g: end(p, g, solver=diffrax.Kvaerno3()), decay),
    "`stiff`, with `kencarp4`": (
        lambda p, g: end(p / 2, g, stiff=lambda t, y: -p / 2 * y, solver="kencarp4"),
        decay,
    ),
    "Matrix-free stages": (
        lambda p, g: end(p, g, solver="kvaerno3", jacobian="matrix-free"),
        decay,
    ),
    "`Noise`": (noisy, noisy_closed_form),
    "A field in lower precision": (in_single, decay),
    "`StepLog`": (lambda p, g: end(p, g, monitor=StepLog()), decay),
    "`jvp` and `jacfwd`": (end, decay),
    "Second derivatives": (jax.grad(end), jax.grad(decay)),
    "Second derivatives through an `Event`": (jax.grad(halving), lambda p: -np.log(2) / p**2),
    "Second derivatives with `Noise`": (
        jax.grad(lambda p, g: noisy(p, g) ** 2),
        jax.grad(lambda p: noisy_closed_form(p) ** 2),
    ),
    "Second derivatives of matrix-free stages": (
        jax.grad(lambda p, g: end(p, g, solver="kvaerno3", jacobian="matrix-free")),
        jax.grad(decay),
    ),
}


def cells():
    text = (Path(__file__).parents[2] / "docs/gradients.md").read_text()
    header, _, *rows = re.search(r"\| Feature \|.*?\n\n", text, re.DOTALL)[0].strip().splitlines()
    methods = re.findall(r'"(\w+)"', header)
    table = {row[0]: row[1:] for row in ([x.strip() for x in row.split("|")[1:-1]] for row in rows)}
    assert table.keys() == FEATURES.keys()
    return [
        pytest.param(name, m, cell, marks=[pytest.mark.slow] * is_slow(m, cell))
        for name, row in table.items()
        for m, cell in zip(methods, row, strict=True)
    ]


def is_slow(method, cell):
    return method != "adjoint" and cell == "yes"


@pytest.mark.parametrize(("feature", "method", "cell"), cells())
def test_cell(feature, method, cell):
    ours, exact = FEATURES[feature]
    derivative = jax.jacfwd if "jvp" in feature else jax.grad
    compiled = jax.jit(derivative(lambda p: ours(p, method)))
    if cell == "yes":
        assert compiled(0.8) == pytest.approx(
            float(jax.grad(exact)(0.8)), rel=1e-3 if "Noise" in feature else 1e-4
        )
    else:
        with pytest.raises(ValueError, match=r"does not support.*Use gradient='adjoint'"):
            compiled(0.8)
