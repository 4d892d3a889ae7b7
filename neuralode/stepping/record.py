"""The forward trajectory in bounded memory: its latest window, and checkpoints to redo the rest.

A checkpoint is the position at the start of a window. When the pool is full, the one least missed
gives way, which leaves checkpoints dense near the present and sparse in the past. A solve with no
more windows than checkpoints is redone once; beyond that the repeats grow with the logarithm.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.stepping.dense import Step
from neuralode.stepping.forward import (
    ForwardStepper,
    Position,
    advance_window,
    begin,
    empty_window,
    fill_window,
    finish,
    size_in_bytes,
)
from neuralode.stepping.loop import running

FREE = -1
FEWEST_CHECKPOINTS, MOST_CHECKPOINTS = 24, 128


class Record(NamedTuple):
    window: Step
    checkpoints: Position  # stacked along a first axis, in no order
    numbers: Array  # which window each checkpoint starts, or FREE


def integrate_recording(
    problem: Problem, settings: Settings, budget: int
) -> tuple[Outcome, Record]:
    """Solve, and keep a record of about `budget` bytes."""
    stepper = ForwardStepper(problem, settings, problem.end)
    position, ys = begin(problem, settings)
    position_bytes = max(size_in_bytes(position), 1)
    slots = min(max(budget // 2 // position_bytes, FEWEST_CHECKPOINTS), MOST_CHECKPOINTS)
    record = Record(
        empty_window(problem, settings, budget // 2),
        jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), position),
        jnp.full(slots, FREE, jnp.int32),
    )

    def next_window(carry: tuple) -> tuple:
        position, record, ys = carry
        record = _checkpoint(record, position)
        position, window, ys = advance_window(stepper, position, record.window, ys)
        return position, record._replace(window=window), ys

    position, record, ys = jax.lax.while_loop(
        lambda carry: running(stepper, *carry[0]).any(), next_window, (position, record, ys)
    )
    return finish(problem, position, ys), record


def rewind(problem: Problem, settings: Settings, record: Record, t: Array) -> Record:
    """A record whose window leads up to `t` for at least one sample. Later parts are dropped."""
    earlier = (record.checkpoints.progress.t < t).any(axis=1)
    numbers = jnp.where(earlier, record.numbers, FREE)
    slot = jnp.argmax(numbers)
    position = jax.tree.map(lambda rows: rows[slot], record.checkpoints)
    stepper = ForwardStepper(problem, settings, t)
    covered = (record.window.start[0] < t).any()

    def next_window(carry: tuple) -> tuple:
        position, record, first = carry
        record = _checkpoint(record, position, skip=first)
        position, window = fill_window(stepper, position, record.window)
        return position, record._replace(window=window), jnp.bool_(False)

    return jax.lax.while_loop(
        lambda carry: ~covered & running(stepper, *carry[0]).any(),
        next_window,
        (position, record._replace(numbers=numbers), jnp.bool_(True)),
    )[1]


def _checkpoint(record: Record, position: Position, skip: Array | bool = False) -> Record:
    """Keep the start of the next window. With `skip`, it is the latest checkpoint already."""
    numbers = record.numbers
    number = numbers.max() + jnp.where(skip, 0, 1)
    roundness = jnp.where(numbers == 0, jnp.inf, numbers & -numbers)
    worth = jnp.where(numbers == FREE, 0, roundness / (number - numbers))
    slot = jnp.argmin(jnp.where(numbers == number, -1, worth))
    checkpoints, numbers = jax.tree.map(
        lambda rows, new: jax.lax.dynamic_update_index_in_dim(rows, new, slot, 0),
        (record.checkpoints, numbers),
        (position, number.astype(numbers.dtype)),
    )
    return Record(record.window, checkpoints, numbers)
