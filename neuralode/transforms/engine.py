"""Where a pass runs."""

from collections.abc import Callable
from typing import Any

from neuralode.core.problem import Outcome, Problem, Settings


def run_forward(
    forward: Callable[[Problem], tuple[Outcome, Any]], problem: Problem, settings: Settings
) -> tuple[Outcome, Any]:
    """The outcome, one row a sample, and a record that only `run_backward` may open."""
    return forward(problem)


def run_backward(
    backward: Callable[[Problem, Any, Any], tuple[Any, tuple]],
    problem: Problem,
    settings: Settings,
    record: Any,
    rows: Any,
) -> tuple[Any, tuple]:
    """`backward(problem, record, rows)` gives arrays with one row a sample, and for each parameter
    its gradient or None."""
    return backward(problem, record, rows)
