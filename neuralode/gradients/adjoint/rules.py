"""The coefficients of one step of the adjoint ODE, derived from the forward tableau."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Legendre

from neuralode.core.order_conditions import bernstein
from neuralode.core.tableau import Tableau


class Rule(NamedTuple):
    """A Runge-Kutta step backwards. Stages are listed in the order in which they are computed."""

    sources: np.ndarray  # sources @ points_bar is the costate that acts on each stage directly
    a: np.ndarray
    b: np.ndarray

    @property
    def degree(self) -> int:
        """Of the Bezier curve through which saves enter the step."""
        return self.sources.shape[1] - 1


def discrete_rule(tableau: Tableau) -> Rule:
    """The transposed tableau, which gives the exact derivative of a forward step."""
    return Rule(tableau.dense.T[::-1], tableau.a.T[::-1, ::-1], np.ones(len(tableau.a)))


@functools.cache
def continuous_rule(tableau: Tableau) -> Rule:
    """The tableau itself, applied to the adjoint ODE.

    A save at `theta` drives the costate over the part of the step before it. That box is replaced
    by its Legendre series, so the step sees a smooth equation. Half the method's order balances
    the terms left out against the error of integrating those kept.
    """
    modes = [Legendre.basis(m, (0, 1)) for m in range((tableau.order + 1) // 2)]
    theta = np.linspace(0, 1, len(modes) + 1)
    box_at_stages = sum(
        (2 * m + 1) * np.outer(mode.integ(lbnd=0)(theta), mode(1 - tableau.c))
        for m, mode in enumerate(modes)
    )
    sources = np.linalg.solve(np.stack(bernstein(theta, len(modes)), axis=1), box_at_stages)
    return Rule(sources.T.round(14), tableau.a, tableau.b)
