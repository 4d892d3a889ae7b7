"""Small mechanistic models, stiff and not, against diffrax and the natively compiled diffsol-jax.

All run in float64, at the loosest tolerance that gives the gradient to 1e-6.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from benchmarks import contenders, measure, speed
from benchmarks.contenders import DIFFRAX, OUR_BACKPROP, OURS, Contender
from benchmarks.race import Entrant, Referee
from benchmarks.workloads import Workload, loss


@dataclass(frozen=True)
class Mechanism:
    """Each state is in units that make it about one, and each parameter is a logarithm."""

    slopes: Callable[..., tuple]  # (t, y, p) -> one number a state, as diffsol-jax needs
    rates: list[float]
    y0: Any  # one start, or a row for each subject
    ts: Any
    stiff: bool = False

    def field(self, t: Any, y: Array, logs: Array) -> Array:
        return jnp.stack(self.slopes(t, y, jnp.exp(logs)))

    @property
    def workload(self) -> Workload:
        return Workload(self.field, np.log(self.rates), np.atleast_2d(self.y0), np.array(self.ts))


def oral_dose(t: Any, y: Array, p: Array) -> tuple:
    return -p[0] * y[0], p[1] * (p[0] * y[0] / p[2] - y[1])


def lotka_volterra(t: Any, y: Array, p: Array) -> tuple:
    return y[0] * (p[0] - p[1] * y[1]), y[1] * (p[2] * y[0] - p[3])


def seir(t: Any, y: Array, p: Array) -> tuple:
    infections = p[0] * y[0] * y[2]
    return -infections, infections - p[1] * y[1], p[1] * y[1] - p[2] * y[2], p[2] * y[2]


def fitzhugh_nagumo(t: Any, y: Array, p: Array) -> tuple:
    return p[2] * (y[0] - y[0] * y[0] * y[0] / 3 + y[1]), (p[0] - y[0] - p[1] * y[1]) / p[2]


def robertson(t: Any, y: Array, p: Array) -> tuple:
    trace = y[1] / 3e4
    slow, fast, back = p[0] * y[0], p[1] * trace * trace, p[2] * trace * y[2]
    return back - slow, 3e4 * (slow - back - fast), fast


def van_der_pol(t: Any, y: Array, p: Array) -> tuple:
    return y[1], p[0] * (1 - y[0] * y[0]) * y[1] - p[1] * y[0]


def hires(t: Any, y: Array, p: Array) -> tuple:
    """Schaefer's model of a plant's response to light, with four of its rates free."""
    binding = p[2] * y[5] * y[7] - p[3] * y[6]
    return (
        -p[0] * y[0] + p[1] * y[1] + 8.32 * y[2] + 0.0007,
        p[0] * y[0] - 8.75 * y[1],
        -10.03 * y[2] + p[1] * y[3] + 0.035 * y[4],
        8.32 * y[1] + p[0] * y[2] - 1.12 * y[3],
        -1.745 * y[4] + p[1] * (y[5] + y[6]),
        -p[2] * y[5] * y[7] + 0.69 * (y[3] + y[6]) + p[0] * y[4] - p[1] * y[5],
        binding,
        -binding,
    )


DOSES, HOURS = np.c_[np.linspace(3, 6, 12), np.zeros(12)], np.linspace(0, 24, 25)
MECHANISMS = {
    "oral dose": Mechanism(oral_dose, [1.5, 0.08, 0.04], DOSES[0], HOURS),
    "12 oral doses": Mechanism(oral_dose, [1.5, 0.08, 0.04], DOSES, HOURS),
    "Lotka-Volterra": Mechanism(lotka_volterra, [1.5, 1, 1, 3], [1, 1], np.linspace(0, 10, 21)),
    "SEIR": Mechanism(seir, [0.9, 0.3, 0.2], [0.99, 0, 0.01, 0], np.linspace(0, 60, 61)),
    "FitzHugh-Nagumo": Mechanism(fitzhugh_nagumo, [0.2, 0.2, 3], [-1, 1], np.linspace(0, 20, 41)),
    "Robertson": Mechanism(robertson, [0.04, 3e7, 1e4], [1, 0, 0], [0, 0.4, 4, 40, 400, 4e3], True),
    "van der Pol": Mechanism(van_der_pol, [100, 1], [2, 0], np.linspace(0, 150, 11), True),
    "HIRES": Mechanism(
        hires, [1.71, 0.43, 280, 1.81], [1, 0, 0, 0, 0, 0, 0, 0.0057], [0, 1, 5, 20, 80, 320], True
    ),
}


def _with_diffsol(model: Mechanism, work: Workload, method: str) -> Entrant:
    """Its start is part of its compiled code, so each subject has a problem of its own."""
    import diffsol_jax

    @functools.cache
    def problems() -> list[Any]:
        return [diffsol_jax.ODEProblem(model.slopes, y0, jnp.exp(work.params)) for y0 in work.y0]

    @functools.cache
    def program(rtol: float) -> measure.Compiled:
        def total(logs: Array) -> Array:
            options = {"ode_solver": method, "rtol": rtol, "atol": rtol / 100}
            return loss(jnp.stack([x.solve(jnp.exp(logs), work.ts, **options)[1] for x in built]))

        built = problems()
        return measure.compiled(lambda logs: (jax.grad(total)(logs), 0), work.params)

    return Entrant(f"diffsol {method}", "diffsol", lambda rtol, steps: program(rtol))


def _contenders(stiff: bool) -> list[Contender]:
    if not stiff:
        return [OURS, OUR_BACKPROP, *(x for x in DIFFRAX if x.family == "backprop")]
    implicit = [
        Contender(f"diffrax Kvaerno5{label}", "backprop", solver, fitted=True, fixed_rtol=True)
        for label, solver in (
            ("", contenders.with_diffrax(diffrax.Kvaerno5, contenders.checkpointed)),
            (" step_ts", contenders.with_diffrax(diffrax.Kvaerno5, contenders.checkpointed, True)),
        )
    ]
    return [Contender(OURS.name, "ours", contenders.ours("adjoint", solver="kvaerno5")), *implicit]


def mechanism_rows(referee: Referee, quick: bool) -> Iterator[dict[str, Any]]:
    for name, model in list(MECHANISMS.items())[: 1 if quick else None]:
        print(f"mechanisms: {name}", flush=True)
        with jax.enable_x64(True):
            work = model.workload.astype(np.float64)
            mode, runners = work.modes[-1], _contenders(model.stiff)
            right = speed.reference(referee, name, runners[0], work, mode, "gradient")
            has_diffsol = importlib.util.find_spec("diffsol_jax") is not None
            if model.stiff and has_diffsol and not referee.all_peers:
                del runners[1:]  # implicit diffrax is far behind, and compiles for each tolerance
            entrants = speed.entrants(runners, work, mode, "gradient")
            if has_diffsol:
                methods = ["bdf", "esdirk34"] if model.stiff else ["tsit45", "bdf"]
                entrants += [_with_diffsol(model, work, method) for method in methods]
            rows = referee.race(name, entrants, right, measure.TARGETS["float64"])
        kind = "stiff" if model.stiff else "non-stiff"
        yield from ({"workload": name, "mode": kind, "precision": "float64"} | x for x in rows)
