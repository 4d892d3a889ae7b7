"""Whether a traced program draws random numbers."""

import jax
from jax.extend.core import Jaxpr, subjaxprs


def uses_random_keys(jaxpr: Jaxpr) -> bool:
    types = (getattr(x.aval, "dtype", bool) for equation in jaxpr.eqns for x in equation.invars)
    here = any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in types)
    return here or any(map(uses_random_keys, subjaxprs(jaxpr)))
