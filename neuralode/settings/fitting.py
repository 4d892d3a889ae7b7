"""The settings of a fit. `fit` takes them as keywords, and a config as tables.

`None` means "choose from the data and the model".
"""

import datetime
import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from neuralode.settings.training import (
    LoopSettings,
    MethodName,
    Precision,
    Seed,
    SolverName,
    Tolerances,
)
from neuralode.settings.validation import AnyCase, Integer, Names, Number, Positive, Section

MAX_WIDTH = 8192
MAX_DEPTH = 64
MAX_HIDDEN = 4096
MAX_STARTS = 10_000


def _none_if_endless(limit: object) -> object:
    """JSON has no infinity."""
    return None if limit in (math.inf, -math.inf) else limit


Limit = Annotated[Number | None, BeforeValidator(_none_if_endless)]
ErrorModel = Annotated[Literal["additive", "proportional", "combined", "log"], AnyCase]


class ModelSettings(Section):
    """What is fitted, apart from the user's own field."""

    params: dict[str, Number | list[Number]] = Field(default_factory=dict)
    positive: bool | Names = False
    constants: dict[str, Number | list[Number]] = Field(default_factory=dict)
    arguments: dict[str, Any] = Field(default_factory=dict)
    bounds: dict[str, tuple[Limit, Limit]] = Field(default_factory=dict)
    per_series: Names | None = None
    dose_into: dict[str, str] | str | None = None
    errors: ErrorModel | dict[str, ErrorModel] | None = None

    neural: bool | None = None
    neural_into: Names | None = None
    neural_sees: Names | None = None
    width: Annotated[Integer, Field(ge=1, le=MAX_WIDTH)] = 64
    depth: Annotated[Integer, Field(ge=0, le=MAX_DEPTH)] = 2
    activation: Annotated[
        Literal["tanh", "softplus", "silu", "gelu", "elu", "relu", "sigmoid"], AnyCase
    ] = "tanh"
    time_dependent: bool = False
    time_scale: Positive | None = None

    states: Names | None = None
    hidden: Annotated[Integer, Field(ge=0, le=MAX_HIDDEN)] | None = None
    initial: dict[str, Number | str] = Field(default_factory=dict)
    learn_initial: bool | Names | None = None
    start: Number | datetime.datetime | None = None
    interpolation: Annotated[Literal["held", "linear", "cubic"], AnyCase] = "held"


class HoldoutSettings(Section):
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    holdout_by: Annotated[Literal["time", "series"], AnyCase] | None = None


class TrainSettings(LoopSettings):
    """How time series are shown to the optimiser."""

    batch_size: Annotated[Integer, Field(ge=1)] | None = None
    segment: Annotated[Integer, Field(ge=0)] | None = None
    shooting_share: Annotated[Number, Field(gt=0, le=1)] | None = None
    grow_horizon: bool | None = None
    starts: Annotated[Integer, Field(ge=1, le=MAX_STARTS)] | None = None
    weight_penalty: Annotated[Number, Field(ge=0)] = 0.0
    loss: Annotated[Literal["scaled", "raw"], AnyCase] | None = None


class FitSettings(ModelSettings, HoldoutSettings, Tolerances, TrainSettings):
    seed: Seed = 0
    precision: Precision | None = None
    solver: SolverName = "tsit5"
    gradient: MethodName = "adjoint"
