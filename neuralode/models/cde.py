"""The neural controlled differential equation of Kidger et al. 2020: `dz = f(z) dX`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from neuralode.models.series import Series, checked_series, filled
from neuralode.solving.entry import solve
from neuralode.solving.inputs import Input


class CDEField(eqx.Module):
    """`z' = matrix(z) @ slope(s)`, called as `field(s, z, slope)` by `solve` or by diffrax."""

    mlp: eqx.nn.MLP

    def __init__(
        self,
        hidden: int,
        controls: int,
        width: int = 64,
        depth: int = 1,
        *,
        activation: Callable[[Array], Array] = jnp.tanh,
        key: PRNGKeyArray,
    ) -> None:
        # A bounded matrix keeps the state from growing faster than the path is long.
        self.mlp = eqx.nn.MLP(
            hidden, hidden * controls, width, depth, activation, jnp.tanh, key=key
        )

    def matrix(self, z: Array) -> Array:
        """Of shape `(hidden, controls)`."""
        return self.mlp(z).reshape(len(z), -1)

    def __call__(self, s: ArrayLike, z: Array, slope: Callable[[ArrayLike], Array]) -> Array:
        return self.matrix(z) @ slope(s)


class Control(NamedTuple):
    """The path of straight lines through a series' points `(time, *values)`.

    Its parameter `s` counts the rows that have a value, so its knots are the whole numbers. The
    solution does not depend on the parameter, and this one lets two rows share a time.
    """

    start: Array
    slope: Input  # declares the knots to the solver
    positions: Array  # the `s` of each row


def linear_control(series: Series) -> Control:
    ts, ys, mask = series
    seen = mask.any(axis=1)
    positions = filled(ts, jnp.where(seen, jnp.cumsum(seen) - 1, 0).astype(ts.dtype), seen)
    points = jnp.column_stack([ts, jax.vmap(filled, (None, 1, 1), 1)(ts, ys, mask)])
    rows = jnp.arange(len(ts))
    # The rows with a value come first, and the last of them fills the rest.
    knots = points[jnp.argsort(~seen, stable=True)[jnp.clip(seen.sum() - 1, 0, rows)]]
    slopes = jnp.diff(knots, axis=0, append=knots[-1:])
    # Traced times cannot be checked here, so the solver is given bad times in turn, to report.
    in_order = jnp.diff(ts, prepend=ts[0]) >= 0
    positions = jnp.where(in_order, positions, jnp.nan)
    return Control(knots[0], Input(rows.astype(ts.dtype), slopes, "held"), positions)


class NeuralCDE(eqx.Module):
    """Maps an irregular series to `out` numbers, through a state that the series steers.

    Each call takes one series: `ts` of shape `(rows,)` and `ys` of shape `(rows, channels)`. A
    value is missing if it is NaN or `mask` is false. Other keywords go to `solve`, for which one
    unit of time is one row with a value: `dt=1` takes a step for each.

        model = NeuralCDE(12, 9, key=key)
        logits = jax.vmap(model)(ts, ys, mask)
    """

    initial: eqx.nn.Linear
    field: CDEField
    readout: eqx.nn.Linear

    def __init__(
        self,
        channels: int,
        out: int,
        hidden: int = 32,
        width: int = 64,
        depth: int = 1,
        *,
        activation: Callable[[Array], Array] = jnp.tanh,
        key: PRNGKeyArray,
    ) -> None:
        initial_key, field_key, readout_key = jax.random.split(key, 3)
        self.initial = eqx.nn.Linear(channels + 1, hidden, key=initial_key)
        self.field = CDEField(
            hidden, channels + 1, width, depth, activation=activation, key=field_key
        )
        self.readout = eqx.nn.Linear(hidden, out, key=readout_key)

    def control(self, ts: ArrayLike, ys: ArrayLike, mask: ArrayLike | None = None) -> Control:
        return linear_control(checked_series(ts, ys, mask, self.initial.weight.shape[1] - 1))

    def states(
        self, ts: ArrayLike, ys: ArrayLike, mask: ArrayLike | None = None, **options: Any
    ) -> Array:
        """The hidden state at each row. It is level before the first value and after the last."""
        control = self.control(ts, ys, mask)
        return self._solve(control, control.positions, **options)

    def __call__(
        self, ts: ArrayLike, ys: ArrayLike, mask: ArrayLike | None = None, **options: Any
    ) -> Array:
        """The readout of the state at the last row with a value."""
        control = self.control(ts, ys, mask)
        span = jnp.stack([0, control.positions.max()])
        return self.readout(self._solve(control, span, **options)[-1])

    def _solve(self, control: Control, positions: Array, **options: Any) -> Array:
        z0 = self.initial(control.start)
        return solve(self.field, z0, positions, args=control.slope, **options).ys
