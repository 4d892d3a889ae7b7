"""One Runge-Kutta step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.problem import Problem
from neuralode.core.tableau import Tableau
from neuralode.stepping.implicit import Newton, implicit_slope, prepare_newton
from neuralode.stepping.jumps import smooth_stretch
from neuralode.stepping.sums import combine

# A stage's slope, from the problem and the state that the earlier stages give.
Stage = Callable[[Problem, Array], Array]

_implicit_slope = jax.jit(implicit_slope)  # traced once for all stages


def _seen_by(tableau: Tableau, problem: Problem, stage: int) -> Problem:
    """The problem with that part of its field which a stage evaluates."""
    if tableau.parts is None:
        return problem
    return problem.replace(system=problem.system.parts[tableau.parts[stage]])


def step_newton(tableau: Tableau, problem: Problem, t: Array, h: Array, y: Array) -> Newton:
    t = jnp.clip(t, *smooth_stretch(problem, t, after=h >= 0))
    problem, weight = _seen_by(tableau, problem, 0), tableau.diagonal * h[:, None]
    return prepare_newton(*jax.lax.stop_gradient((problem, t, y, weight)))


def stage_slopes(
    tableau: Tableau,
    problem: Problem,
    t: Array,
    h: Array,
    y: Array,
    *,
    first: Array | None = None,
    evaluate: Callable[[Stage, Array], Any] | None = None,
    slope: Callable[[Problem, Array, Array], Array] = Problem.slope,
    newton: Newton | None = None,
) -> list[Array]:
    """The slope of every stage of the step from `(t, y)`, forwards or backwards.

    `first` spares one evaluation. `evaluate(stage, state)` lets a backward pass watch each stage,
    and `slope` lets a forward pass watch the switches. `newton` is that of `step_newton`.
    """
    bounds = smooth_stretch(problem, t, after=h >= 0)
    weight = tableau.diagonal * h[:, None]
    if tableau.implicit and newton is None:
        newton = step_newton(tableau, problem, t, h, y)
    slopes = [] if first is None else [first]

    def stage(problem: Problem, base: Array) -> Array:
        i = len(slopes)
        problem = _seen_by(tableau, problem, i)
        time = jnp.clip(t + float(tableau.c[i]) * h if i else t, *bounds)
        if tableau.a[i, i] == 0:
            return slope(problem, time, base)
        guess = jax.lax.stop_gradient(combine(tableau.predictor[i - 1], slopes))
        return _implicit_slope(problem, base, time, weight, guess, newton)

    for row in tableau.a[len(slopes) :]:
        base = y + h[:, None] * combine(row, slopes) if slopes else y
        slopes.append(stage(problem, base) if evaluate is None else evaluate(stage, base))
    return slopes


def control_points(tableau: Tableau, h: Array, y: Array, slopes: list[Array]) -> list[Array]:
    """The step as a Bezier curve, from `y` to the new state."""
    return [y, *(y + h[:, None] * combine(row, slopes) for row in tableau.dense[1:])]
