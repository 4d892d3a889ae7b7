"""One step of the adjoint ODE (Pontryagin et al. 1962), along the recorded trajectory.

    d costate / dt  = -(df/dy)^T costate         plus a jump of ys_bar[k] at each ts[k]
    d gradient / dt = -(df/dparams)^T costate

docs/adjoint.md derives these in the same names.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from neuralode.core.problem import PerSample, Problem, States
from neuralode.core.tableau import Tableau
from neuralode.gradients.adjoint.rules import Rule
from neuralode.stepping.dense import Step, fraction
from neuralode.stepping.jumps import smooth_stretch
from neuralode.stepping.runge_kutta import stage_slopes
from neuralode.stepping.sums import combine, total
from neuralode.transforms.backward import Pullback, linearise
from neuralode.transforms.method import ParamsOrNone


class Terms(NamedTuple):
    """What each stage adds."""

    to_costate: list[States]
    to_gradient: list[ParamsOrNone]


def adjoint_stages(
    rule: Rule, pullbacks: list[Pullback], h: PerSample, sources: list[States]
) -> Terms:
    terms = Terms([], [])
    for source, row, pullback in zip(sources, rule.a, pullbacks):
        stage_costate = combine([1, *row], [source, *terms.to_costate])
        costate_term, gradient_term = pullback(h[:, None] * stage_costate)
        terms.to_costate.append(costate_term)
        terms.to_gradient.append(gradient_term)
    return terms


def adjoint_step(
    rule: Rule,
    pullbacks: list[Pullback],
    h: PerSample,
    points_bar: list[States],
    gradient: ParamsOrNone,
) -> tuple[States, ParamsOrNone, Terms]:
    """The costate and the gradient at the step's start, from the cotangents that enter it."""
    terms = adjoint_stages(rule, pullbacks, h, [combine(row, points_bar) for row in rule.sources])
    costate = total(points_bar) + combine(rule.b, terms.to_costate)
    gradient = jax.tree.map(
        lambda so_far, *x: so_far + combine(rule.b, x), gradient, *terms.to_gradient
    )
    return costate, gradient, terms


def pullbacks_along_curve(
    tableau: Tableau,
    problem: Problem,
    params: ParamsOrNone,
    recorded: Step,
    start: PerSample,
    h: PerSample,
) -> list[Pullback]:
    """The field's transposed Jacobians at each stage's time, with `y` from the recorded curve."""
    evaluate, pullbacks = linearise(problem, params)
    bounds = smooth_stretch(problem, start, after=True)
    first, last = (fraction(recorded.start, recorded.end, t) for t in (start, start + h))

    def pullback_at(node: float) -> Pullback:
        t, y = start + (1 - node) * h, recorded.at_fraction(last - node * (last - first))
        evaluate(lambda varied, y: varied.slope(jnp.clip(t, *bounds), y), y)
        return pullbacks.pop()

    at_node = {node: pullback_at(node) for node in sorted(set(tableau.c.tolist()))}
    return [at_node[node] for node in tableau.c]


def pullbacks_of_stages(
    tableau: Tableau,
    problem: Problem,
    params: ParamsOrNone,
    recorded: Step,
    start: PerSample,
    h: PerSample,
) -> list[Pullback]:
    """The transposes of the forward stages, redone from the step's start; the last comes first."""
    evaluate, pullbacks = linearise(problem, params)
    stage_slopes(tableau, problem, start, h, recorded(start), evaluate=evaluate)
    return pullbacks[::-1]
