"""torchdiffeq and torchode on the plain network workloads, where they are installed."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import torchdiffeq

from benchmarks import measure
from benchmarks.race import Entrant
from benchmarks.workloads import Workload, mlp


class Network(torch.nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.arrays = torch.nn.ParameterList(map(tensor, jax.tree.leaves(work.params)))

    def forward(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        arrays = list(self.arrays)
        for weight, bias in zip(arrays[:-2:2], arrays[1:-2:2]):
            y = torch.tanh(y @ weight + bias)
        return y @ arrays[-2] + arrays[-1]


def tensor(array: Any) -> torch.Tensor:
    return torch.tensor(np.array(array), device="cuda" if jax.default_backend() == "gpu" else "cpu")


def with_torchode(
    field: Network, y0: torch.Tensor, ts: torch.Tensor, rtol: float, atol: float
) -> Any:
    import torchode

    term = torchode.ODETerm(field)
    controller = torchode.IntegralController(atol, rtol, term=term)
    solver = torchode.AutoDiffAdjoint(torchode.Tsit5(term), controller).to(y0.device)
    return solver.solve(torchode.InitialValueProblem(y0, t_eval=ts.expand(len(y0), -1))).ys


def torch_entrants(work: Workload, mode: str) -> list[Entrant]:
    if work.field is not mlp:
        return []
    solvers: dict[tuple[str, str], Callable[..., Any]] = {}
    if mode == "shared":
        solvers["torchdiffeq", "torch backprop"] = torchdiffeq.odeint
        solvers["torchdiffeq seminorm", "adjoint ODE"] = lambda *problem, **tolerances: (
            torchdiffeq.odeint_adjoint(*problem, **tolerances, adjoint_options={"norm": "seminorm"})
        )
    elif importlib.util.find_spec("torchode"):
        solvers["torchode", "torch backprop"] = with_torchode
    field, y0, ts = Network(work), tensor(work.y0), tensor(work.ts)

    def entry(names: tuple[str, str], solver: Callable[..., Any]) -> Entrant:
        def run(rtol: float) -> tuple[list[np.ndarray], int]:
            loss = solver(field, y0, ts, rtol=rtol, atol=rtol / 100).square().mean()
            return [x.cpu().numpy() for x in torch.autograd.grad(loss, list(field.arrays))], 0

        return Entrant(*names, lambda rtol, steps: measure.Compiled(run, (rtol,)))

    return [entry(*item) for item in solvers.items()]
