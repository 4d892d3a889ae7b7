"""The ODE that `fit` learns: a network, the user's field, or their sum, in scaled units."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.data import Dataset
from neuralode.fitting.model.mechanism import UserFunction
from neuralode.fitting.model.network import Wiring
from neuralode.fitting.model.parameters import Coordinates, Named, Parameters
from neuralode.fitting.model.scaling import (
    Scale,
    Scaling,
    Values,
    column_scale,
    pace,
    standard_scale,
)
from neuralode.fitting.model.states import States
from neuralode.settings.fitting import ModelSettings
from neuralode.solving.entry import solve
from neuralode.solving.hybrid import Impulses
from neuralode.solving.inputs import Input
from neuralode.training.compiling import fresh, jit_for_one_use

# A network beside a mechanistic field starts as a small correction to it.
CORRECTION_GAIN = 0.1


class Drive(NamedTuple):
    """What acts on one series from outside. `ts` counts from `t0`, to keep float32 precise."""

    t0: Values
    ts: Values
    inputs: Values
    covariates: Values
    doses: Values


class Weights(NamedTuple):
    """What is learned of the equations of one series."""

    network: PyTree
    module: PyTree
    named: Coordinates


@dataclass(frozen=True, eq=False)
class Model:
    states: States
    scaling: Scaling
    columns: Scale
    parameters: Parameters
    field: UserFunction | None
    observation: UserFunction | None
    wiring: Wiring
    settings: ModelSettings
    measured_names: tuple[str, ...]  # the inputs, and then the covariates

    def start(self, guess: Values, offsets: Values, named: Mapping[str, Values]) -> Values:
        """The scaled start of one series or, on the host, of several."""
        identity, parameters = np.eye(len(self.states.names)), self.parameters
        z0 = guess + (offsets[..., None] * identity[self.states.learned]).sum(axis=-2)
        for state, name in self.states.parameters.items():
            change = parameters.value(name, named[name]) - float(parameters.guesses[name])
            z0 = z0 + change[..., None] * (identity[state] / self.scaling.state.unit)
        return z0

    def names(self, weights: Weights) -> Callable[[Values, Values], Named]:
        """`p(inputs, covariates)`, with the parameters worked out once and not at every call."""
        known = self.parameters.values(weights.named)
        known |= {name: jnp.array(x) for name, x in self.parameters.constants.items()}
        return lambda *measured: Named(known, **self.measured(*measured))

    def measured(self, inputs: Values, covariates: Values) -> dict[str, Values]:
        return dict(zip(self.measured_names, [*inputs, *covariates]))

    def learned_term(self, network: PyTree, t: Any, z: Any, inputs: Any, covariates: Any) -> Array:
        scaling = self.scaling
        others = [scaling.inputs.apply(inputs), scaling.covariates.apply(covariates)]
        others.append(
            scaling.clock.apply(t)
            if len(self.wiring.names) - 1 in self.wiring.sees
            else np.zeros(0)
        )
        gain = (CORRECTION_GAIN if self.field else 1.0) / float(scaling.time_scale)
        return gain * self.wiring.apply(network, t, z, jnp.concatenate(others))

    def rate(self, weights: Weights) -> Callable[..., Array]:
        """`f(t, z, inputs, covariates)`: the rate of the scaled state `z`, per unit of time."""
        scale, names = self.scaling.state, self.names(weights)

        def rate(t: Array, z: Array, *measured: Values) -> Array:
            total = jnp.zeros_like(z)
            if self.field:
                known = self.field(t, scale.undo(z), names(*measured), weights.module)
                total += known / fresh(scale.unit)
            if weights.network is not None:
                total += self.learned_term(weights.network, t, z, *measured)
            return total

        return rate

    def run(
        self, weights: Weights, z0: Values, ts: Values, drive: Drive, **options: Any
    ) -> tuple[Array, Array]:
        """Scaled states and columns at `ts`, which count from `drive.t0`; NaN on failure."""
        rate, scale = self.rate(weights), self.scaling.state
        u: Callable[[Array], Array] = _no_inputs
        if drive.inputs.shape[1]:
            u = Input(drive.ts, drive.inputs, kind=self.settings.interpolation)
        if len(self.states.dosed):
            into = np.eye(len(scale.unit))[self.states.dosed] / scale.unit
            options["impulses"] = Impulses(drive.ts, (drive.doses[..., None] * into).sum(axis=1))

        def field(t: Array, z: Array) -> Array:
            return rate(drive.t0 + t, z, u(t), drive.covariates)

        solution = solve(field, z0, ts, **options)
        zs = jnp.where(solution.ok, solution.ys, jnp.nan)
        if not (observation := self.observation):
            return zs, zs[:, fresh(self.states.observed)]
        names = self.names(weights)

        def observe(t: Any, z: Array) -> Array:
            return observation(drive.t0 + t, scale.undo(z), names(u(t), drive.covariates)).ravel()

        return zs, self.columns.apply(jax.vmap(observe)(ts, zs))

    def sample(
        self, weights: Weights, t: float, z: np.ndarray, columns: tuple[str, ...], at: float
    ) -> np.ndarray:
        """The user's functions at one point, with every input and covariate scaled to `at`."""
        scaling, states = self.scaling, self.states.names
        functions = [(self.field, weights.module, states), (self.observation, None, columns)]

        def values(weights: Weights, t: Array, y: Array) -> list[Array]:
            names = self.names(weights)(scaling.inputs.undo(at), scaling.covariates.undo(at))
            return [
                f.check(partial(f, t, y, names, arrays), states, gives)
                for f, arrays, gives in functions
                if f
            ]

        point = weights._replace(network=None), np.asarray(t), scaling.state.undo(z)
        return np.concatenate(jit_for_one_use(values)(*point))


def _no_inputs(t: Array) -> Array:
    return jnp.zeros(0)


def choose_scaling(data: Dataset, states: States, settings: ModelSettings, bare: bool) -> Scaling:
    """Scales from the fitted data. `bare` says that the network is the whole model."""
    columns = column_scale(data)
    guess = np.abs(states.first_guess(data, columns.shift)).mean(axis=0)
    np.maximum.at(guess, states.dosed, np.abs(data.row_doses).max(axis=0))
    known = guess[guess > 0] if guess.any() and not len(states.observed) else columns.unit
    unit, shift = np.where(guess > 0, guess, 1.0 if bare else known.min()), np.zeros_like(guess)
    if len(states.observed):
        # A mechanistic state keeps its zero, so that rtol still holds when it is small.
        unit[states.observed], shift[states.observed] = columns.unit, columns.shift * bare
    return Scaling(
        state=Scale(shift, unit),
        inputs=standard_scale(data.row_inputs),
        covariates=standard_scale(data.covariates),
        clock=standard_scale(data.row_ts[:, None]),
        time_scale=np.asarray(settings.time_scale or pace(data)[0]),
    )
