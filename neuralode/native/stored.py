"""Arrays on their way from one compiled function to another."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from neuralode.native.views import Shape, layout


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stored:
    """Arrays with their axes in the order that compiled code keeps them in, which spares both
    functions a transposed copy."""

    arrays: Any
    orders: tuple[Shape, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: Any) -> "Stored":
        leaves, tree = jax.tree.flatten(arrays)
        orders = tuple(_order(jnp.shape(x)) for x in leaves)
        return cls(jax.tree.unflatten(tree, map(jnp.transpose, leaves, orders)), orders)

    def opened(self) -> Any:
        leaves, tree = jax.tree.flatten(self.arrays)
        inverses = (np.argsort(order).tolist() for order in self.orders)
        return jax.tree.unflatten(tree, map(jnp.transpose, leaves, inverses))


def _order(shape: Shape) -> Shape:
    return (*(axis for axis, n in enumerate(shape) if n <= 1), *layout(shape))
