"""What every backward pass does before its first step and after its last."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.batch import along, select
from neuralode.gradients.method import Inputs
from neuralode.problem import Outcome, Problem, Settings
from neuralode.reporting import report
from neuralode.solution import Status
from neuralode.stepping.jumps import pick
from neuralode.stepping.loop import Progress


class Seed(NamedTuple):
    """The cotangents that drive a backward pass."""

    ys_bar: Array  # finite, and scaled to a largest entry near one
    scale: Array  # what the result must be multiplied by
    last: Array  # per sample, the index of the last save that the loss uses
    start: Array  # per sample, the time from which the costate is not zero
    poisoned: Array  # per sample, whether a cotangent was not finite


def seed(problem: Problem, outcome: Outcome, ys_bar: Array) -> Seed:
    # Saves that a failed solve never reached are constants, whatever the loss sends back for them.
    ys_bar = jnp.where((problem.ts <= outcome.t[:, None])[..., None], ys_bar, 0)
    size = jnp.abs(ys_bar).max(axis=2)
    poisoned = ~jnp.isfinite(ys_bar).all(axis=(1, 2))
    size = jnp.where(poisoned[:, None], 0, size)
    last = jnp.max(jnp.where(size > 0, jnp.arange(size.shape[1], dtype=jnp.int32), 0), axis=1)
    # A power of two scales exactly, and keeps tiny or huge losses clear of underflow and overflow.
    scale = jnp.ldexp(jnp.ones((), size.dtype), jnp.frexp(size.max())[1] - 1)
    start = jnp.where(last > 0, pick(problem.ts, last), 0)
    if problem.dt is not None:  # fixed steps are retraced whole
        start = jnp.where((start > 0) & (outcome.status == Status.OK), outcome.t, start)
    return Seed(select(~poisoned, ys_bar / scale, 0), scale, last, start, poisoned)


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

    def replaced(param: Array, levels: tuple[bool, ...]) -> Array:
        if not any(levels) or not jnp.issubdtype(param.dtype, jnp.inexact):
            return param
        own = param[tuple(i for i, varies in zip(index, levels) if varies)]
        return jnp.where(along(batch.to_copies(needed, levels, jnp.any), param), param, own)

    y0, origin, jumps = (
        select(needed, rows, rows[donor]) for rows in (problem.y0, problem.origin, problem.jumps)
    )
    params = tuple(map(replaced, problem.params, batch.levels))
    return problem.replace(y0=y0, origin=origin, jumps=jumps, params=params)


def conclude(
    problem: Problem, settings: Settings, seed: Seed, progress: Progress, cotangents: Inputs
) -> Inputs:
    """Raise or report if the pass failed, and make NaN whatever a failed sample had a part in."""
    outcome = Outcome(seed.ys_bar, -progress.t, progress.status, progress.steps, progress.rejected)
    count = (progress.steps + progress.rejected) * len(settings.tableau.a)
    spoilt = report("backward", problem, settings, outcome, count)
    spoilt |= (progress.status != Status.OK) | seed.poisoned

    def rescaled(cotangent: Array | None, levels: tuple[bool, ...]) -> Array | None:
        if cotangent is None:
            return None
        factor = jnp.where(problem.batch.to_copies(spoilt, levels, jnp.any), jnp.nan, seed.scale)
        return (cotangent * along(factor, cotangent)).astype(cotangent.dtype)

    y0_bar = jax.tree.map(lambda x: select(~spoilt, x * seed.scale, jnp.nan), cotangents.y0)
    return Inputs(y0_bar, tuple(map(rescaled, cotangents.params, problem.batch.levels)))
