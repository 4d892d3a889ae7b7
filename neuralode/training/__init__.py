"""The optimisation loop, for any objective."""

from neuralode.training.loop import TrainingError, train
from neuralode.training.objective import Objective, Stage, minibatches

__all__ = ["Objective", "Stage", "TrainingError", "minibatches", "train"]
