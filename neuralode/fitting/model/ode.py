"""The ODE that `fit` learns: a network, the user's field, or their sum, in scaled units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.data import Dataset
from neuralode.fitting.model.mechanism import Mechanism
from neuralode.fitting.model.scaling import Scale, Scaling, Values, pace, standard_scale
from neuralode.fitting.model.states import States
from neuralode.models.mlp import MLPField
from neuralode.settings.fitting import ModelSettings
from neuralode.settings.validation import SettingsError
from neuralode.solving.entry import solve
from neuralode.solving.inputs import Input
from neuralode.training.compiling import fresh, jit_for_one_use

MAX_NETWORK_WEIGHTS = 200_000_000
# A network beside a mechanistic field starts as a small correction to it.
CORRECTION_GAIN = 0.1


class Drive(NamedTuple):
    """What acts on one series from outside. `ts` counts from `t0`, to keep float32 precise."""

    t0: Values
    ts: Values
    inputs: Values
    covariates: Values


@dataclass(frozen=True, eq=False)
class Model:
    states: States
    scaling: Scaling
    mechanism: Mechanism | None
    settings: ModelSettings
    input_names: tuple[str, ...]
    covariate_names: tuple[str, ...]

    def new_network(self, seed: int) -> MLPField:
        settings, size = self.settings, len(self.states.names)
        if settings.width * (2 * size + settings.width * settings.depth) > MAX_NETWORK_WEIGHTS:
            raise SettingsError(
                f"the network would have over {MAX_NETWORK_WEIGHTS:,} weights; lower width or depth"
            )

        def build() -> MLPField:
            return MLPField(
                size,
                settings.width,
                settings.depth,
                activation=getattr(jax.nn, settings.activation),
                extra_inputs=len(self.input_names + self.covariate_names) + settings.time_dependent,
                key=jax.random.key(seed),
            )

        return jit_for_one_use(build)()

    def rate(self, params: PyTree) -> Callable[..., Array]:
        """`f(t, z, inputs, covariates)`: the rate of the scaled state `z`, per unit of time."""
        scaling = self.scaling
        mechanism = self.mechanism and self.mechanism.bind(params["mechanism"])
        gain = (CORRECTION_GAIN if mechanism else 1.0) / float(scaling.time_scale)

        def rate(t: Array, z: Array, inputs: Values, covariates: Values) -> Array:
            total = jnp.zeros_like(z)
            if mechanism:
                measured = self.measured(inputs, covariates)
                total += mechanism(t, scaling.state.undo(z), measured) / fresh(scaling.state.unit)
            if params["network"] is not None:
                extra = [scaling.inputs.apply(inputs), scaling.covariates.apply(covariates)]
                if self.settings.time_dependent:
                    extra.append(scaling.clock.apply(t))
                seen = jnp.concatenate(extra)
                total += gain * params["network"](t, z, seen if seen.size else None)
            return total

        return rate

    def measured(self, inputs: Values, covariates: Values) -> dict[str, Values]:
        return dict(zip(self.input_names + self.covariate_names, [*inputs, *covariates]))

    def solve(self, params: PyTree, z0: Values, ts: Values, drive: Drive, **options: Any) -> Array:
        """Scaled states at `ts`, which count from `drive.t0`; all NaN if the solve failed."""
        rate = self.rate(params)
        u = None
        if self.input_names:
            u = Input(drive.ts, drive.inputs, kind=self.settings.interpolation)

        def field(t: Array, z: Array) -> Array:
            return rate(drive.t0 + t, z, jnp.zeros(0) if u is None else u(t), drive.covariates)

        solution = solve(field, z0, ts, **options)
        return jnp.where(solution.ok, solution.ys, jnp.nan)


def choose_scaling(data: Dataset, states: States, settings: ModelSettings, bare: bool) -> Scaling:
    """Scales from the fitted data. `bare` says that the network is the whole model."""
    columns = standard_scale(data.row_ys)
    guess = np.abs(states.first_guess(data, columns.shift)).mean(axis=0)
    unit = np.where(guess > 0, guess, 1.0 if bare else columns.unit.min())
    unit[states.observed] = columns.unit
    # A mechanistic state keeps its zero, so that rtol still holds when it is small.
    shift = np.zeros_like(unit)
    shift[states.observed] = columns.shift * bare
    return Scaling(
        state=Scale(shift, unit),
        inputs=standard_scale(data.row_inputs),
        covariates=standard_scale(data.covariates),
        clock=standard_scale(data.row_ts[:, None]),
        time_scale=np.asarray(settings.time_scale or pace(data)[0]),
    )
