"""The error of one step of the adjoint ODE, in the costate and in the parameter gradient.

Pulling a costate back through the method's error weights, in place of its solution weights, gives
the difference between the gradients of the method and of its embedded lower-order partner. Each
entry of that is judged against its own size, so neither the scale of the loss nor the units of a
state or a parameter matter. The only floors are set by rounding.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralode.batch import Levels, along, select
from neuralode.gradients.backward import Pullback
from neuralode.gradients.method import Moving
from neuralode.problem import Problem
from neuralode.stepping.control import guard_weight, largest
from neuralode.stepping.sums import combine, total
from neuralode.stepping.tableau import Tableau

# The estimate is of the lower-order method, so it overstates the error; and among many entries some
# are near zero by chance. An array of n entries may exceed rtol by sqrt(n), within these bounds.
LEAST_SLACK, MOST_SLACK = 4.0, 30.0
# With more parameters than this, no one estimate is small by chance in all of them at once.
FEW_PARAMETERS, FEW_FORCED = 100, 1000
# An entry that sets in from zero has no size yet to be judged by, so what is to come lends it some.
GLIMPSE_WEIGHT, STABLE_ERROR = 0.01, 0.01
FORCED_GUARD = 3.0
ROUNDING_UNITS = 30


class Estimate(NamedTuple):
    """A sum over the stages that would vanish if the step were exact, and the size of its terms."""

    error: Array
    size: Array


class StepError(NamedTuple):
    ratio: Array  # per sample
    of_params: Any  # per copy of each parameter
    costate_size: Array
    glimpsed: Moving


Terms = tuple[list[Array], list[Moving]]  # what each stage adds to the costate and to the gradient


@dataclass(frozen=True)
class ErrorCheck:
    """One step's check: `sources` go through the adjoint's stages; `judge` reads the result."""

    problem: Problem
    tableau: Tableau
    pullbacks: list[Pullback]
    end: Array
    h: Array
    state_size: Array  # how large the state is, or gets, in the step
    points_bar: list[Array]  # the cotangents that enter the step
    gradient: Moving  # gathered so far
    peak: Array  # of each component of the costate
    glimpsed: Moving  # the most that any trial step, accepted or not, has shown of each entry

    @functools.cached_property
    def probe(self) -> Array:
        """One costate that stands for all that enter. Uneven weights keep it from cancelling."""
        sizes = [jnp.abs(x) for x in self.points_bar]
        size = combine(np.linspace(0, 1, len(sizes)) ** 0.3, sizes)
        return self._slow_part(jnp.copysign(size, total(self.points_bar[1:])))

    @property
    def entries(self) -> int:
        pairs = zip(self.gradient, self.problem.batch.levels)
        return sum(_entries(x, levels) for x, levels in pairs if x is not None)

    def sources(self) -> list[list[Array]]:
        """For each estimate, the costate that acts on each stage."""
        tableau, forced = self.tableau, self.problem.system.uses_time
        assert tableau.error is not None
        rules = [(tableau.error, self.probe)]
        if self.entries <= (FEW_FORCED if forced else FEW_PARAMETERS) and tableau.guard is not None:
            weight = guard_weight(self.problem, tableau) * (FORCED_GUARD if forced else 1)
            rules.append((tableau.guard, weight * self.probe))
        return [[float(weight) * probe for weight in weights] for weights, probe in rules]

    def judge(self, results: list[Terms]) -> StepError:
        problem, tableau = self.problem, self.tableau
        assert tableau.error is not None
        error_weight = float(np.abs(tableau.error).sum())
        if tableau.implicit:
            # On stiff problems the estimate is of lower order than the error, and overstates it.
            loosened = jnp.maximum(problem.rtol, problem.rtol ** (2 / 3) / LEAST_SLACK)
            problem = problem.replace(rtol=loosened)

        def estimate(rules: list[list[Array]]) -> Estimate:
            error = functools.reduce(jnp.maximum, (jnp.abs(total(terms)) for terms in rules))
            return Estimate(error, total([jnp.abs(term) for term in rules[0]]) / error_weight)

        error, size = estimate([to_costate for to_costate, _ in results])
        if tableau.implicit:  # the next step damps the stiff part, but the last step has no next
            error = select(self.end > self.h, self._slow_part(total(results[0][0])), error)
        size += jnp.abs(self.probe)
        ratio = costate_error(problem, Estimate(error, size), self.peak, self._slack(size.shape[1]))

        state_size = self.state_size + problem.atol / problem.rtol
        loss_scale = jnp.sum(jnp.maximum(self.peak, jnp.abs(self.probe)) * state_size, axis=1)
        clock_noise = jnp.where(self.h > 0, problem.eps * self.end / self.h, 0)
        # A step that is too long still shows how large a gradient will be, unless it is unstable.
        stable = jnp.all(ratio * problem.rtol[:, 0] < STABLE_ERROR)
        of_params, glimpsed = list(self.glimpsed), list(self.glimpsed)
        for i, (so_far, seen) in enumerate(zip(self.gradient, self.glimpsed)):
            if so_far is None or seen is None:
                continue
            found = estimate([[cast(Array, x[i]) for x in terms] for _, terms in results])
            glimpsed[i] = jnp.where(
                stable & jnp.isfinite(found.size), jnp.maximum(seen, found.size), seen
            )
            scale, levels = jnp.abs(so_far) + GLIMPSE_WEIGHT * seen, problem.batch.levels[i]
            allowed = self._slack(_entries(so_far, levels))
            own = _parameter_error(problem, i, found, scale, allowed, loss_scale, clock_noise)
            ratio, of_params[i] = jnp.maximum(ratio, problem.batch.to_samples(own, levels)), own
        return StepError(ratio, tuple(of_params), size, tuple(glimpsed))

    def _slack(self, entries: int) -> float:
        # Without forcing, all parameters act through the same motion, and vouch for each other.
        return slack(entries if self.problem.system.uses_time else max(entries, self.entries))

    def _slow_part(self, costate: Array) -> Array:
        """Damp the modes that decay within an implicit step, by solving twice with a stage."""
        for _ in range(2 * self.tableau.implicit):
            costate += self.pullbacks[1](float(self.tableau.a[1, 1]) * self.h[:, None] * costate)[0]
        return costate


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
