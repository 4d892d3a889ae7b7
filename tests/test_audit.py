"""The audit flags wrong gradients, passes right ones, and leaves the caller's program alone."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuralode import audit, solve
from neuralode.auditing import Audit, MethodResult, reference_gradient, relative_error

# The cheapest adaptive solver to compile; the reference picks its own.
QUICK = {"solver": "bosh3"}


def final(field, y0, end, **options):
    return solve(field, y0, [0.0, end], **options).ys[-1]


def decay(rate, **options):
    return final(lambda t, y: -rate * y, 1.0, 1.0, **options)


def pulse(height, **options):
    return final(lambda t, y: jnp.where((t > 5) & (t < 5.5), height, 0.0), 0.0, 10.0, **options)


@pytest.mark.slow
def test_the_reference_crosses_a_jump_too_high_for_its_tightest_tolerance():
    assert reference_gradient(pulse, 1e6) == pytest.approx(0.5, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("start", [5, 6])
def test_an_undeclared_pulse_is_flagged_whether_or_not_a_step_lands_in_it(start):
    def pulsed(p, **options):
        return final(lambda t, y: p * ((t > start) & (t < start + 0.5)), 0.0, 10.0, **options)

    result = audit(pulsed, 1.0, methods="adjoint", error_control="local")
    assert result.reference == pytest.approx(0.5, rel=1e-6)
    assert result.finite_differences == "agree"
    assert result["adjoint"].verdict == "wrong"
    assert "jumps=" in str(result)


@pytest.mark.slow
def test_switches_that_move_with_the_parameters_are_flagged():
    def loss(p, **options):
        def field(t, y):
            in_time, in_state = jnp.where(t < p["time"], 1.0, 0), jnp.where(y[1] < 1, p["slope"], 3)
            return jnp.stack([in_time, in_state])

        return final(field, jnp.zeros(2), 1.0, **options).sum()

    options = {"rtol": 1e-5, "error_control": "local", **QUICK}
    result = audit(loss, {"time": 0.7, "slope": 2.0}, methods="forward", **options)
    assert (result.finite_differences, result.ok) == ("disagree", False)
    # Differentiation gives 0 and 0.5 where the derivatives are 1 and 0.75.
    expected = {"params['slope']": 1 / 3, "params['time']": 1}
    assert result["forward"].errors == pytest.approx(expected, rel=0.05)


def test_backprop_at_rest_is_flagged_whatever_the_scale_of_the_loss():
    def loss(p, **options):
        return 1e-8 * final(lambda t, y: p - y, 1.0, 10.0, **options)

    result = audit(loss, 1.0, methods=["adjoint", "backprop"], **QUICK)
    assert result.reference == pytest.approx(1e-8 * (1 - math.exp(-10)), rel=1e-7, abs=0)
    assert (result["adjoint"].verdict, result["backprop"].verdict) == ("ok", "wrong")
    adjoint = result["adjoint"]
    assert adjoint.error == pytest.approx(relative_error(adjoint.gradient, result.reference))
    assert min(adjoint.forward_evaluations, adjoint.backward_evaluations, adjoint.memory_bytes) > 0
    assert result["backprop"].backward_evaluations is None


@pytest.mark.slow
def test_gradients_that_are_truly_zero_pass():
    """At a minimum, for a conserved quantity and for an unused leaf, with a loss of zero too."""
    ts = np.linspace(0, 3, 7)

    def loss(p, **options):
        rates = jnp.stack([p["fitted"], p["free"]])
        ys = solve(lambda t, y: 1j * rates * y, jnp.ones(2, jnp.complex64), ts, **options).ys
        return jnp.sum((ys[:, 0].real - np.cos(2 * ts)) ** 2) + jnp.abs(ys[-1, 1]) - 1

    result = audit(loss, {"fitted": 2.0, "free": 1.5, "unused": 1.0}, methods="adjoint", **QUICK)
    assert (result.ok, result.finite_differences, result.notes) == (True, "agree", ())
    assert len(result.near_zero) == 3


@pytest.mark.slow
def test_a_failure_is_a_row_with_its_reason(caplog):
    def loss(p, **options):
        return final(lambda t, y: p * y**2, 1.0, 2.0, **options)

    result = audit(loss, 1.0, methods="forward", **QUICK)
    assert result["forward"].verdict == "failed"
    assert "blows up" in result["forward"].reason
    assert result.reference is None
    assert "There is no reference" in str(result)
    assert not caplog.records


@pytest.mark.slow
def test_random_numbers_in_the_loss_raise_no_alarm():
    def loss(field, key, **options):
        y0 = jax.random.normal(key, (3,))
        return final(lambda t, y: field(y), y0, 1.0, **options).sum()

    key = jax.random.key(0)
    result = audit(loss, eqx.nn.Linear(3, 3, key=key), key, methods="backprop", **QUICK)
    assert (result.ok, result.finite_differences) == (True, "agree")
    assert list(result["backprop"].errors) == ["params.weight", "params.bias"]


def test_the_reference_is_float64_compiles_once_and_disturbs_nothing():
    weights, traces = np.array([1 / 3, 1 / 7]), []

    def loss(rates, y0, **options):
        traces.append(None)
        return jnp.sum(weights * final(lambda t, y: -rates * y, y0, 1.0, **options))

    # JAX mixes up the two precisions of `weights` while a trace that closes over it is alive.
    users_own = jax.jit(lambda x: weights * x)
    users_own(1.0)
    counts = []
    for rates, y0 in np.random.default_rng(0).uniform(0.5, 2, (3, 2, 2)).astype("float32"):
        gradient = reference_gradient(loss, jnp.asarray(rates), y0)
        np.testing.assert_allclose(gradient, -weights * y0 * np.exp(-rates.astype(float)), 1e-9)
        counts.append(len(traces))
    assert counts[0] == counts[-1]
    assert (weights * jnp.ones(2)).dtype == (jnp.ones(2) * weights).dtype == jnp.float32


@pytest.mark.parametrize(
    ("loss", "params", "keywords", "message"),
    [
        (lambda p: p, 1.0, {}, "hand the options on"),
        (lambda p, **options: decay(p), 1.0, {}, "no solve in the loss received"),
        (lambda p, **options: decay(p, rtol=1e-4, **options), 1.0, {}, "sets rtol= itself"),
        (lambda p, **options: decay(p, **options) * jnp.ones(2), 1.0, {}, "one real number"),
        (decay, 1, {}, "no floating-point values"),
        (decay, 1.0, {"methods": ["adjont"]}, "did you mean 'adjoint'"),
        (decay, 1.0, {"rtoll": 1e-3}, "did you mean 'rtol'"),
        (decay, 1.0, {"solver": "tsit"}, "did you mean 'tsit5'"),
    ],
)
def test_misuse_names_the_cause(loss, params, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit(loss, params, **keywords)


def test_relative_error():
    reference = {"a": np.array([3.0, 0]), "b": np.array(4.0), "static": None}
    assert relative_error({"a": jnp.array([3.0, 1]), "b": 4.0}, reference) == pytest.approx(0.2)
    assert relative_error(np.zeros(2), np.zeros(2)) == 0
    assert relative_error(np.array([np.nan]), np.ones(1)) == math.inf
    with pytest.raises(ValueError, match="shapes"):
        relative_error(np.ones(2), np.ones(3))


def test_printing_keeps_names_as_text_and_shows_the_worst_leaves():
    errors = {f"params[{i}]": 1e-6 for i in range(50)} | {"params['<b>']": 0.5}
    methods = {
        "adjoint": MethodResult("wrong", "it is off", errors),
        "backsolve": MethodResult("failed", "<script>"),
    }
    result = Audit(methods, 0.1, "agree", reference_loss=1.0)
    text, page = str(result), result._repr_html_()
    assert "worst 20 of 51 leaves" in text
    assert "params['<b>']" in text
    assert "backsolve: <script>" in text
    assert max(map(len, text.splitlines())) <= 80
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "<script>" not in page
