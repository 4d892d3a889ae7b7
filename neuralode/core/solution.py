"""What a solve returns, and how it fails."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, PyTree


class Status(enum.IntEnum):
    """Why a solve ended. `Status(int(sol.status))` names the code of one sample."""

    OK = 0
    BLOW_UP = 1
    NON_FINITE = 2
    STEP_UNDERFLOW = 3
    STIFF = 4
    MAX_STEPS = 5
    BAD_TIMES = 6
    DRIFT = 7
    EVENTS_PILE_UP = 8
    UNSTABLE = 9
    INACCURATE = 10
    SLIDING = 11
    COARSE_TIME = 12


class SolveError(RuntimeError):
    """A forward or backward pass failed. Under `jit`, catch it with `unwrap_failures`."""


class Stats(NamedTuple):
    """The work of one pass. `stats.steps` and `stats["steps"]` are the same."""

    steps: Array
    rejected: Array
    evaluations: Array

    def __getitem__(self, key: str | int) -> Array:  # type: ignore[override]
        return getattr(self, key) if isinstance(key, str) else tuple(self)[key]


class Work(NamedTuple):
    """What `solve(monitor=...)` is told after each pass, summed over the samples of a batch."""

    phase: str  # "forward" or "backward"
    samples: int
    steps: int
    rejected: int
    evaluations: int
    span: float  # the longest |ts[-1] - ts[0]|
    backend: str = "xla"  # or "native": the engine that ran the pass


class Solution(eqx.Module):
    """The state at each of `ts`, with time as the first axis of every leaf of `ys`.

    Values that a failed solve never reached are NaN, and `t_reached` is where it stopped. Values
    after `t_accurate` could not be brought within the tolerance, as in a long chaotic solve. If an
    event can stop the solve, `event_time` and `event_state` say where (NaN if none did), and
    `event_index` says which (-1 if none).
    """

    ts: Array
    ys: PyTree
    cost: Array | None
    status: Array
    t_reached: Array
    t_accurate: Array
    stats: Stats
    event_time: Array | None = None
    event_state: PyTree = None
    event_index: Array | None = None
    trajectory: Callable[[Any], PyTree] | None = None

    @property
    def ok(self) -> Array:
        return self.status == Status.OK

    def evaluate(self, t: Any) -> PyTree:
        """The state at one time or an array of them; NaN outside the span. Needs `dense=True`.

        Each call redoes the solve, so ask for all times at once.
        """
        if self.trajectory is None:
            raise ValueError("to evaluate a solution between its times, solve with dense=True")
        return self.trajectory(t)
