"""Settings that were left open, chosen from the data and the model."""

from typing import Any

import jax

from neuralode.data import Dataset
from neuralode.fitting.model.scaling import pace
from neuralode.fitting.model.states import States
from neuralode.fitting.windows import segments
from neuralode.settings.fitting import FitSettings
from neuralode.settings.training import FULL_BATCH
from neuralode.settings.validation import SettingsError

SMALL_MODEL = 50  # parameters; above this, Adam
LEAST_SQUARES_UNKNOWNS = 300  # parameters and starting states; above this, L-BFGS
BATCH_SIZE = 64
# In segments. Over many more, a slight change of frequency swamps the rest of the gradient.
LONGEST_WHOLE_SERIES = 100
MAX_FULL_BATCH_PADDING = 20_000_000  # rows


def settle(settings: FitSettings, data: Dataset, states: States, field_size: int) -> FitSettings:
    """Fills in every `None` that matters. `field_size` counts the user's own parameters."""
    small = not settings.neural and field_size <= SMALL_MODEL
    all_observed = len(states.observed) == len(states.names)

    segment = settings.segment
    if segment is None:
        # About a third of a cycle: too short to slip a whole cycle against the data.
        segment = max(3, 2 * pace(data)[1]) if all_observed else 0
    if segment >= data.lengths.max() - 1:
        segment = 0
    very_long = data.lengths.max() > LONGEST_WHOLE_SERIES * segment
    joins = len(segments(data, segment).series) - len(data) if segment else 0
    unknowns = field_size + len(data) * len(states.learned) + joins * len(states.names)
    too_ragged = len(data) * data.lengths.max() > 10 * len(data.row_ts) + MAX_FULL_BATCH_PADDING

    optimiser = settings.optimiser
    if optimiser is None and (not small or too_ragged or settings.batch_size):
        optimiser = "adam"
    elif optimiser is None:
        has_jacobian = settings.gradient in ("adjoint", "forward", "backprop")
        fits = unknowns <= LEAST_SQUARES_UNKNOWNS and unknowns * data.row_ys.size < 20_000_000
        optimiser = "least_squares" if fits and has_jacobian else "lbfgs"
    full_batch = optimiser in FULL_BATCH
    if full_batch and (too_ragged or (settings.batch_size or len(data)) < len(data)):
        problem = "these are too uneven in length" if too_ragged else "batch_size is set"
        raise SettingsError(f"{optimiser} needs all series at once, but {problem}; use adam")

    precision = settings.precision or (
        "float64" if full_batch or jax.enable_x64.value else "float32"
    )
    chosen: dict[str, Any] = {
        "grow_horizon": not small,
        "shooting_share": 1.0 if not small and very_long else 0.5,
        "loss": "scaled" if settings.neural else "raw",
    }
    # The solver's error must be small beside a good fit's residuals. Full-batch optimisers also
    # compare losses, which it must not blur.
    chosen["rtol"] = 1e-4 if not full_batch else 1e-8 if precision == "float64" else 1e-5
    chosen["atol"] = (settings.rtol or chosen["rtol"]) / 100
    chosen = {name: value for name, value in chosen.items() if getattr(settings, name) is None}
    batch_size = None if full_batch else settings.batch_size or BATCH_SIZE
    return settings.model_copy(
        update=chosen
        | {"segment": segment, "optimiser": optimiser, "precision": precision}
        | {"batch_size": batch_size}
    )
