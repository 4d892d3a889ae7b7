"""Neural ODEs in JAX, with adjoint gradients under error control."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use, so that reading a CSV needs no JAX and solving needs no pandas.
_EXPORTS = {
    "solver": ["solve"],
    "solution": ["Solution", "SolveError", "Stats", "Status", "Work"],
    "reporting": ["failure_reason"],
    "gradients": ["Adjoint", "Backprop", "Backsolve", "Forward", "Reversible"],
    "hybrid": ["Event", "Impulses"],
    "steady": ["steady_state"],
    "inputs": ["Input"],
    "models": ["MLPField"],
    "auditing": ["audit"],
    "data": ["DataError", "Dataset", "from_arrays", "from_frame", "read_csv"],
    "training": ["Fit", "TrainingError", "fit", "load"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)

if TYPE_CHECKING:
    from neuralode.auditing import audit
    from neuralode.data import DataError, Dataset, from_arrays, from_frame, read_csv
    from neuralode.gradients import Adjoint, Backprop, Backsolve, Forward, Reversible
    from neuralode.hybrid import Event, Impulses
    from neuralode.inputs import Input
    from neuralode.models import MLPField
    from neuralode.reporting import failure_reason
    from neuralode.solution import Solution, SolveError, Stats, Status, Work
    from neuralode.solver import solve
    from neuralode.steady import steady_state
    from neuralode.training import Fit, TrainingError, fit, load


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'neuralode' has no attribute {name!r}")
    return getattr(importlib.import_module(f"neuralode.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
