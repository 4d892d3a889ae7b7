"""A batch cut into tiles of samples, each of which is solved as a problem of its own."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.batch import Batch, Levels
from neuralode.core.problem import Problem


@dataclass(frozen=True)
class Tiles:
    """One level of `batch` in parts of `size`. Arrays get the tiles as a new first axis."""

    batch: Batch
    level: int
    size: int

    @property
    def count(self) -> int:
        return math.ceil(self.batch.shape[self.level] / self.size)

    @property
    def own(self) -> Batch:
        """The batch of one tile."""
        shape = (self.size if i == self.level else n for i, n in enumerate(self.batch.shape))
        return Batch(tuple(shape), self.batch.levels)

    def of_problem(self, problem: Problem) -> tuple[Problem, Problem]:
        """The tiles, and their axes for `vmap`. Copies of the last sample fill the last tile."""
        rows = self.of_rows(problem.replace(params=(), batch=self.own), "edge")
        axes = tuple(0 if levels[self.level] else None for levels in self.batch.levels)
        params = tuple(
            param if axis is None else self._cut(param, levels, "edge")
            for param, levels, axis in zip(problem.params, self.batch.levels, axes)
        )
        return rows.replace(params=params), jax.tree.map(lambda _: 0, rows).replace(params=axes)

    def of_rows(self, rows: Any, fill: str = "constant") -> Any:
        def cut(x: Array) -> Array:
            tiles = self._cut(self.batch.unflatten(x), self._every_level, fill)
            return jax.vmap(self.own.flatten)(tiles)

        return jax.tree.map(cut, rows)

    def joined_rows(self, rows: Any) -> Any:
        def join(x: Array) -> Array:
            return self.batch.flatten(
                self._join(jax.vmap(self.own.unflatten)(x), self._every_level)
            )

        return jax.tree.map(join, rows)

    def joined_gradient(self, gradient: tuple) -> tuple:
        return tuple(
            x if x is None else self._join(x, levels) if levels[self.level] else x.sum(axis=0)
            for x, levels in zip(gradient, self.batch.levels)
        )

    @property
    def _every_level(self) -> Levels:
        return (True,) * len(self.batch.shape)

    def _cut(self, x: Array, levels: Levels, fill: str) -> Array:
        axis = sum(levels[: self.level])
        if missing := self.count * self.size - x.shape[axis]:
            x = x.take(jnp.arange(x.shape[axis] + missing), axis, **FILLS[fill])
        x = x.reshape(*x.shape[:axis], self.count, self.size, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis, 0)

    def _join(self, tiles: Array, levels: Levels) -> Array:
        axis = sum(levels[: self.level])
        x = jax.lax.collapse(jnp.moveaxis(tiles, 0, axis), axis, axis + 2)
        return jax.lax.slice_in_dim(x, 0, self.batch.shape[self.level], axis=axis)


FILLS: dict[str, dict[str, Any]] = {
    "edge": {"mode": "clip"},
    "constant": {"mode": "fill", "fill_value": 0},
}
