"""What can interrupt the flow: events, which the state sets off, and impulses at known times."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import ArrayLike, PyTree


class Event(eqx.Module):
    """Where `condition(t, y)` crosses zero, go on from `reset(t, y)`, or stop if there is none.

    `direction` is +1 for crossings from below only, -1 for crossings from above, and 0 for both.
    Like the field, both functions also get `args` if they take a third argument.

        bounce = Event(lambda t, y: y[0], lambda t, y: y * jnp.array([1, -0.9]), direction=-1)
    """

    condition: Callable[..., ArrayLike]
    reset: Callable[..., PyTree] | None = None
    direction: int = eqx.field(default=0, static=True)

    def __check_init__(self) -> None:
        if self.direction not in (-1, 0, 1):
            raise ValueError(f"an Event's direction must be -1, 0 or 1, not {self.direction!r}")


class Impulses(eqx.Module):
    """At each of `ts`, add an amount to the state. A save at that very time sees the state before.

    `amounts` is shaped like the state, with one more axis first that runs along `ts`.

        doses = Impulses([0.0, 12.0, 24.0], jnp.array([[100.0, 0.0]] * 3))
    """

    ts: Any
    amounts: PyTree
