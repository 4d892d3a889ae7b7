"""Steady states, differentiated by one transposed linear solve: the adjoint-state method."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import optimistix
from jax.interpreters import partial_eval
from jaxtyping import Array, PyTree

from neuralode.equations import trace_equations
from neuralode.problem import Params
from neuralode.solver import solve
from neuralode.stepping.implicit import MOST_STATES
from neuralode.tracing import Program

SETTLING_TIME = 1e9  # in units of the field's fastest time scale
SETTLING_STEPS = 500


def steady_state(
    field: Callable[..., PyTree],
    y0: PyTree,
    *,
    args: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 50,
    throw: bool = True,
) -> PyTree:
    """The state `y` at which `field(0, y)` is zero. Differentiable in all that the field reads.

    A linear field such as `A @ y - b` has one, stable or not. Otherwise it is the one on which the
    dynamics from `y0` settle or, if they do not, the one that Newton's method finds from `y0`.
    The tolerances bound Newton's last update, and default to what the precision allows. A failure
    raises, or with `throw=False` gives NaN.
    """
    equations, start, params = trace_equations(field, None, (), args, y0)
    layout = equations.layout
    if sum(layout.sizes) > MOST_STATES:
        raise ValueError(
            f"steady_state forms a dense Jacobian, and stops at {MOST_STATES} unknowns; "
            f"this state has {sum(layout.sizes)}"
        )
    default = float(jnp.finfo(layout.dtype).eps) ** 0.5
    tolerances = (default if rtol is None else rtol, default**1.5 if atol is None else atol)
    root = _root(equations.field, params, layout.flatten(start), *tolerances, max_steps, throw)
    return layout.unflatten(root).y


@eqx.filter_jit
def _root(
    field: Program, params: Params, y0: Array, rtol: float, atol: float, max_steps: int, throw: bool
) -> Array:
    def residual(y: Array, params: Params) -> Array:
        return field(params, jnp.zeros((), y.dtype), y)

    y0, frozen = jax.lax.stop_gradient((y0, params))
    guess = y0 if _is_linear(lambda y: residual(y, frozen), y0) else _settle(residual, y0, frozen)
    newton = _Newton(rtol, atol, linear_solver=lineax.LU())
    found: Any = optimistix.root_find(
        residual, newton, guess, params, max_steps=max_steps, throw=False
    )
    failed = (found.result != optimistix.RESULTS.successful) | ~jnp.isfinite(found.value).all()
    root = found.value * jnp.where(failed, jnp.nan, 1)
    if not throw:
        return root
    return eqx.error_if(
        root,
        failed,
        "steady_state found no isolated root. Try another y0. If the field conserves a quantity, "
        "replace one of its equations by that conservation law.",
    )


class _Newton(optimistix.Newton):
    """Stops on the size of its update alone: the residual is in the field's own units."""

    def terminate(self, fn: Any, y: Array, args: Any, options: Any, state: Any, tags: Any) -> Any:
        small = jnp.abs(state.diff) <= self.atol * jnp.maximum(
            1, jnp.abs(y).max()
        ) + self.rtol * jnp.abs(y)
        return small.all() | (state.result != optimistix.RESULTS.successful), state.result


def _is_linear(function: Callable[[Array], Array], y: Array) -> bool:
    """Whether the derivative, as a program, has no use for the point at which it is taken."""
    derivative = jax.make_jaxpr(lambda y, dot: jax.jvp(function, (y,), (dot,))[1])(y, y)
    return not partial_eval.dce_jaxpr(derivative.jaxpr, [True])[1][-2]


def _settle(residual: Callable[[Array, Params], Array], y0: Array, params: Params) -> Array:
    """Follow the dynamics for a long time, roughly. Where that fails, stay at `y0`."""
    rate = jnp.abs(jax.jacfwd(residual)(y0, params)).max()
    span = SETTLING_TIME / jnp.where(rate > 0, rate, 1)
    options = {"solver": "kvaerno3", "rtol": 1e-2, "max_steps": SETTLING_STEPS, "throw": False}
    solution = solve(lambda t, y: residual(y, params), y0, jnp.array([0, span]), **options)  # type: ignore[arg-type]
    return jnp.where(solution.ok, solution.ys[-1], y0)
