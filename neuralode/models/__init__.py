"""Models built on `solve` alone."""

from neuralode.models.mlp import MLPField

__all__ = ["MLPField"]
