"""A linear-quadratic control problem, whose optimum the Riccati equation gives."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy.linalg import expm

import neuralode
from experiments.configuration.schema import Config
from experiments.tasks import Task
from neuralode.training import Objective

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SPAN, KNOTS, EFFORT = 5.0, 21, 0.5
START = (1.0, 0.0)


def steer(values: Array) -> neuralode.Input:
    return neuralode.Input(np.linspace(0, SPAN, KNOTS), values, "cubic")


def total_cost(values: Array, example: Any, key: Any, **options: Any) -> Array:
    """Bring a unit mass to rest at zero, paying for position, speed and force."""
    force = steer(values)
    solution = neuralode.solve(
        lambda t, y: jnp.array([y[1], force(t)]),
        jnp.array(START),
        [0, SPAN],
        cost=lambda t, y: y @ y + EFFORT * force(t) ** 2,
        **options,
    )
    assert solution.cost is not None
    return solution.cost


def riccati_optimum(ts: np.ndarray) -> tuple[float, np.ndarray]:
    """The least cost and the best force at `ts`, from the flow of state and costate."""
    drift, push = np.array([[0, 1], [0, 0]]), np.diag([0, 1 / EFFORT])
    hamiltonian = np.block([[drift, -push], [-np.eye(2), -drift.T]])
    flow = expm(SPAN * hamiltonian)
    costate = -np.linalg.solve(flow[2:, 2:], flow[2:, :2] @ START)  # so that it ends at zero
    forces = [-(expm(t * hamiltonian) @ np.r_[START, costate])[3] / EFFORT for t in ts]
    return float(costate @ START), np.array(forces)


class OptimalControl(Task):
    def __init__(self, config: Config) -> None:
        super().__init__(Objective(np.zeros(KNOTS), total_cost))

    def evaluate(self, params: PyTree, options: Mapping[str, Any]) -> dict[str, Any]:
        scores, (optimum, _) = super().evaluate(params, options), riccati_optimum(np.zeros(0))
        return scores | {
            "parameters": {"cost over the Riccati optimum": scores["train_loss"] / optimum}
        }

    def figures(self, params: Mapping[str, PyTree]) -> dict[str, "Figure"]:
        from matplotlib.figure import Figure

        figure, ts = Figure(figsize=(6, 4), layout="constrained"), np.linspace(0, SPAN, 200)
        axes = figure.subplots()
        axes.plot(ts, riccati_optimum(ts)[1], color="0.8", linewidth=6, label="Riccati")
        for method, values in params.items():
            axes.plot(ts, jax.vmap(steer(values))(ts), label=method)
        axes.set(xlabel="time", ylabel="force")
        axes.legend()
        return {"control": figure}
