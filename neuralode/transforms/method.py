"""What a gradient method provides."""

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from neuralode.core.batch import select
from neuralode.core.failures import report
from neuralode.core.problem import Outcome, Problem, Settings
from neuralode.core.solution import Status
from neuralode.stepping.global_error import solve_controlled
from neuralode.transforms.engine import run_forward

ParamsOrNone = tuple[
    Array | None, ...
]  # one entry a parameter; None where it is not differentiated


class Differentiated(NamedTuple):
    """Values, tangents or cotangents of y0 and the parameters; None where not differentiated."""

    y0: Array | None
    params: ParamsOrNone

    def of(self, problem: Problem) -> "Differentiated":
        """The problem's own values, in the places where these inputs are not None."""
        params = (None if ours is None else own for ours, own in zip(self.params, problem.params))
        return Differentiated(None if self.y0 is None else problem.y0, tuple(params))

    def into(self, problem: Problem) -> Problem:
        return problem.with_params(self.params).replace(
            y0=problem.y0 if self.y0 is None else self.y0
        )


class Gradient(abc.ABC):
    """A way to differentiate a solve with respect to y0 and the parameters.

    Derivatives in times are reduced to these before a method is asked. Subclasses are frozen
    dataclasses whose fields are the method's options.
    """

    name: ClassVar[str]
    unsupported: ClassVar[frozenset[str]] = frozenset()
    # Otherwise its solves are the textbook's: one pass under local control, blind to switches.
    controls_global_error: ClassVar[bool] = False

    @abc.abstractmethod
    def jvp(
        self, problem: Problem, settings: Settings, tangents: Differentiated
    ) -> tuple[Outcome, Array]:
        """The outcome, and the tangent of its `ys`: linear in `tangents`, for JAX to transpose."""

    def default_max_steps(self, state_bytes: int) -> int:
        return 100_000

    def integrate(self, problem: Problem, settings: Settings) -> Outcome:
        """The solve when nothing is differentiated."""
        return solve_controlled(problem, settings)[0]

    def require(self, feature: str) -> None:
        if feature in self.unsupported:
            raise ValueError(
                f"gradient={self.name!r} does not support {feature}. "
                "Use gradient='adjoint', the default"
            )


def solved(problem: Problem, settings: Settings) -> Outcome:
    """The checked outcome of a solve in which nothing is differentiated."""
    outcome, _ = run_forward(
        lambda problem: (settings.gradient.integrate(problem, settings), None), problem, settings
    )
    return checked(problem, settings, outcome)


def checked(problem: Problem, settings: Settings, outcome: Outcome) -> Outcome:
    """The outcome of a forward pass, which raises when used if the pass failed and should throw."""
    spoilt = report("forward", problem, settings, outcome)
    ys, t = select(~spoilt, (outcome.ys, outcome.t), (jnp.nan, jnp.nan))
    status = jnp.where(
        spoilt & (outcome.status == Status.OK), Status.NON_FINITE.value, outcome.status
    )
    return outcome._replace(
        ys=ys, t=t, t_accurate=jnp.minimum(outcome.t_accurate, t), status=status
    )
