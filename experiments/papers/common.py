"""What the papers' tasks share: their arguments, random streams, networks and scoring."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree
from scipy.special import log_softmax

from experiments.configuration.schema import Config
from neuralode.settings.training import solve_options
from neuralode.settings.validation import AnyCase, Section
from neuralode.training.objective import batch_length, take

PARTS = ("train", "validation", "test")
CHUNK = 256  # examples scored at once


class ScoredOn(Section):
    """Settings are chosen with `score_on = "validation"`, which leaves the test data unread."""

    score_on: Annotated[Literal["validation", "test"], AnyCase] = "test"


def generator(config: Config, part: str) -> np.random.Generator:
    """Each part of generated data has its own stream."""
    return np.random.default_rng([config.seed, 1, PARTS.index(part)])


def network_settings(config: Config) -> dict[str, Any]:
    """Keywords for `MLPField`. Rivals of one shape start from the same weights."""
    model = config.model
    activation, key = getattr(jax.nn, model.activation), jax.random.key(config.seed)
    return {"width": model.width, "depth": model.depth, "activation": activation, "key": key}


def scoring_options(config: Config) -> dict[str, Any]:
    """Scoring differentiates nothing, so one compilation serves every gradient method."""
    return solve_options(config.solver, config.solver.name, "adjoint")


def each(
    measure: Callable[..., PyTree], model: PyTree, examples: PyTree, options: Mapping[str, Any]
) -> PyTree:
    """`measure(model, example, **options)` for all examples, compiled for one batch size."""
    count = batch_length(examples)
    chunks = np.resize(np.arange(count), (-(-count // CHUNK), CHUNK))
    found = [_mapped(measure, model, take(examples, rows), dict(options)) for rows in chunks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *found)


def class_scores(part: str, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    chances = log_softmax(logits.astype(float), axis=1)[np.arange(len(labels)), labels]
    right = logits.argmax(axis=1) == labels
    return {f"{part}_loss": -float(chances.mean()), f"{part}_accuracy": float(right.mean())}


@eqx.filter_jit
def _mapped(
    measure: Callable[..., PyTree], model: PyTree, examples: PyTree, options: dict[str, Any]
) -> PyTree:
    return jax.vmap(lambda example: measure(model, example, **options))(examples)
