"""What the backward passes share: how they start, how they see the field, and how they end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.batch import Levels, select
from neuralode.core.failures import report
from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.core.solution import Status
from neuralode.stepping.dense import Crossing
from neuralode.stepping.jumps import cross_jump, pick
from neuralode.stepping.loop import Progress
from neuralode.stepping.runge_kutta import Stage
from neuralode.stepping.surfaces.resets import cross_surfaces
from neuralode.transforms.method import Differentiated, ParamsOrNone

Pullback = Callable[[Array], tuple[Array, ParamsOrNone]]  # v -> ((df/dy)^T v, (df/dparams)^T v)


class Seed(NamedTuple):
    """The cotangents that drive a backward pass."""

    ys_bar: Array  # of the saves after the start; finite, and scaled to a largest entry near one
    scale: Array  # what the result must be multiplied by
    y0_bar: Array  # from the saves at the start, unscaled
    last: Array  # per sample, the index of the last save that the loss uses
    start: Array  # per sample, the time from which the costate is not zero
    y0_wanted: bool  # whether the gradient in y0 will be used
    poisoned: (
        Array  # per sample, whether a cotangent was not finite or the solve should have raised
    )


def make_seed(problem: Problem, outcome: Outcome, ys_bar: Array, y0_wanted: bool) -> Seed:
    y0_bar = select(problem.ts == 0, ys_bar, 0).sum(axis=1)
    # Saves that a failed solve never reached are constants, whatever the loss sends back for them.
    ys_bar = select((problem.ts > 0) & (problem.ts <= outcome.t[:, None]), ys_bar, 0)
    size = jnp.abs(jnp.where(jnp.isnan(ys_bar), jnp.inf, ys_bar)).max(axis=2)
    poisoned = jnp.isinf(size).any(axis=1) | jnp.isnan(outcome.t)
    size = select(~poisoned, size, 0)
    last = jnp.max(jnp.where(size > 0, jnp.arange(size.shape[1], dtype=jnp.int32), 0), axis=1)
    start = jnp.where(last > 0, pick(problem.ts, last), 0)
    if problem.dt is not None:  # fixed steps are retraced whole
        start = jnp.where((start > 0) & (outcome.status == Status.OK), outcome.t, start)
    # Scaling keeps tiny and huge losses clear of underflow and overflow.
    scale = jnp.where(size.max() > 0, size.max(), 1)
    return Seed(
        select(~poisoned, ys_bar / scale, 0), scale, y0_bar, last, start, y0_wanted, poisoned
    )


def check_reversible(problem: Problem, params: ParamsOrNone) -> None:
    if not problem.system.has_while_loop:
        return
    try:
        evaluate, pullbacks = linearise(problem, params)
        slope = evaluate(lambda varied, y: varied.slope(problem.end, y), problem.y0)
        pullbacks[0](slope)
    except ValueError as error:
        raise ValueError(
            "the field has a while_loop, which JAX cannot differentiate backwards. Use "
            "gradient='forward', or write the loop as a scan, or give it a custom_jvp"
        ) from error


def with_stand_ins(problem: Problem, needed: Array) -> Problem:
    """Give the samples that are not needed the start and the parameters of one that is.

    Idle samples still pass through the field, with a zero cotangent. Zero times NaN is NaN, so one
    that failed would spoil the gradient that it shares with the others.
    """
    batch = problem.batch
    if not batch.shape:
        return problem
    donor = jnp.argmax(needed)
    index = jnp.unravel_index(donor, batch.shape)

    def replaced(param: Array, levels: Levels) -> Array:
        if not any(levels) or not jnp.issubdtype(param.dtype, jnp.inexact):
            return param
        own = param[tuple(i for i, varies in zip(index, levels) if varies)]
        return select(batch.to_copies(needed, levels, jnp.any), param, own)

    y0, origin, final, jumps = (
        select(needed, rows, rows[donor])
        for rows in (problem.y0, problem.origin, problem.final, problem.jumps)
    )
    params = tuple(map(replaced, problem.params, batch.levels))
    return problem.replace(y0=y0, origin=origin, final=final, jumps=jumps, params=params)


def linearise(problem: Problem, params: ParamsOrNone) -> tuple[Callable, list[Pullback]]:
    """A way to evaluate stages, and the list to which it adds the pullback of each."""
    pullbacks: list[Pullback] = []

    def evaluate(stage: Stage, y: Array) -> Array:
        slope, pullback = jax.vjp(lambda y, p: stage(problem.with_params(p), y), y, params)
        pullbacks.append(pullback)
        return slope

    return evaluate, pullbacks


def pull_through_jump(
    problem: Problem, params: ParamsOrNone, t: Array, y: Array, crossing: Crossing | None = None
) -> Pullback:
    """The pullback of whatever happens to the state `y` at `t`: events, a jump, or nothing."""

    def cross(y: Array, params: ParamsOrNone) -> Array:
        varied = problem.with_params(params)
        return cross_jump(varied, t, cross_surfaces(varied, t, y, crossing))

    return jax.vjp(cross, y, params)[1]


def held_back(problem: Problem, params: ParamsOrNone, rejected: Array) -> Array:
    """The samples whose step must be redone because it is summed with one that was rejected."""
    batch = problem.batch
    moving = [levels for levels, param in zip(batch.levels, params) if param is not None]
    apart = tuple(all(levels[i] for levels in moving) for i in range(len(batch.shape)))
    return ~rejected & batch.to_samples(batch.to_copies(rejected, apart, jnp.any), apart)


def keep_accepted(
    problem: Problem, accepted: Array, new: ParamsOrNone, old: ParamsOrNone
) -> ParamsOrNone:
    """For each copy of a parameter, the `new` gradient if the step of its samples was accepted."""
    batch = problem.batch
    return tuple(
        None if after is None else select(batch.to_copies(accepted, levels, jnp.any), after, before)
        for after, before, levels in zip(new, old, batch.levels)
    )


def conclude(
    problem: Problem, params: ParamsOrNone, seed: Seed, progress: Progress, found: Differentiated
) -> Differentiated:
    """The cotangents of y0 and `params`: NaN wherever a sample that failed had a part in them."""
    assert found.y0 is not None
    spoilt = (progress.status != Status.OK) | seed.poisoned
    at_start = pull_through_jump(problem, params, jnp.zeros_like(problem.end), problem.y0)
    costate, jump_terms = at_start(found.y0)

    def rescaled(gradient: Array | None, jump_term: Any) -> Array | None:
        if gradient is None:
            return None
        return ((gradient + jump_term) * seed.scale).astype(gradient.dtype)

    params_bar = tuple(map(rescaled, found.params, jump_terms))
    return _spoil(problem, spoilt, Differentiated(costate * seed.scale + seed.y0_bar, params_bar))


def checked_gradient(
    problem: Problem, settings: Settings, progress: Progress, found: Differentiated
) -> Differentiated:
    """The gradient of a backward pass, which raises when used if that failed and should throw."""
    counts = (progress.steps, progress.rejected, progress.evaluations)
    outcome = Outcome(problem.y0, -progress.t, -progress.t, progress.status, *counts)
    return _spoil(problem, report("backward", problem, settings, outcome), found)


def _spoil(problem: Problem, spoilt: Array, found: Differentiated) -> Differentiated:
    params = tuple(
        None if x is None else select(~problem.batch.to_copies(spoilt, own, jnp.any), x, jnp.nan)
        for x, own in zip(found.params, problem.batch.levels)
    )
    return Differentiated(None if found.y0 is None else select(~spoilt, found.y0, jnp.nan), params)
