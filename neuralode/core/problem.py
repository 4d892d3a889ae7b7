"""An initial value problem in the one form that steppers and gradients work on.

States are real and flat, with one row a sample. Time is a clock that starts at zero and always
increases; the user's time is `origin + direction * clock`.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.batch import Batch, Levels, along
from neuralode.core.solution import Work

if TYPE_CHECKING:
    from neuralode.stepping.tableau import Tableau

Params = tuple[Array, ...]


class EventRule(NamedTuple):
    condition: Callable[..., Array]  # (params, t, y) -> a number
    # (params, t, t_back, y_back, y) -> y after it; `t + t_back, y + y_back` lies just before it
    reset: Callable[..., Array]
    direction: int


@dataclasses.dataclass(frozen=True)
class System:
    """The equations for one sample, in the user's time."""

    field: Callable[..., Array]  # (params, t, y) -> dy/dt
    uses_time: bool
    # (params, index of the jump, time just before it, time just after it, y) -> y after it
    at_jump: Callable[..., Array] | None = None
    events: tuple[EventRule, ...] = ()


@dataclasses.dataclass(frozen=True)
class Settings:
    tableau: "Tableau"
    max_steps: int
    gradient: Any
    throw: bool
    monitor: Callable[[Work], None] | None
    backend: str = "auto"


class Outcome(NamedTuple):
    """What a pass produced, one row a sample."""

    ys: Array
    t: Array  # the clock time reached
    status: Array
    steps: Array
    rejected: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    y0: Array  # (samples, size)
    ts: Array  # (samples, saves), on the clock
    jumps: Array  # (samples, jumps), on the clock, sorted
    origin: Array
    direction: Array
    rtol: Array  # (samples, 1)
    atol: Array
    dt: Array | None
    dtmax: Array | None
    params: Params  # every array that the equations read
    system: System = dataclasses.field(metadata={"static": True})
    batch: Batch = dataclasses.field(metadata={"static": True})

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def with_params(self, params: tuple[Array | None, ...]) -> "Problem":
        """Swap in the parameters that are not None."""
        merged = (old if new is None else new for old, new in zip(self.params, params))
        return self.replace(params=tuple(merged))

    def add_params(self, params: Params, levels: tuple[Levels, ...]) -> "Problem":
        batch = Batch(self.batch.shape, self.batch.levels + levels)
        return self.replace(params=self.params + params, batch=batch)

    @property
    def end(self) -> Array:
        return self.ts[:, -1]

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.y0.dtype).eps)

    def user_time(self, t: Array) -> Array:
        return along(self.origin, t) + along(self.direction, t) * t

    @jax.jit  # traced and differentiated once, however many stages call it
    def slope(self, t: Array, y: Array) -> Array:
        """dy/dt on the clock."""
        slope = self.batch.map(self.system.field, self.params, self.user_time(t), y)
        return self.direction[:, None] * slope
