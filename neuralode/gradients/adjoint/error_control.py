"""The error of one step of the adjoint ODE, in the costate and in the parameter gradient.

The estimate is the difference between the method and its embedded lower-order partner. Each entry
of it is judged against its own size, so neither the scale of the loss nor the units of a state or a
parameter matter. The only floors are set by rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralode.core.batch import Levels, along, select
from neuralode.core.problem import Problem
from neuralode.stepping.control import guard_weight, largest
from neuralode.stepping.dense import Step
from neuralode.stepping.sums import combine, total
from neuralode.stepping.tableau import Tableau
from neuralode.transforms.backward import Pullback
from neuralode.transforms.method import Moving

# The estimate is of the lower-order method, so it overstates the error; and among many entries some
# are near zero by chance. An array of n entries may exceed rtol by sqrt(n), within these bounds.
LEAST_SLACK, MOST_SLACK = 4.0, 30.0
# With more parameters than this, no one estimate is small by chance in all of them at once.
FEW_PARAMETERS, FEW_FORCED = 100, 1000
LONE_ENTRIES = 16  # an array this small may be forced in a way that no other parameter shows
# An entry that sets in from zero has no size yet to be judged by, so what is to come lends it some.
GLIMPSE_WEIGHT, STABLE_ERROR = 0.01, 0.01
FORCED_GUARD = 3.0
ROUNDING_UNITS = 30


class Estimate(NamedTuple):
    """A sum over the stages that would vanish if the step were exact, and the size of its terms."""

    error: Array
    size: Array


class Scales(NamedTuple):
    """What the steps so far have shown of the sizes that errors are judged against."""

    peak: Array  # of each component of the costate
    glimpsed: Moving  # the most that any trial step, accepted or not, has shown of each entry


Terms = tuple[list[Array], list[Moving]]  # what each stage adds to the costate and to the gradient


@dataclass(frozen=True)
class ErrorCheck:
    """The check of one step. Both ways to make it return each sample's error ratio."""

    problem: Problem
    tableau: Tableau
    recorded: Step
    start: Array
    end: Array
    points_bar: list[Array]  # the cotangents that enter the step
    gradient: Moving  # gathered so far

    def of_embedded(self, terms: Terms, scales: Scales) -> tuple[Array, Scales]:
        """From the step's own stages, at no further evaluation of the field."""
        tableau, forced = self.tableau, self.problem.system.uses_time
        weights = cast(np.ndarray, tableau.error)
        few = self._entries() <= (FEW_FORCED if forced else FEW_PARAMETERS)
        second_weight = guard_weight(self.problem, tableau).max() * (FORCED_GUARD if forced else 1)

        def estimate(terms: list[Array], entries: int) -> Estimate:
            error = jnp.abs(combine(weights, terms))
            if tableau.guard is not None and (few or (forced and entries <= LONE_ENTRIES)):
                error = jnp.maximum(error, second_weight * jnp.abs(combine(tableau.guard, terms)))
            size = combine(np.abs(weights) / np.abs(weights).sum(), [jnp.abs(x) for x in terms])
            return Estimate(error, size)

        of_costate = estimate(terms[0], terms[0][0].shape[1])
        return self._judge(self.problem, self._entering(), of_costate, estimate, terms[1], scales)

    def of_transposed(
        self, stages: Callable[[list[Array]], Terms], pullback: Pullback, scales: Scales
    ) -> tuple[Array, Scales]:
        """For an implicit step: run the stages again, from the error weights."""
        problem, weights = self.problem, cast(np.ndarray, self.tableau.error)
        h = (self.end - self.start)[:, None]

        def slow_part(costate: Array) -> Array:
            """Damp the modes that decay within the step, by solving twice with a stage."""
            for _ in range(2):
                costate += pullback(float(self.tableau.a[-1, -1]) * h * costate)[0]
            return costate

        def estimate(terms: list[Array], entries: int = 0) -> Estimate:
            size = total([jnp.abs(x) for x in terms]) / float(np.abs(weights).sum())
            return Estimate(total(terms), size)

        probe = slow_part(jnp.copysign(self._entering(), total(self.points_bar[1:])))
        to_costate, to_gradient = stages([float(weight) * probe for weight in weights[::-1]])
        error, size = estimate(to_costate)
        # The next step damps the stiff part, but the last step has no next.
        of_costate = Estimate(select(self.start > 0, slow_part(error), error), size)
        # On stiff problems the estimate is of lower order than the error, and overstates it.
        loose = problem.replace(
            rtol=jnp.maximum(problem.rtol, problem.rtol ** (2 / 3) / LEAST_SLACK)
        )
        return self._judge(loose, jnp.abs(probe), of_costate, estimate, to_gradient, scales)

    def _judge(
        self,
        problem: Problem,
        entering: Array,
        of_costate: Estimate,
        estimate: Callable[[list[Array], int], Estimate],
        to_gradient: list[Moving],
        scales: Scales,
    ) -> tuple[Array, Scales]:
        size, h = of_costate.size + entering, self.end - self.start
        allowed = self._slack(size.shape[1])
        ratio = costate_error(problem, Estimate(of_costate.error, size), scales.peak, allowed)

        state_size = jnp.maximum(*(jnp.abs(self.recorded.points[i]) for i in (0, -1)))
        state_size += problem.atol / problem.rtol
        loss_scale = jnp.sum(jnp.maximum(scales.peak, entering) * state_size, axis=1)
        clock_noise = jnp.where(h > 0, problem.eps * self.end / h, 0)
        # A step that is too long still shows how large a gradient will be, unless it is unstable.
        stable = jnp.all(largest(jnp.abs(of_costate.error)) <= STABLE_ERROR * entering.max(axis=1))
        glimpsed = list(scales.glimpsed)
        for i, (so_far, seen) in enumerate(zip(self.gradient, scales.glimpsed)):
            if so_far is None or seen is None:
                continue
            levels = problem.batch.levels[i]
            entries = _entries(so_far, levels)
            found = estimate([cast(Array, x[i]) for x in to_gradient], entries)
            glimpsed[i] = jnp.where(
                stable & jnp.isfinite(found.size), jnp.maximum(seen, found.size), seen
            )
            scale, allowed = jnp.abs(so_far) + GLIMPSE_WEIGHT * seen, self._slack(entries)
            own = _parameter_error(problem, i, found, scale, allowed, loss_scale, clock_noise)
            ratio = jnp.maximum(ratio, problem.batch.to_samples(own, levels))
        return ratio, Scales(jnp.maximum(scales.peak, size), tuple(glimpsed))

    def _entering(self) -> Array:
        """The size of the costate that enters the step, with saves counted by how far they act."""
        sizes = [jnp.abs(x) for x in self.points_bar]
        return combine(np.linspace(0, 1, len(sizes)) ** 0.3, sizes)

    def _entries(self) -> int:
        pairs = zip(self.gradient, self.problem.batch.levels)
        return sum(_entries(x, levels) for x, levels in pairs if x is not None)

    def _slack(self, entries: int) -> float:
        # Without forcing, all parameters act through the same motion, and vouch for each other.
        return slack(entries if self.problem.system.uses_time else max(entries, self._entries()))


def costate_error(problem: Problem, estimate: Estimate, peak: Array, allowed: float) -> Array:
    """Relative control, until a component has decayed to `atol` times its own `peak`.

    Errors in the costate carry on to later steps, so its largest entries get the least slack.
    """
    size = estimate.size + problem.atol * peak
    most = size.max(axis=1, keepdims=True)
    tolerance = problem.rtol * jnp.minimum(allowed * size, LEAST_SLACK * most)
    rounding = problem.eps * (ROUNDING_UNITS * size + most)
    return largest(_ratio(estimate.error, tolerance + rounding))


def slack(entries: int) -> float:
    return min(max(entries**0.5, LEAST_SLACK), MOST_SLACK)


def _parameter_error(
    problem: Problem,
    index: int,
    estimate: Estimate,
    scale: Array,
    allowed: float,
    loss_scale: Array,
    clock_noise: Array,
) -> Array:
    """Control relative to the gradient gathered so far, for each copy of one parameter array.

    A gradient that cancels to zero is rounding noise of about `eps * loss_scale`. One that switches
    on abruptly cannot be located better than `clock_noise`, the rounding of time over the step.
    """
    batch, param, levels = problem.batch, problem.params[index], problem.batch.levels[index]
    loss_scale = along(batch.to_copies(loss_scale, levels, jnp.sum), param)
    clock_noise = along(batch.to_copies(clock_noise, levels, jnp.max), param)
    eps = max(problem.eps, float(jnp.finfo(param.dtype).eps))
    rtol = along(batch.to_copies(problem.rtol[:, 0], levels, jnp.min), param)
    rtol = jnp.maximum(rtol * allowed, ROUNDING_UNITS * eps)
    tolerance = rtol * scale + (rtol + ROUNDING_UNITS * clock_noise) * estimate.size
    tolerance += problem.eps * loss_scale / jnp.maximum(1, jnp.abs(param))
    own_axes = tuple(range(sum(levels), param.ndim))
    return largest(_ratio(estimate.error, tolerance), own_axes).astype(problem.y0.dtype)


def _entries(param: Array, levels: Levels) -> int:
    return int(np.prod(param.shape[sum(levels) :]))


def _ratio(error: Array, tolerance: Array) -> Array:
    precision = jnp.finfo(tolerance.dtype)
    return jnp.abs(error) / (tolerance + precision.tiny / precision.eps)
