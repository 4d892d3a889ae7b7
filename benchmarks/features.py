"""Events, doses, inputs, dense output and steady states, each beside diffrax.

Each case is a loss of one parameter array and a tolerance. All run in float64, at the loosest
tolerance that gives the gradient to 1e-6.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optimistix
from jaxtyping import Array

import neuralode
from benchmarks import measure
from benchmarks.race import Entrant, Referee

Loss = Callable[[Array, Any], Array]
Case = tuple[Array, Loss, Loss]  # the parameters, our loss and diffrax's


def peer(
    field: Any, y0: Any, t0: Any, t1: Any, args: Any, tol: dict, limit: int, **options: Any
) -> Any:
    controller: Any = diffrax.PIDController(**tol)
    if "step_ts" in options:
        controller = diffrax.ClipStepSizeController(controller, step_ts=options.pop("step_ts"))
    options |= {"stepsize_controller": controller, "max_steps": limit}
    options.setdefault("adjoint", diffrax.RecursiveCheckpointAdjoint(limit))
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field), diffrax.Tsit5(), t0, t1, None, y0, args, **options
    )


def pendulum(t: Any, y: Array, p: Array) -> Array:
    return jnp.array([y[1], -p[0] * jnp.sin(y[0]) - p[1] * y[1]])


def bounces() -> Case:
    """Ten bounces with drag. diffrax can only stop at an event, so it is restarted at each."""
    y0 = jnp.array([10.0, 0])

    def field(t: Any, y: Array, p: Array) -> Array:
        return jnp.array([y[1], -9.81 - p[0] * y[1]])

    def ours(p: Array, tol: dict) -> Array:
        event = neuralode.Event(lambda t, y: y[0], lambda t, y: y * jnp.array([1, -p[1]]), -1)
        return neuralode.solve(field, y0, [0, 19.0], args=p, event=event, **tol).ys[-1].sum()

    def theirs(p: Array, tol: dict) -> Array:
        event = diffrax.Event(lambda t, y, args, **_: y[0], optimistix.Newton(1e-10, 1e-10), False)

        def flight(start: tuple, _: None) -> tuple[tuple, None]:
            solution = peer(field, start[1], start[0], 19.0, p, tol, 32, event=event)
            bounce = jnp.where(solution.event_mask, jnp.array([1, -p[1]]), 1)
            return (solution.ts[-1], solution.ys[-1] * bounce), None

        return jax.lax.scan(flight, (jnp.zeros(()), y0), length=11)[0][1].sum()

    return jnp.array([0.05, 0.95]), ours, theirs


def doses() -> Case:
    """Twenty doses. diffrax has no impulses, so it is restarted at each."""
    times, amounts = 6.0 * jnp.arange(20), jnp.array([[1.0, 0]] * 20)

    def field(t: Any, y: Array, p: Array) -> Array:
        return jnp.array([-p[0] * y[0], p[0] * y[0] - p[1] * y[1] / (1 + y[1])])

    def ours(p: Array, tol: dict) -> Array:
        options = {"args": p, "impulses": neuralode.Impulses(times, amounts), **tol}
        return neuralode.solve(field, jnp.zeros(2), jnp.append(times, 120), **options).ys[1:].sum()

    def theirs(p: Array, tol: dict) -> Array:
        def interval(y: Array, amount: Array) -> tuple[Array, Array]:
            return (peer(field, y + amount, 0, 6, p, tol, 32).ys[-1],) * 2

        return jax.lax.scan(interval, jnp.zeros(2), amounts)[1].sum()

    return jnp.array([1.0, 0.4]), ours, theirs


def measured_input() -> Case:
    knots, y0, p = jnp.linspace(0, 20, 200), jnp.ones(2), jnp.array([2.0, 0.1])

    def driven(drive: Callable) -> Callable:
        return lambda t, y, _: pendulum(t, y, p).at[1].add(drive(t))

    def theirs(values: Array, tol: dict) -> Array:
        field = driven(diffrax.LinearInterpolation(knots, values).evaluate)
        return peer(field, y0, 0, 20, None, tol, 512, step_ts=knots).ys[-1].sum()

    return (
        jax.random.normal(jax.random.key(0), (200,)),
        lambda x, tol: (
            neuralode.solve(driven(neuralode.Input(knots, x)), y0, [0, 20], **tol).ys[-1].sum()
        ),
        theirs,
    )


def dense_output() -> Case:
    y0, times = jnp.ones(2), jax.random.uniform(jax.random.key(0), (500,), maxval=20)

    def ours(p: Array, tol: dict) -> Array:
        solution = neuralode.solve(pendulum, y0, [0, 20], args=p, dense=True, **tol)
        return jnp.sum(solution.evaluate(times) ** 2)

    def theirs(p: Array, tol: dict) -> Array:
        solution = peer(pendulum, y0, 0, 20, p, tol, 256, saveat=diffrax.SaveAt(dense=True))
        return jnp.sum(jax.vmap(solution.evaluate)(times) ** 2)

    return jnp.array([2.0, 0.1]), ours, theirs


def steady_state() -> Case:
    y0 = jnp.zeros(20)

    def field(t: Any, y: Array, weights: Array) -> Array:
        return jnp.tanh(weights @ y + 1) - y

    def theirs(p: Array, tol: dict) -> Array:
        options = {"event": diffrax.Event(diffrax.steady_state_event(*[tol["atol"] * 100] * 2))}
        return peer(
            field, y0, 0, jnp.inf, p, tol, 512, adjoint=diffrax.ImplicitAdjoint(), **options
        ).ys.sum()

    weights = 0.2 * jax.random.normal(jax.random.key(0), (20, 20))
    return weights, lambda p, tol: neuralode.steady_state(field, y0, args=p, **tol).sum(), theirs


CASES = [bounces, doses, measured_input, dense_output, steady_state]


def feature_rows(referee: Referee, quick: bool) -> Iterator[dict[str, Any]]:
    for case in [doses] if quick else CASES:
        with jax.enable_x64(True):
            rows = _race(referee, case.__name__, *case())
        yield from (
            {"workload": case.__name__, "mode": "-", "precision": "float64"} | x for x in rows
        )


def _race(referee: Referee, name: str, params: Array, ours: Loss, theirs: Loss) -> list[dict]:
    def entrant(label: str, family: str, loss: Loss, fixed_rtol: bool) -> Entrant:
        def run(p: Array, rtol: Any) -> tuple[Array, int]:
            return jax.grad(loss)(p, {"rtol": rtol, "atol": rtol / 100}), 0

        fixed = functools.cache(lambda rtol: measure.compiled(lambda p: run(p, rtol), params))
        traced = functools.cache(lambda: measure.compiled(run, params, 1e-3))

        def program(rtol: float, steps: int | None) -> measure.Compiled:
            if fixed_rtol:
                return fixed(rtol)
            return dataclasses.replace(traced(), arguments=(params, jnp.asarray(rtol)))

        return Entrant(label, family, program)

    # diffrax's steady states cannot take a traced tolerance.
    both = [
        entrant("neuralode", "ours", ours, False),
        entrant("diffrax", "backprop", theirs, name == "steady_state"),
    ]
    # diffrax's own error confirms the reference.
    right = referee.reference(name, params, lambda: both[0].program(1e-11, None).call()[0])
    return referee.race(name, both, right, measure.TARGETS["float64"])
