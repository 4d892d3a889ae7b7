"""How the samples of one solve relate to its parameters.

Every `vmap` around a solve adds a level to its batch. States and times are flattened over all
levels, to one row a sample. A parameter keeps only the levels along which it varies, so samples
that share a parameter also share its matrix products and its gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

Levels = tuple[bool, ...]  # for each level of the batch, whether a parameter varies along it


@dataclass(frozen=True)
class Batch:
    shape: tuple[int, ...]
    levels: tuple[Levels, ...]  # one entry a parameter

    def map(self, function: Callable[..., Any], params: tuple[Array, ...], *rows: Any) -> Any:
        """Apply `function(params, *one_row_of_each)` to every sample."""
        for level in reversed(range(len(self.shape))):
            axes = tuple(0 if levels[level] else None for levels in self.levels)
            function = jax.vmap(function, (axes, *[0] * len(rows)))
        result = function(params, *jax.tree.map(self.unflatten, rows))
        return jax.tree.map(self.flatten, result)

    def flatten(self, array: Array) -> Array:
        return array.reshape(math.prod(self.shape), *array.shape[len(self.shape) :])

    def unflatten(self, rows: Array) -> Array:
        return rows.reshape(self.shape + rows.shape[1:])

    def to_samples(self, per_copy: Array, levels: Levels) -> Array:
        """Give each sample the value that belongs to its copy of a parameter."""
        expanded = jnp.expand_dims(per_copy, _shared(levels))
        return self.flatten(jnp.broadcast_to(expanded, self.shape + expanded.shape[len(levels) :]))

    def to_copies(self, per_sample: Array, levels: Levels, reduce: Callable[..., Array]) -> Array:
        """Reduce over the samples that share each copy of a parameter."""
        return reduce(self.unflatten(per_sample), axis=_shared(levels))

    def own_axes(self, param: Array, index: int) -> tuple[int, ...]:
        """Those of one copy of parameter `index`, or of an array like it."""
        return tuple(range(sum(self.levels[index]), param.ndim))

    def entries(self, param: Array, index: int) -> int:
        return math.prod(param.shape[axis] for axis in self.own_axes(param, index))

    def worst(self, ratios: Array, param: Array, index: int) -> Array:
        """For each sample, the largest ratio in its copy of a parameter. NaN is infinite."""
        ratios = jnp.broadcast_to(jnp.where(jnp.isnan(ratios), jnp.inf, ratios), param.shape)
        return self.to_samples(
            jnp.max(ratios, self.own_axes(param, index), initial=0), self.levels[index]
        )


def _shared(levels: Levels) -> tuple[int, ...]:
    return tuple(level for level, varies in enumerate(levels) if not varies)


def along(leading: Array, array: Array) -> Array:
    """Shape `leading`, which has the first axes of `array`, to broadcast against it."""
    return leading.reshape(leading.shape + (1,) * (array.ndim - leading.ndim))


def select(mask: Array, new: Any, old: Any) -> Any:
    """Per sample, `new` where `mask` holds and `old` elsewhere."""
    return jax.tree.map(lambda a, b: jnp.where(along(mask, a), a, b), new, old)
