"""A study, posed as an objective for the optimisation loop."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.fitting.model.ode import Drive, Weights
from neuralode.fitting.model.scaling import Values
from neuralode.fitting.study import Study
from neuralode.fitting.windows import Windows, beginnings, padded_widths
from neuralode.storage.archive import digest
from neuralode.training.objective import Batches, Objective, Search, Stage, minibatches, take

HORIZON_STAGES = 10
FULL_RATE_SEGMENTS = 4
MAX_SEGMENTS_A_SERIES = 16  # in a batch
# A fit that leaves less than this share of the data's variance has not collapsed to the mean.
UNEXPLAINED = 0.05


class Example(NamedTuple):
    """One window. In multiple shooting it may begin or end at a join, and -1 says it does not."""

    drive: Drive
    series: Values
    guess: Values  # the scaled start of its series, before the learned offset
    freedom: Values  # which of the learned starts move
    targets: Values  # scaled measurements, or their limits
    censored: Values
    weights: Values
    likelihood: Values  # whether the error model counts, or only plain least squares
    joins: Values | None  # None outside multiple shooting


class Selection(NamedTuple):
    """The parameters on which one window depends."""

    weights: Weights
    offsets: Array
    joins: Array | None
    noise: Array | None


def pose(study: Study) -> Objective:
    data, params = study.fitted, study.first_params()
    extras = [data.row_doses] * bool(data.dose_names) + [data.row_limits] * bool(study.errors)
    identity = {
        "settings": study.settings.model_dump(mode="json", exclude={"arguments"}),
        "data": digest(
            (data.row_ts, data.row_ys, data.row_inputs, data.covariates, data.lengths, *extras)
        ),
        "field": " ".join(f"{rate:.4g}" for rate in study.field_sample(params)),
        "network": digest(study.own_network),
    }
    stages = _stages(study)
    residuals, select = functools.partial(_residuals, study), functools.partial(_select, study)
    return Objective(
        params, residuals, stages, True, identity, select, _search(study, params, stages)
    )


def whole_series(study: Study) -> Example:
    """Every fitted series in one batch, under the error model if there is one."""
    return _batches(study, beginnings(study.fitted), None, likelihood=bool(study.errors))(0)


def _select(study: Study, params: PyTree, example: Example) -> Selection:
    own = {name: values[example.series] for name, values in params["own"].items()}
    joins = None if example.joins is None else params["joins"][example.joins]
    offsets = params["offsets"][example.series]
    return Selection(study.weights(params, own), offsets, joins, params["noise"])


def _residuals(
    study: Study, chosen: Selection, example: Example, key: Array, **options: Any
) -> Array:
    model, parts = study.model, []
    offsets = study.start_unit * chosen.offsets * example.freedom
    z0 = model.start(example.guess, offsets, chosen.weights.named)
    if chosen.joins is not None and example.joins is not None:
        begin, end = study.start_unit * chosen.joins
        z0 = jnp.where(example.joins[0] < 0, z0, begin)
    zs, columns = model.run(chosen.weights, z0, example.drive.ts, example.drive, **options)
    # An observation may be undefined where nothing was measured, as a ratio is at the start.
    columns = jnp.where((example.weights == 0) & jnp.isfinite(zs[:, :1]), example.targets, columns)
    misses = columns - example.targets
    misses = jnp.where(example.censored, jnp.maximum(misses, 0), misses)
    if example.joins is not None:
        gap = jnp.where(example.joins[1] < 0, 0.0, zs[-1] - end)
        parts.append(gap / np.sqrt(gap.size))
    elif study.errors and chosen.noise is not None:
        zero = model.columns.shift / model.columns.unit
        likely = study.errors.residuals(
            chosen.noise, columns + zero, example.targets + zero, example.censored
        )
        misses = jnp.where(
            example.likelihood, likely, jnp.pad(misses[None], [(0, 2), (0, 0), (0, 0)])
        )
    if penalty := study.settings.weight_penalty:
        weights = jax.tree.leaves(eqx.filter(chosen.weights.network, eqx.is_inexact_array))
        parts += [penalty**0.5 * leaf for leaf in weights]
    return jnp.concatenate([part.ravel() for part in [example.weights * misses, *parts]])


def _stages(study: Study) -> list[Stage]:
    """Multiple shooting, a growing horizon, the whole series, their likelihood; each if wanted."""
    settings, stages, left = study.settings, [], 1.0

    def from_start(horizon: float, share: float, likelihood: bool = False) -> Stage:
        windows, segment = beginnings(study.fitted, horizon), settings.segment
        # The same change to the field moves a longer run further, so the steps shrink with it.
        rate = min(1.0, FULL_RATE_SEGMENTS * segment / windows.lengths.mean()) if segment else 1.0
        batches = _batches(study, windows, settings.batch_size, None, likelihood)
        return Stage(batches, share, rate, optional=bool(segment) and not likelihood)

    if settings.segment and settings.shooting_share:
        begin = np.where(study.continues, np.cumsum(study.continues) - 1, -1)
        joins = np.stack([begin, np.roll(begin, -1)], axis=1)
        # As many rows a step as a batch of whole series has.
        each = min(-(-len(begin) // len(study.fitted)), MAX_SEGMENTS_A_SERIES)
        batches = _batches(study, study.segments, (settings.batch_size or 0) * each, joins)
        stages.append(Stage(batches, settings.shooting_share))
        left -= settings.shooting_share
    if left and settings.grow_horizon:
        left /= 2
        for share in np.arange(1, HORIZON_STAGES) / HORIZON_STAGES:
            stages.append(from_start(share, left / (HORIZON_STAGES - 1)))
    if left:
        stages.append(from_start(1.0, left))
    if study.errors:  # far from the data, a likelihood is content to call everything noise
        stages.append(from_start(1.0, 0.5, likelihood=True))
    return stages


def _batches(
    study: Study,
    windows: Windows,
    size: int | None,
    joins: np.ndarray | None = None,
    likelihood: bool = False,
) -> Batches:
    data, scale = study.fitted, study.model.columns
    values, freedom = np.fmin(data.row_ys, data.row_limits), study.model.states.freedom(data)
    widths = padded_widths(data.lengths if joins is None else windows.lengths)
    before = np.concatenate([[0], np.cumsum((~np.isnan(values)).sum(axis=1))])
    count = max(1, (before[windows.last + 1] - before[windows.first]).sum())
    to_mean_square = np.sqrt(len(windows.series) / count)
    weight = to_mean_square * (1.0 if likelihood else emphasis(study))
    positions = minibatches(np.arange(len(windows.series)), size or None, study.settings.seed)

    def gather(step: int) -> Example:
        chosen = take(windows, positions(step))
        width = int(widths[positions(step)].max())
        targets = scale.apply(values[rows := chosen.rows(width)])
        real = ~np.isnan(targets) & (np.arange(width) < chosen.lengths[:, None])[..., None]
        return Example(
            chosen.drive(data, width),
            chosen.series,
            study.guesses[chosen.series],
            freedom[chosen.series],
            np.where(real, targets, 0.0),
            ~np.isnan(data.row_limits[rows]),
            real * weight,
            np.full(len(rows), likelihood),
            None if joins is None else joins[positions(step)],
        )

    if size and size < len(windows.series):
        return gather
    whole = functools.cache(gather)
    return lambda step: whole(0)


def emphasis(study: Study) -> np.ndarray:
    """The weight of each scaled column in plain least squares."""
    unit = study.model.columns.unit
    return unit / np.sqrt(np.mean(unit**2)) if study.settings.loss == "raw" else np.ones_like(unit)


def _search(study: Study, params: PyTree, stages: list[Stage]) -> Search:
    settings, parameters = study.settings, study.model.parameters
    arrays = eqx.filter(params, eqx.is_inexact_array)

    def tree(named: dict[str, Any], others: PyTree) -> PyTree:
        """`others`, with the named parameters' coordinates from `named`."""
        shared, own = (
            {name: np.full_like(x, named[name]) for name, x in group.items()}
            for group in (arrays["mechanism"]["named"], arrays["own"])
        )
        return others | {"mechanism": others["mechanism"] | {"named": shared}, "own": own}

    def full(value: float) -> PyTree:
        return jax.tree.map(lambda x: np.full_like(x, value), arrays)

    names, random = list(parameters.guesses), np.random.default_rng([settings.seed, 2])
    low, high = (
        tree({name: parameters.limits(name)[side] for name in names}, full(endless))
        for side, endless in enumerate([-np.inf, np.inf])
    )
    units = tree({name: 0 * parameters.unit(name) + 1 for name in names}, full(np.nan))
    units["noise"] = full(1)["noise"]
    count = (settings.starts or 1) - 1
    drawn = {name: parameters.draw(name, count, random) for name in names}
    starts = [tree(take(drawn, np.array(number)), arrays) for number in range(count)]
    main = len(stages) - 1 - bool(study.errors)
    direct = not settings.neural and settings.shooting_share != 1
    shortcut = (main, UNEXPLAINED) if direct else None
    largest = 1.0 if settings.neural else np.inf  # or a weight of little effect would leap
    return Search((low, high) if parameters.bounds else None, units, starts, shortcut, largest)
