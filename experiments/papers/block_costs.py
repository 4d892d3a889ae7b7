"""What an ODE block costs: evaluations against tolerance, and memory against depth."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from experiments.running.audits import Auditor
from neuralode.auditing import relative_error
from neuralode.models.block import Field, ODEBlock, ResidualBlock
from neuralode.training.compiling import jit_for_one_use

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BACKWARD_METHODS = ("adjoint", "backsolve")  # those with a backward solve of their own
REFERENCE_MARGIN = 100  # how much tighter than the tightest tolerance the reference is


def sweep_tolerances(
    auditor: Auditor, network: Any, states: Array, tolerances: Sequence[float]
) -> dict[str, Any]:
    """The block's error on `states`, and the mean evaluations of each pass of the loss."""

    def at(tolerance: float) -> dict[str, np.ndarray]:
        return dict.fromkeys(("rtol", "atol"), np.array(tolerance))  # arrays, to compile once

    reference = _outputs(network.block, states, at(min(tolerances) / REFERENCE_MARGIN))
    errors = [relative_error(_outputs(network.block, states, at(x)), reference) for x in tolerances]
    sweep: dict[str, Any] = {"tolerance": list(tolerances), "error": errors}
    for method in BACKWARD_METHODS:
        work = [auditor.count_work(network, at(x) | {"gradient": method}) for x in tolerances]
        sweep[method] = {
            phase: [found[f"{phase}_evaluations"] for found in work]
            for phase in ("forward", "backward")
        }
    return sweep


@jit_for_one_use
def _outputs(block: ODEBlock, states: Array, options: dict[str, Any]) -> Array:
    return jax.vmap(lambda state: block(state, **options))(states)


def plot_evaluations(trained: Mapping[str, Any], untrained: Mapping[str, Any]) -> "Figure":
    """After Figure 3 of Chen et al. 2018."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    error, passes, growth = figure.subplots(1, 3)
    forward = trained["adjoint"]["forward"]
    error.semilogy(forward, trained["error"], "o-")
    for tolerance, *point in zip(trained["tolerance"], forward, trained["error"]):
        error.annotate(f" {tolerance:g}", point, va="bottom")
    error.set(xlabel="forward evaluations", ylabel="relative error of the block's output")
    error.set(title="Error, by tolerance", xmargin=0.2, ymargin=0.1)

    for method in BACKWARD_METHODS:
        passes.plot(trained[method]["forward"], trained[method]["backward"], "o-", label=method)
    passes.axline((0, 0), slope=1, color="0.6", label="as many")
    passes.axline((0, 0), slope=0.5, color="0.6", linestyle="--", label="half, as in the paper")
    passes.set(xlabel="forward evaluations", ylabel="backward evaluations", xlim=0, ylim=0)
    passes.set(title="Backward against forward")
    passes.legend()

    for name, sweep in [("trained", trained), ("untrained", untrained)]:
        growth.semilogx(sweep["tolerance"], sweep["adjoint"]["forward"], "o-", label=name)
    growth.set(xlabel="tolerance", ylabel="forward evaluations", title="Effect of training", ylim=0)
    growth.legend()
    return figure


def gradient_bytes(block: Callable[..., Array], states: Array) -> int:
    """XLA's scratch memory for the block's gradient on a batch. Nothing is run."""

    def gradient(block: Any, states: Array) -> Any:
        return eqx.filter_grad(lambda block: jnp.sum(jax.vmap(block)(states) ** 2))(block)

    program = jit_for_one_use(gradient).lower(block, states).compile().compiled
    return program.memory_analysis().temp_size_in_bytes


def sweep_depths(field: Field, states: Array, depths: Sequence[int]) -> dict[str, list[int]]:
    """The bytes for one function, that of `depth` Euler steps, differentiated in several ways."""

    def block(method: str, depth: int) -> ODEBlock | ResidualBlock:
        if method == "residual network":
            return ResidualBlock(field, depth)
        return ODEBlock(field, solver="euler", dt=1 / depth, gradient=method, throw=False)

    return {
        method: [gradient_bytes(block(method, depth), states) for depth in depths]
        for method in (*BACKWARD_METHODS, "backprop", "residual network")
    }


def plot_memory(depths: Sequence[int], sweep: Mapping[str, list[int]]) -> "Figure":
    from neuralode.fitting.results.plotting import plot_curves

    curves = {method: (depths, np.divide(sizes, 1e6)) for method, sizes in sweep.items()}
    figure = plot_curves(curves, "layers, or Euler steps", "memory for one batch's gradient (MB)")
    figure.axes[0].set_xscale("log")
    return figure
