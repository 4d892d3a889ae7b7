"""Each library's way to solve a workload, behind one signature."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optimistix
from jax.experimental.ode import odeint
from jaxtyping import Array, PyTree

import neuralode
from benchmarks.workloads import Workload, loss

# (field, params, y0, ts, rtol, atol, step limit or None) -> (ys, trial steps)
Solver = Callable[..., tuple[PyTree, Any]]


@dataclass(frozen=True)
class Contender:
    name: str
    family: str  # "ours", "our backsolve", "backprop" or "adjoint ODE"
    solver: Solver
    fitted: bool = False  # whether its step limit is cut to what the workload needs
    limit: int | None = None

    def forward(self, work: Workload, mode: str) -> Callable[..., tuple[Array, tuple]]:
        """`(params, y0, rtol) -> (loss, (ys, the most trial steps of any sample))`."""

        def run(params: PyTree, y0: PyTree, rtol: Any) -> tuple[Array, tuple]:
            def solve(field: Callable, y0: PyTree, ts: Array) -> tuple[PyTree, Any]:
                return self.solver(field, params, y0, ts, rtol, rtol / 100, self.limit)

            if mode == "shared":
                ys, steps = solve(jax.vmap(work.field, (None, 0, None)), y0, work.ts)
            else:
                ts_axis = 0 if work.ts.ndim == 2 else None
                ys, steps = jax.vmap(functools.partial(solve, work.field), (0, ts_axis))(
                    y0, work.ts
                )
            return loss(ys), (ys, jnp.max(steps))

        return run

    def gradient(self, work: Workload, mode: str) -> Callable[..., tuple[tuple, PyTree]]:
        return jax.value_and_grad(self.forward(work, mode), has_aux=True)

    def fit_to(self, steps: int) -> "Contender":
        return replace(self, limit=steps + 1) if self.fitted else self


def ours(gradient: Any, **options: Any) -> Solver:
    def solver(field: Any, params: Any, y0: Any, ts: Any, rtol: Any, atol: Any, limit: Any) -> Any:
        accuracy = {"rtol": rtol, "atol": atol, "max_steps": limit}
        solution = neuralode.solve(
            field, y0, ts, args=params, gradient=gradient, **accuracy, **options
        )
        return solution.ys, solution.stats.steps + solution.stats.rejected

    return solver


def with_diffrax(method: Any, adjoint: Callable[[Any, Any, Any], Any]) -> Solver:
    def solver(field: Any, params: Any, y0: Any, ts: Any, rtol: Any, atol: Any, limit: Any) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            method(),
            ts[0],
            ts[-1],
            None,
            y0,
            params,
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(rtol, atol),
            adjoint=adjoint(rtol, atol, limit),
            max_steps=limit or 4096,
        )
        return solution.ys, solution.stats["num_steps"]

    return solver


def checkpointed(rtol: Any, atol: Any, limit: int | None) -> Any:
    return diffrax.RecursiveCheckpointAdjoint(limit)


def backsolve(rtol: Any, atol: Any, limit: int | None) -> Any:
    return diffrax.BacksolveAdjoint()


def seminorm(rtol: Any, atol: Any, limit: int | None) -> Any:
    controller = diffrax.PIDController(rtol, atol, norm=lambda x: optimistix.rms_norm(x[:2]))
    return diffrax.BacksolveAdjoint(stepsize_controller=controller)


def with_odeint(field: Any, params: Any, y0: Any, ts: Any, rtol: Any, atol: Any, limit: Any) -> Any:
    return odeint(lambda y, t, p: field(t, y, p), y0, ts, params, rtol=rtol, atol=atol), 0


OURS = Contender("neuralode", "ours", ours("adjoint"))
OUR_BACKSOLVE = Contender("neuralode backsolve", "our backsolve", ours("backsolve"))
ODEINT = Contender("jax odeint", "adjoint ODE", with_odeint)
DIFFRAX = []
for method in (diffrax.Tsit5, diffrax.Dopri5):
    label, backprop = f"diffrax {method.__name__}", with_diffrax(method, checkpointed)
    DIFFRAX += [
        Contender(f"{label} tuned", "backprop", backprop, fitted=True),
        Contender(label, "backprop", backprop),
        Contender(f"{label} backsolve", "adjoint ODE", with_diffrax(method, backsolve)),
        Contender(f"{label} seminorm", "adjoint ODE", with_diffrax(method, seminorm)),
    ]
