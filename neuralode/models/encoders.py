"""Networks that read an irregular series from its end to its start, and return one vector."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from neuralode.models.mlp import MLPField
from neuralode.models.series import checked_series
from neuralode.solving.entry import solve


class RNNEncoder(eqx.Module):
    """A GRU that sees each row's values, its mask, its time, and the wait until the next row.

    Rows with no value have no effect. It solves nothing, so it ignores the options for `solve`.
    """

    cell: eqx.nn.GRUCell
    head: eqx.nn.Linear
    channels: int = eqx.field(static=True)

    def __init__(self, channels: int, out: int, hidden: int = 25, *, key: PRNGKeyArray) -> None:
        cell_key, head_key = jax.random.split(key)
        self.cell = eqx.nn.GRUCell(2 * channels + 2, hidden, key=cell_key)
        self.head = eqx.nn.Linear(hidden, out, key=head_key)
        self.channels = channels

    def __call__(
        self, ts: ArrayLike, ys: ArrayLike, mask: ArrayLike | None = None, **options: Any
    ) -> Array:
        return self._read(*checked_series(ts, ys, mask, self.channels))

    @eqx.filter_jit  # or each call outside jit would compile the scan anew
    def _read(self, ts: Array, ys: Array, mask: Array) -> Array:
        seen = mask.any(axis=1)
        rows = jnp.column_stack([ys, mask, ts, _waits(ts, seen)])

        def read(state: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            features, has_value = row
            return jnp.where(has_value, self.cell(features, state), state), None

        blank = jnp.zeros(self.cell.hidden_size, jnp.result_type(rows, self.head.weight))
        return self.head(jax.lax.scan(read, blank, (rows, seen), reverse=True)[0])


class ODERNNEncoder(eqx.Module):
    """A GRU whose state follows an ODE between the rows (Rubanova et al. 2019).

    The state starts at the last row with a value and is carried back to `ts[0]`, with one solve
    for each row. Rows with no value have no effect.
    """

    field: MLPField
    cell: eqx.nn.GRUCell
    head: eqx.nn.Linear
    channels: int = eqx.field(static=True)

    def __init__(self, channels: int, out: int, hidden: int = 25, *, key: PRNGKeyArray) -> None:
        field_key, cell_key, head_key = jax.random.split(key, 3)
        self.field = MLPField(hidden, hidden, 1, key=field_key)
        self.cell = eqx.nn.GRUCell(2 * channels, hidden, key=cell_key)
        self.head = eqx.nn.Linear(hidden, out, key=head_key)
        self.channels = channels

    def __call__(
        self, ts: ArrayLike, ys: ArrayLike, mask: ArrayLike | None = None, **options: Any
    ) -> Array:
        return self._read(*checked_series(ts, ys, mask, self.channels), **options)

    @eqx.filter_jit
    def _read(self, ts: Array, ys: Array, mask: Array, **options: Any) -> Array:
        seen = mask.any(axis=1)
        rows = jnp.column_stack([ys, mask])

        def read(state: Array, row: tuple[Array, Array, Array]) -> tuple[Array, None]:
            features, has_value, wait = row
            # The field does not see the time, so only the length of the span matters.
            state = solve(self.field, state, jnp.stack([wait, 0]), **options).ys[-1]
            return jnp.where(has_value, self.cell(features, state), state), None

        # The first row ends the journey even if it has no value.
        waits = _waits(ts, seen.at[0].set(True))
        blank = jnp.zeros(self.cell.hidden_size, jnp.result_type(rows, self.head.weight))
        return self.head(jax.lax.scan(read, blank, (rows, seen, waits), reverse=True)[0])


def _waits(ts: Array, seen: Array) -> Array:
    """The time from each seen row to the next one; zero for the last, and for unseen rows."""
    count = len(ts)
    later = jnp.append(jnp.where(seen, jnp.arange(count), count)[1:], count)
    following = jax.lax.cummin(later, reverse=True)
    return jnp.where(seen & (following < count), ts[jnp.minimum(following, count - 1)] - ts, 0)
