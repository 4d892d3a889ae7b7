"""The rows of inputs and doses that one window can reach.

Every backward step handles every entry of the gradient. Over a whole table, that would take time in
proportion to the square of its length.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.batch import Batch
from neuralode.core.problem import Counts, Problem
from neuralode.gradients.adjoint.scales import Scales
from neuralode.gradients.adjoint.stepper import AdjointState
from neuralode.stepping.dense import Step
from neuralode.stepping.jumps import count_before, pick
from neuralode.transforms.method import ParamsOrNone


class Excerpt(NamedTuple):
    whole: Problem
    problem: Problem  # with each sample's own excerpt of the jumps and of each table
    places: dict[int, tuple[Array, ...]]  # where in its table each lies

    @classmethod
    def of(cls, whole: Problem, window: Step) -> "Excerpt":
        if not whole.tables:
            return cls(whole, whole, {})
        batch, total = whole.batch, whole.jumps.shape[1]
        count = len(window.end) + 2  # one a step, and one on either side
        passed: Counts = count_before(whole.jumps, window.start[0], inclusive=True)
        first = jnp.clip(passed - 1, 0, total - count)[:, None]
        params, levels, places = list(whole.params), list(batch.levels), {}
        for i in whole.tables:
            copies = jnp.indices(params[i].shape[: sum(levels[i])])
            rows = first + jnp.arange(count + params[i].shape[sum(levels[i])] - total)
            places[i] = (*(batch.to_samples(x, levels[i])[:, None] for x in copies), rows)
            params[i], levels[i] = batch.unflatten(params[i][places[i]]), (True,) * len(batch.shape)
        jumps = pick(whole.jumps, first + jnp.arange(count))
        near = whole.replace(
            jumps=jumps, params=tuple(params), batch=Batch(batch.shape, tuple(levels))
        )
        return cls(whole, near, places)

    def moving(self, params: ParamsOrNone) -> ParamsOrNone:
        return tuple(None if x is None else own for x, own in zip(params, self.problem.params))

    def opened(self, state: AdjointState) -> AdjointState:
        """With nothing yet gathered in the excerpts."""

        def emptied(arrays: ParamsOrNone) -> ParamsOrNone:
            return tuple(
                jnp.zeros_like(self.problem.params[i]) if i in self.places and x is not None else x
                for i, x in enumerate(arrays)
            )

        scales = Scales(state.scales.costate, *map(emptied, state.scales[1:]))
        return state._replace(gradient=emptied(state.gradient), scales=scales)

    def merged(self, before: AdjointState, after: AdjointState) -> AdjointState:
        """`after`, with what its excerpts have gathered added to the tables of `before`."""

        def added(old: ParamsOrNone, new: ParamsOrNone) -> ParamsOrNone:
            return tuple(
                own
                if i not in self.places or table is None or own is None
                else table.at[self.places[i]].add(self.whole.batch.flatten(own))
                for i, (table, own) in enumerate(zip(old, new))
            )

        scales = Scales(after.scales.costate, *map(added, before.scales[1:], after.scales[1:]))
        return after._replace(gradient=added(before.gradient, after.gradient), scales=scales)
