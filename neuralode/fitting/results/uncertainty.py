"""How well the data determine the unknowns: their covariance, from the Jacobian at the fit."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from scipy import sparse, special

from neuralode.fitting.objective import emphasis, whole_series
from neuralode.fitting.results.prediction import Predictor
from neuralode.fitting.study import Study
from neuralode.settings.training import solve_options
from neuralode.training.jacobian import flatten, linearise, unflatten
from neuralode.training.objective import Objective

MOST_UNKNOWNS = 3000
MOST_ENTRIES = 50_000_000
FLAT = 1e-12  # a curvature below this share of the largest is rounding
FLAT_SHARE = 1e-6  # of an unknown's length, in the flat directions, that leaves it undetermined
LEAST_FREEDOM = 2  # a column with fewer degrees of freedom takes the pooled noise level
# A positive parameter that the data leave free cannot move the others without end, as it would in
# the linear picture, since it cannot pass zero. Its logarithm counts as known to within this.
WIDEST_LOG = 10.0
# Bands come from differences, in the optimiser's units.
NUDGE = 0.02
FURTHEST = 20.0  # beyond this, a nearly flat direction would only magnify the solver's error


class Uncertainty(NamedTuple):
    axes: np.ndarray  # (unknowns, rank): `axes @ axes.T` is the covariance
    errors: np.ndarray  # (unknowns,), infinite where the data say nothing
    freedom: float  # measurements less unknowns
    spread: Callable[[np.ndarray], np.ndarray]  # of measurements about these predictions
    levels: np.ndarray  # (2, columns): the constant and the relative noise level

    def quantile(self, level: float) -> float:
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}")
        return float(special.stdtrit(self.freedom, (1 + level) / 2))


def why_no_uncertainty(study: Study, params: PyTree) -> str | None:
    if study.settings.neural:
        return "a network can stand in for any parameter"
    if study.settings.segment and study.settings.shooting_share == 1 and not study.errors:
        return "it was made to segments alone"
    unknowns = len(flatten(params)) - params["joins"].size
    cells = len(study.fitted) * study.fitted.lengths.max() * len(study.data.names)
    if unknowns > MOST_UNKNOWNS or unknowns * cells > MOST_ENTRIES:
        return f"{unknowns:,} unknowns and {cells:,} values are too many"
    return None


def estimate(study: Study, objective: Objective, params: PyTree) -> Uncertainty:
    batch, x = whole_series(study), flatten(params)
    options = solve_options(study.settings, study.settings.solver, "adjoint")
    real = np.asarray(batch.weights) > 0

    def at(x: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        with study.precision():
            residuals, jacobian = linearise(objective, x, batch, options)
        return residuals * real.sum() ** 0.5, jacobian * real.sum() ** 0.5

    def stiffening(move: np.ndarray) -> float:
        """The loss's true curvature along `move`, over that of the linear picture."""
        ahead, behind = (r @ (slopes @ move) for r, slopes in map(at, (x + move, x - move)))
        return float((ahead - behind) / 2 / np.sum((jacobian @ move) ** 2))

    residuals, jacobian = at(x)
    lengths = np.sqrt(jacobian.power(2).sum(axis=0))
    live = np.flatnonzero(lengths > 0)
    normalised = jacobian[:, live] @ sparse.diags_array(1 / lengths[live])
    curvatures, directions = np.linalg.eigh((normalised.T @ normalised).toarray())
    curved = curvatures > FLAT * curvatures.max(initial=0)
    whitening = directions[:, curved] / np.sqrt(curvatures[curved])

    unit, errors = study.model.columns.unit, study.errors
    freedom = real.sum() - curved.sum() + (errors.used.sum() if errors else 0)
    inflation = np.sqrt(real.sum() / freedom) if freedom > 0 else np.nan
    if errors:  # the most likely noise levels are too small, by what the fit has absorbed
        factor = inflation * np.eye(curved.sum())
        sizes = inflation * np.where(errors.logarithmic, 1, unit)
        levels = np.asarray(errors.levels(params["noise"])) * [sizes, 0 * sizes + inflation]

        def spread(predicted: np.ndarray) -> np.ndarray:
            return sizes * np.asarray(errors.spread(params["noise"], predicted / unit))
    else:
        basis = normalised @ whitening
        noise = _column_noise(residuals, basis, real, freedom)
        factor = np.transpose(np.linalg.qr(basis * np.resize(noise, len(basis))[:, None], "r"))
        levels = np.stack([noise * unit / emphasis(study), 0 * unit])

        def spread(predicted: np.ndarray) -> np.ndarray:
            return np.broadcast_to(levels[0], predicted.shape)

    axes = np.zeros((len(x), curved.sum()))
    axes[live] = whitening @ factor / lengths[live, None]
    determined = np.zeros(len(x), bool)
    determined[live] = (directions[:, ~curved] ** 2).sum(axis=1) < FLAT_SHARE
    axes, standard = _within_reason(axes, _logarithmic(study, params), stiffening)
    standard = np.where(determined & (freedom > 0), standard, np.inf)
    return Uncertainty(axes, standard, max(freedom, 1), spread, levels)


def _logarithmic(study: Study, params: PyTree) -> np.ndarray:
    places = unflatten(np.arange(len(flatten(params))), params)
    named = study.weights(places, places["own"]).named
    positive = [np.ravel(named[name]) for name in sorted(study.model.parameters.positive)]
    return np.concatenate([[], *positive]).astype(int)


def _within_reason(
    axes: np.ndarray, logarithmic: np.ndarray, stiffening: Callable[[np.ndarray], float]
) -> tuple[np.ndarray, np.ndarray]:
    """The axes and the standard errors, shortened where the linear picture goes too far.

    It also does so at a fold, as where two rates could swap roles and happen to be equal.
    """
    before = np.linalg.norm(axes, axis=1)
    if not len(wide := logarithmic[before[logarithmic] > 1]):
        return axes, before
    _, sizes, turns = np.linalg.svd(axes[wide])
    axes = axes @ turns.T
    for number, size in enumerate(sizes[sizes > 1]):
        ratio = stiffening(axes[:, number] * NUDGE / size) if size < WIDEST_LOG else 1
        axes[:, number] /= np.sqrt(np.fmax(ratio, 1) + (size / WIDEST_LOG) ** 2)
    after = np.linalg.norm(axes, axis=1)
    free = wide[after[wide] > WIDEST_LOG / 2]
    after[free] = before[free]
    return axes, after


def _column_noise(
    residuals: np.ndarray, basis: np.ndarray, real: np.ndarray, freedom: float
) -> np.ndarray:
    """Each column's own scatter, since plain least squares does not make them equal."""
    squares = (residuals**2).reshape(real.shape).sum(axis=(0, 1))
    left = (real - (basis**2).sum(axis=1).reshape(real.shape)).sum(axis=(0, 1))
    pooled = squares.sum() / freedom if freedom > 0 else np.nan
    return np.sqrt(np.where(left >= LEAST_FREEDOM, squares / np.maximum(left, 1), pooled))


def neighbours(
    fit: Predictor, uncertainty: Uncertainty
) -> Iterator[tuple[Predictor, Predictor, float]]:
    """Pairs of models about the fit, whose differences times the factor add up to its variance.

    A new series also varies as the fitted ones do among themselves.
    """
    x = flatten(fit.params)
    for axis in np.nan_to_num(uncertainty.axes).T:
        if size := np.abs(axis / np.maximum(1, np.abs(x))).max():
            step = min(1, NUDGE / size) * axis
            ahead, behind = (
                Predictor(fit.study, unflatten(x + s, fit.params)) for s in (step, -step)
            )
            yield ahead, behind, max(1, min(size, FURTHEST) / NUDGE) / 2
    count = len(fit.study.fitted)
    rows = np.hstack(
        [leaf.reshape(count, leaf[0].size) for leaf in jax.tree.leaves(fit.individuals)]
    )
    if count > 1 and rows.size:
        _, sizes, axes = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
        for size, axis in zip(sizes * np.sqrt((1 + 1 / count) / (count - 1)), axes):
            ends = (flatten(fit.typical) + sign * NUDGE * axis for sign in (1, -1))
            ahead, behind = (
                Predictor(fit.study, fit.params, unflatten(e, fit.typical)) for e in ends
            )
            yield ahead, behind, size / NUDGE / 2
