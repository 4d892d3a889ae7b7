"""Steady states, differentiated by one transposed linear solve: the adjoint-state method."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import optimistix
from jax.interpreters import partial_eval
from jaxtyping import Array, PyTree

from neuralode.core.problem import Params
from neuralode.internals.tracing import Program
from neuralode.solving.entry import solve
from neuralode.solving.equations import trace_equations
from neuralode.stepping.implicit import MOST_STATES

# Solver, span in the field's fastest time scales, and steps. Explicit steps are far cheaper.
QUICK_SETTLING, STIFF_SETTLING = ("tsit5", 30, 50), ("kvaerno3", 1e9, 500)
SETTLED = 1e-2  # what a component may have left to go, as a part of the way that it has come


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
    slope = functools.partial(residual, params=frozen)
    guess = y0 if _is_linear(slope, y0) else _settle(slope, y0)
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


def _settle(slope: Callable[[Array], Array], y0: Array) -> Array:
    """Follow the dynamics roughly, until they all but stop. If that fails, stay at `y0`."""
    rate = jnp.abs(jax.jacfwd(slope)(y0)).max()

    def follow(y: Array, solver: str, span: float, steps: int) -> Array:
        ts = jnp.array([0, span / jnp.where(rate > 0, rate, 1)])
        solution = solve(
            lambda t, y: slope(y), y, ts, solver=solver, rtol=1e-2, max_steps=steps, throw=False
        )
        return jnp.where(solution.ok, solution.ys[-1], y0)

    y = follow(y0, *QUICK_SETTLING)
    jacobian = jax.jacfwd(slope)(y)
    left = jnp.linalg.solve(jacobian, slope(y))
    # A saddle also stops the dynamics for a while. If Euler steps contract, this is none.
    steps = jnp.linalg.matrix_power(jnp.eye(len(y), dtype=y.dtype) + jacobian / (8 * rate), 512)
    settled = (jnp.abs(left) <= SETTLED * jnp.abs(y - y0)).all() & (jnp.abs(steps).sum(1).max() < 1)
    return jax.lax.cond(settled, lambda: y - left, lambda: follow(y, *STIFF_SETTLING))
