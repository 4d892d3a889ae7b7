"""How measurements scatter about the model: its likelihood, written as a sum of squares."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Array

from neuralode.data import Dataset
from neuralode.fitting.model.scaling import Values
from neuralode.settings.fitting import ModelSettings
from neuralode.settings.validation import SettingsError, find_name

# In units of a column's spread.
FIRST_LEVEL = 0.1
LEAST_NOISE = 1e-6  # or the likelihood of exact data would have no maximum
LEAST_POSITIVE = 1e-12  # what a prediction below it counts as, on a log scale


@dataclass(frozen=True)
class ErrorModel:
    """Each column has a constant noise level, one relative to the prediction, or both.

    Their coordinates are an array of shape (2, columns). Values are in units of their column.
    """

    kinds: tuple[str, ...]

    @classmethod
    def describe(cls, data: Dataset, settings: ModelSettings) -> "ErrorModel | None":
        """None if plain least squares will do."""
        errors = settings.errors
        if errors is None and np.isnan(data.row_limits).all():
            return None
        kinds = [errors if isinstance(errors, str) else "additive"] * len(data.names)
        for name, kind in errors.items() if isinstance(errors, dict) else ():
            kinds[find_name(name, data.names, "a measured column")] = kind
        lowest = np.fmin(data.row_ys, data.row_limits)
        for row, column in np.argwhere((lowest <= 0) & np.equal(kinds, "log")):
            raise SettingsError(
                f"log errors need values above 0, but {data.names[column]!r} is "
                f"{lowest[row, column]:g} in series {data.ids[data.row_series[row]]!r} at "
                f"t = {data.row_ts[row]:g}; write it as <limit, or use errors='combined'"
            )
        return cls(tuple(kinds))

    @property
    def logarithmic(self) -> np.ndarray:
        return np.equal(self.kinds, "log")

    @property
    def used(self) -> np.ndarray:
        relative = np.isin(self.kinds, ["proportional", "combined"])
        return np.stack([np.not_equal(self.kinds, "proportional"), relative])

    def levels(self, coordinates: Values) -> Values:
        return FIRST_LEVEL * self.used * coordinates.__array_namespace__().exp(coordinates)

    def spread(self, coordinates: Values, predicted: Values) -> Values:
        """The standard deviation of a measurement, or of its logarithm."""
        constant, relative = self.levels(coordinates)
        return (LEAST_NOISE**2 + constant**2 + (relative * predicted) ** 2) ** 0.5

    def residuals(
        self, coordinates: Array, predicted: Array, measured: Values, censored: Values
    ) -> Array:
        """(3, rows, columns), whose squares add up to minus twice the log-likelihood.

        A `censored` value counts by the chance of falling below its limit (Beal 2001, method M3).
        """
        impossible = (predicted == 0) & (measured != 0) & ~censored
        impossible &= np.isin(self.kinds, ["proportional", "log"])
        spread = jnp.asarray(self.spread(coordinates, predicted))
        predicted, measured = (
            jnp.where(self.logarithmic, jnp.log(jnp.maximum(values, LEAST_POSITIVE)), values)
            for values in (predicted, measured)
        )
        miss = (predicted - measured) / spread
        below = jnp.sqrt(1e-12 - 2 * log_ndtr(-miss))
        log_spread = jnp.log(spread / LEAST_NOISE)
        # The last part is zero. Its derivative completes the Gauss-Newton matrix to Fisher's.
        parts = [jnp.sqrt(1 + 2 * log_spread), log_spread - jax.lax.stop_gradient(log_spread)]
        first = jnp.where(impossible, jnp.nan, jnp.where(censored, below, miss))
        return jnp.stack([first, *(part * ~censored for part in parts)])
