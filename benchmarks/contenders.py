"""Each library's way to solve a workload, behind one signature."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix
from jax.experimental.ode import odeint
from jaxtyping import Array, PyTree

import neuralode
from benchmarks.workloads import Workload, loss


class Settings(NamedTuple):
    rtol: Any
    atol: Any
    limit: int | None = None
    jumps: Any = None


Solver = Callable[[Any, PyTree, PyTree, Array, Settings], tuple[PyTree, Any]]  # -> ys, trial steps


@dataclass(frozen=True)
class Contender:
    name: str
    family: str  # "ours", "our backsolve", "our backprop", "backprop" or "adjoint ODE"
    solver: Solver
    fitted: bool = False  # whether its step limit is cut to what the workload needs
    limit: int | None = None
    fixed_rtol: bool = False  # whether the tolerance must be known when it is compiled
    split: bool = False  # whether the samples are shared out among the cores
    like: str = ""  # an earlier contender that takes the same steps

    def forward(self, work: Workload, mode: str) -> Callable[..., tuple[Array, tuple]]:
        """`(params, y0, rtol) -> (loss, (ys, the most trial steps of any sample))`."""

        def run(params: PyTree, y0: PyTree, rtol: Any) -> tuple[Array, tuple]:
            def solve(field: Callable, y0: PyTree, ts: Array, data: tuple) -> tuple[PyTree, Any]:
                settings = Settings(rtol, rtol / 100, self.limit, work.jumps)
                return self.solver(lambda t, y, p: field(t, y, p, *data), params, y0, ts, settings)

            if mode == "shared":
                stacked = jax.vmap(work.field, (None, 0, None, *[0] * len(work.data)))
                ys, steps = solve(stacked, y0, work.ts, work.data)
            else:
                axes = (0, 0 if work.ts.ndim == 2 else None, 0)
                own_steps = jax.vmap(functools.partial(solve, work.field), axes)
                ys, steps = own_steps(y0, work.ts, work.data)
            return loss(ys), (ys, jnp.max(steps))

        return run

    def gradient(self, work: Workload, mode: str) -> Callable[..., tuple[tuple, PyTree]]:
        return jax.value_and_grad(self.forward(work, mode), has_aux=True)

    def fit_to(self, steps: int) -> "Contender":
        """With a little to spare: compiled in another way, it may round to another step or two."""
        return replace(self, limit=steps + 2 + steps // 16) if self.fitted else self


def ours(gradient: Any, **options: Any) -> Solver:
    def solver(field: Any, params: Any, y0: Any, ts: Any, settings: Settings) -> Any:
        accuracy = {"rtol": settings.rtol, "atol": settings.atol, "max_steps": settings.limit}
        solution = neuralode.solve(
            field, y0, ts, args=params, gradient=gradient, **accuracy, **options
        )
        return solution.ys, solution.stats.steps + solution.stats.rejected

    return solver


def with_diffrax(method: Any, adjoint: Callable[..., Any], step_to_saves: bool = False) -> Solver:
    def solver(field: Any, params: Any, y0: Any, ts: Any, settings: Settings) -> Any:
        rtol, atol, limit, jumps = settings
        controller: Any = diffrax.PIDController(rtol, atol)
        if jumps is not None:
            controller = diffrax.ClipStepSizeController(controller, jump_ts=jumps)
        if step_to_saves:
            controller = diffrax.ClipStepSizeController(controller, step_ts=ts)
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            method(),
            ts[0],
            ts[-1],
            None,
            y0,
            params,
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=controller,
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


def with_odeint(field: Any, params: Any, y0: Any, ts: Any, settings: Settings) -> Any:
    tolerances = {"rtol": settings.rtol, "atol": settings.atol}
    return odeint(lambda y, t, p: field(t, y, p), y0, ts, params, **tolerances), 0


OURS = Contender("neuralode", "ours", ours("adjoint"))
OUR_BACKSOLVE = Contender("neuralode backsolve", "our backsolve", ours("backsolve"))
OUR_BACKPROP = Contender(
    "neuralode backprop", "our backprop", ours("backprop"), fitted=True, limit=4096
)
ODEINT = Contender("jax odeint", "adjoint ODE", with_odeint, fixed_rtol=True)
DIFFRAX = []
for method in (diffrax.Tsit5, diffrax.Dopri5):
    label, backprop = f"diffrax {method.__name__}", with_diffrax(method, checkpointed)
    DIFFRAX += [
        Contender(f"{label} tuned", "backprop", backprop, fitted=True),
        Contender(label, "backprop", backprop),
        Contender(f"{label} backsolve", "adjoint ODE", with_diffrax(method, backsolve)),
        Contender(f"{label} seminorm", "adjoint ODE", with_diffrax(method, seminorm)),
    ]
# With diffrax's own number of checkpoints, about the root of the step limit, and not one a step.
LEAN = Contender(
    "diffrax Tsit5 lean",
    "backprop",
    with_diffrax(diffrax.Tsit5, lambda *_: diffrax.RecursiveCheckpointAdjoint()),
    fitted=True,
    like=DIFFRAX[0].name,
)
# Our tiles use every core, so diffrax gets them too.
SPLIT = [replace(x, name=f"{x.name} split", split=True) for x in DIFFRAX if x.fitted]
