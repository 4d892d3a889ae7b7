"""A multilayer perceptron as a vector field."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray


class MLPField(eqx.Module):
    """`y' = MLP(y)` for a vector `y` of length `dim`, with `depth` hidden layers of `width` units.

    With `time_dependent`, the network also sees `t`. With `extra_inputs`, it is called as
    `field(t, y, inputs)` and also sees that many numbers, such as covariates or `args`.
    """

    mlp: eqx.nn.MLP
    time_dependent: bool = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        width: int = 64,
        depth: int = 2,
        *,
        activation: Callable[[Array], Array] = jnp.tanh,
        time_dependent: bool = False,
        extra_inputs: int = 0,
        key: PRNGKeyArray,
    ) -> None:
        size = dim + time_dependent + extra_inputs
        self.mlp = eqx.nn.MLP(size, dim, width, depth, activation, key=key)
        self.time_dependent = time_dependent

    def __call__(self, t: ArrayLike, y: Array, inputs: ArrayLike | None = None) -> Array:
        features = [y, t if self.time_dependent else None, inputs]
        x = jnp.concatenate([jnp.atleast_1d(part) for part in features if part is not None])
        if x.shape != (self.mlp.in_size,):
            raise ValueError(
                f"this MLPField takes {self.mlp.in_size} numbers (state, time, extra inputs), "
                f"but was given shape {x.shape}. For a batch of states, use jax.vmap"
            )
        return self.mlp(x)
