"""The settings of a fit. `fit` takes them as keywords, and a config as tables.

`None` means "choose from the data and the model". This module must not import JAX.
"""

import datetime
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from neuralode.training.validation import (
    AnyCase,
    Integer,
    Names,
    Number,
    Positive,
    Section,
)

MAX_STEPS = 10_000_000
MAX_WIDTH = 8192
MAX_DEPTH = 64
MAX_HIDDEN = 4096

Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
Precision = Annotated[Literal["float32", "float64"], AnyCase]


def _optimiser_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = value.strip().lower().replace("-", "_").replace(" ", "_")
    return {"l_bfgs": "lbfgs", "gd": "sgd", "gradient_descent": "sgd"}.get(name, name)


class ModelSettings(Section):
    """What is fitted, apart from the user's own field."""

    params: dict[str, Number | list[Number]] = Field(default_factory=dict)
    positive: bool | Names = False
    constants: dict[str, Number | list[Number]] = Field(default_factory=dict)
    arguments: dict[str, Any] = Field(default_factory=dict)

    neural: bool | None = None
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


class Tolerances(Section):
    rtol: Positive | None = None
    atol: Positive | None = None
    dt: Positive | None = None
    dtmax: Positive | None = None
    max_steps: Annotated[Integer, Field(ge=1, lt=2**31)] | None = None


class LoopSettings(Section):
    """How any objective is minimised."""

    steps: Annotated[Integer, Field(ge=0, le=MAX_STEPS)] = 1000
    optimiser: (
        Annotated[
            Literal["adam", "adamw", "sgd", "momentum", "rmsprop", "lbfgs", "least_squares"],
            BeforeValidator(_optimiser_name),
        ]
        | None
    ) = Field(default=None, validation_alias=AliasChoices("optimiser", "optimizer"))
    learning_rate: Positive = 0.01
    schedule: Annotated[Literal["cosine", "constant"], AnyCase] = "cosine"
    momentum: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[Number, Field(ge=0)] = 1e-4
    clip: Annotated[Number, Field(ge=0)] = 1.0
    devices: Annotated[Integer, Field(ge=1, le=4096)] | None = None


class TrainSettings(LoopSettings):
    """How time series are shown to the optimiser."""

    batch_size: Annotated[Integer, Field(ge=1)] | None = None
    segment: Annotated[Integer, Field(ge=0)] | None = None
    shooting_share: Annotated[Number, Field(gt=0, le=1)] | None = None
    grow_horizon: bool | None = None
    weight_penalty: Annotated[Number, Field(ge=0)] = 0.0
    loss: Annotated[Literal["scaled", "raw"], AnyCase] | None = None


class FitSettings(ModelSettings, HoldoutSettings, Tolerances, TrainSettings):
    seed: Seed = 0
    precision: Precision | None = None
    solver: str = "tsit5"
    gradient: str = "adjoint"


def solve_options(tolerances: Tolerances, solver: str, gradient: str) -> dict[str, Any]:
    """The keywords for `solve`, leaving out those that were not set."""
    given = tolerances.model_dump(include=set(Tolerances.model_fields), exclude_none=True)
    return {"solver": solver, "gradient": gradient, **given}
