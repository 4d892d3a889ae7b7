"""Two precautions for code that JAX traces."""

import functools
from typing import Any

import equinox as eqx
import numpy as np

# For programs that run only once or twice: about half the compile time, for twice the run time.
jit_for_one_use: Any = functools.partial(
    eqx.filter_jit, compiler_options={"xla_backend_optimization_level": 0}
)


def fresh(constant: Any) -> Any:
    """A copy of a NumPy constant, to close over.

    JAX remembers the dtype that it gave an array even after x64 is switched, as it is between a
    float64 fit and the float32 code around it.
    """
    return np.array(constant) if isinstance(constant, np.ndarray) else constant
