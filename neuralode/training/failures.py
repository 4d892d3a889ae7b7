"""Why an evaluation of the loss failed."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from neuralode.core.failures import failure_reason
from neuralode.training.compiling import jit_for_one_use
from neuralode.training.objective import Objective


class Diagnosis:
    """Repeats an evaluation with the solver's errors on, and gives its complaint if it has one."""

    def __init__(self, objective: Objective, differentiate: Callable[..., Any]) -> None:
        def evaluate(params: PyTree, batch: PyTree, key: Array, options: Any) -> PyTree:
            def loss(params: PyTree) -> tuple[Array, Array]:
                whole = eqx.combine(params, objective.params)
                return (objective.mean_loss(whole, batch, key, **options, throw=True),) * 2

            return differentiate(loss, has_aux=True)(params)

        self._evaluate = jit_for_one_use(evaluate)

    def __call__(
        self, params: PyTree, batch: PyTree, key: Array, options: Mapping[str, Any]
    ) -> str | None:
        try:
            jax.block_until_ready(self._evaluate(params, batch, key, dict(options)))
        except (RuntimeError, ValueError) as error:  # JAX wraps a callback's error in either
            return failure_reason(error)
        return None


def is_refusal(reason: str) -> bool:
    """Whether the solve went through, but was too sensitive to give a trustworthy gradient."""
    return "accuracy was lost" in reason
