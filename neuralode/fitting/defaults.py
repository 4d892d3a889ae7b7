"""Settings that were left open, chosen from the data and the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from neuralode.data import Dataset
from neuralode.fitting.model.scaling import column_scale, pace
from neuralode.fitting.model.states import States
from neuralode.fitting.windows import segments
from neuralode.settings.fitting import FitSettings
from neuralode.settings.training import FULL_BATCH
from neuralode.settings.validation import SettingsError
from neuralode.storage.archive import read_archive
from neuralode.training.jacobian import MAX_UNKNOWNS

SMALL_MODEL = 50  # parameters; above this, Adam
LEAST_SQUARES_UNKNOWNS = 300  # parameters and starting states; above this, L-BFGS
BATCH_SIZE = 64
# In segments. Over many more, a slight change of frequency swamps the rest of the gradient.
LONGEST_WHOLE_SERIES = 100
MAX_FULL_BATCH_PADDING = 20_000_000  # rows
# Beyond this ratio of the columns' spreads, plain least squares would all but ignore the smallest.
MOST_UNEQUAL_COLUMNS = 100


def settle(
    settings: FitSettings,
    data: Dataset,
    states: States,
    shared: int,
    own: int,
    likelihood: bool,
    bare: bool,
) -> FitSettings:
    """Fills in every `None` that matters.

    `shared` counts the user's own parameters, and `own` those that each series has to itself.
    `bare` says that a network is the whole model.
    """
    small = not settings.neural and shared + own <= SMALL_MODEL
    searches = bool(settings.bounds or settings.starts or own or likelihood)
    too_ragged = len(data) * data.lengths.max() > 10 * len(data.row_ts) + MAX_FULL_BATCH_PADDING

    def choose_optimiser(segment: int) -> str:
        if settings.optimiser:
            return settings.optimiser
        if not small or too_ragged or settings.batch_size:
            return "adam"
        joins = len(segments(data, segment).series) - len(data) if segment else 0
        unknowns = shared + len(data) * (own + len(states.learned)) + joins * len(states.names)
        fits = unknowns <= LEAST_SQUARES_UNKNOWNS and unknowns * data.row_ys.size < 20_000_000
        fits |= searches and unknowns <= MAX_UNKNOWNS
        has_jacobian = settings.gradient in ("adjoint", "forward", "backprop")
        return "least_squares" if fits and has_jacobian else "adam" if settings.bounds else "lbfgs"

    segment = settings.segment
    if segment is None:
        # About a third of a cycle: too short to slip a whole cycle against the data.
        segment = max(3, 2 * pace(data)[1]) if len(states.observed) else 0
        by_least_squares = small and choose_optimiser(segment) == "least_squares"
        if len(states.observed) < len(states.names):
            segment *= by_least_squares or hidden_states_are_free(settings, data)
        if searches and small and choose_optimiser(0) == "least_squares":
            segment *= by_least_squares
    if segment >= data.lengths.max() - 1:
        segment = 0

    optimiser = choose_optimiser(segment)
    full_batch = optimiser in FULL_BATCH
    if full_batch and (too_ragged or (settings.batch_size or len(data)) < len(data)):
        problem = "these are too uneven in length" if too_ragged else "batch_size is set"
        raise SettingsError(f"{optimiser} needs all series at once, but {problem}; use adam")
    if settings.bounds and optimiser == "lbfgs":
        raise SettingsError("lbfgs takes no bounds; use least_squares or adam")
    if (settings.starts or 1) > 1 and not (optimiser == "least_squares" and settings.params):
        raise SettingsError("starts are drawn for params, and need the optimiser least_squares")

    precision = settings.precision or (
        "float64" if full_batch or jax.enable_x64.value else "float32"
    )
    very_long = data.lengths.max() > LONGEST_WHOLE_SERIES * segment
    units = column_scale(data).unit
    unequal = units.max() > MOST_UNEQUAL_COLUMNS * units.min()
    chosen: dict[str, Any] = {
        "grow_horizon": not small,
        "shooting_share": 1.0 if not small and very_long and not likelihood else 0.5,
        "loss": "scaled" if settings.neural or unequal or likelihood else "raw",
    }
    # The solver's error must be small beside a good fit's residuals. Full-batch optimisers also
    # compare losses, which it must not blur.
    chosen["rtol"] = 1e-4 if not full_batch else 1e-8 if precision == "float64" else 1e-5
    # A network works in scaled units, and its rates cancel to rounding there. A state of the user's
    # own that is not measured has no known scale, though.
    all_scaled = len(states.observed) + (settings.hidden or 0) == len(states.names)
    if bare or (settings.neural and all_scaled):
        chosen["atol"] = (settings.rtol or chosen["rtol"]) / 100
    batch_size = None if full_batch else settings.batch_size or BATCH_SIZE
    return with_defaults(settings, chosen).model_copy(
        update={"segment": segment, "optimiser": optimiser, "precision": precision}
        | {"batch_size": batch_size}
    )


def with_defaults(settings: FitSettings, defaults: Mapping[str, Any]) -> FitSettings:
    left_open = {name: x for name, x in defaults.items() if getattr(settings, name) is None}
    return settings.model_copy(update=left_open)


def as_begun(settings: FitSettings, checkpoint: Path | None) -> FitSettings:
    """A run that 0.2.0 began goes on with the defaults of that release."""
    if checkpoint is None or not checkpoint.exists():
        return settings
    problem = read_archive(checkpoint, "checkpoint")[0]["identity"]["problem"]
    begun = problem.get("settings", {}) if isinstance(problem, dict) else {}
    if not begun or "bounds" in begun:
        return settings
    changed = ("segment", "shooting_share", "loss", "atol")
    return with_defaults(settings, {name: begun[name] for name in changed})


def hidden_states_are_free(settings: FitSettings, data: Dataset) -> bool:
    """Whether they mean whatever the network makes of them, and nothing from outside moves them."""
    return bool(settings.hidden and settings.neural and not (data.input_names or data.dose_names))
