"""Training: one optimisation loop (`train`), and `fit`, which uses it on time series."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neuralode.training.fitting import TrainingError as TrainingError
    from neuralode.training.fitting import fit as fit
    from neuralode.training.loop import train as train
    from neuralode.training.objective import Objective as Objective
    from neuralode.training.objective import Stage as Stage
    from neuralode.training.objective import minibatches as minibatches
    from neuralode.training.result import Fit as Fit
    from neuralode.training.result import load as load

# Imported on first use, so that settings can be checked without waiting for JAX.
_HOMES = {
    "fit": "fitting",
    "TrainingError": "fitting",
    "train": "loop",
    "Objective": "objective",
    "Stage": "objective",
    "minibatches": "objective",
    "Fit": "result",
    "load": "result",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
