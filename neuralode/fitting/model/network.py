"""The network of a model: what it sees, and which equations it enters."""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neuralode.data import Dataset
from neuralode.models.mlp import MLPField
from neuralode.settings.fitting import ModelSettings
from neuralode.settings.validation import SettingsError, find_name
from neuralode.training.compiling import fresh, jit_for_one_use

MAX_NETWORK_WEIGHTS = 200_000_000


@dataclass(frozen=True)
class Wiring:
    names: tuple[str, ...]  # all that it could see: states, inputs, covariates and the time
    sees: np.ndarray  # positions among `names`
    into: np.ndarray  # positions among the states
    states: int

    @classmethod
    def describe(cls, data: Dataset, states: tuple[str, ...], settings: ModelSettings) -> "Wiring":
        names = (*states, *data.input_names, *data.covariate_names, "t")
        sees = list(range(len(names) - 1)) if settings.neural_sees is None else []
        for name in settings.neural_sees or ():
            levels = [i for i, other in enumerate(names) if other.startswith(f"{name}=")]
            sees += levels or [find_name(name, names, "a state, an input, a covariate or t")]
        sees += [len(names) - 1] * settings.time_dependent
        chosen = states if settings.neural_into is None else settings.neural_into
        into = [find_name(name, states, "one of the states") for name in chosen]
        if not (sees and into):
            raise SettingsError("neural_sees and neural_into must each name something")
        return cls(names, np.unique(sees), np.unique(into), len(states))

    @property
    def is_whole(self) -> bool:
        """Whether the network sees every state and enters every equation."""
        return len(self.into) == self.states == np.sum(self.sees < self.states)

    def new_network(self, settings: ModelSettings, seed: int) -> MLPField | eqx.nn.MLP:
        width, depth = settings.width, settings.depth
        if width * (2 * self.states + width * depth) > MAX_NETWORK_WEIGHTS:
            raise SettingsError(
                f"the network would have over {MAX_NETWORK_WEIGHTS:,} weights; lower width or depth"
            )

        def build() -> MLPField | eqx.nn.MLP:
            activation, key = getattr(jax.nn, settings.activation), jax.random.key(seed)
            if not self.is_whole:
                return eqx.nn.MLP(len(self.sees), len(self.into), width, depth, activation, key=key)
            extra = len(self.sees) - self.states
            return MLPField(
                self.states, width, depth, activation=activation, extra_inputs=extra, key=key
            )

        return jit_for_one_use(build)()

    def apply(self, network: MLPField | eqx.nn.MLP, t: Array, z: Array, others: Array) -> Array:
        """The network's share of each state's rate. `others` follow the states in `names`."""
        if isinstance(network, MLPField):
            seen = self.sees[self.states :] - self.states
            return network(t, z, others[seen] if len(seen) else None)
        seen = jnp.concatenate([z, others])[fresh(self.sees)]
        return jnp.zeros_like(z).at[fresh(self.into)].set(network(seen))
