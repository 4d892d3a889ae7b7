"""Why an evaluation of the loss failed."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from neuralode.core.failures import failure_reason
from neuralode.training.compiling import fresh, jit_for_one_use
from neuralode.training.objective import Objective


def solver_complaint(
    objective: Objective,
    params: PyTree,
    batch: PyTree,
    key: Array,
    options: Mapping[str, Any],
    differentiate: Callable[..., Any],
) -> str | None:
    """Repeats an evaluation with the solver's errors on. None if the solver is not to blame."""

    def loss(params: PyTree) -> tuple[Array, Array]:
        whole = eqx.combine(params, objective.params)
        value = objective.mean_loss(whole, jax.tree.map(fresh, batch), key, **options, throw=True)
        return value, value

    try:
        jax.block_until_ready(jit_for_one_use(differentiate(loss, has_aux=True))(params))
    except (RuntimeError, ValueError) as error:  # JAX wraps a callback's error in either
        return failure_reason(error)
    return None
