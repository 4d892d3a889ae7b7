"""A JAX function as one machine-code function. It knows nothing of ODEs; see docs/native.md."""

from neuralode.native.call import compile_function
from neuralode.native.graph import Unsupported
from neuralode.native.stored import Stored

__all__ = ["Stored", "Unsupported", "compile_function"]
