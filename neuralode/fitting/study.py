"""Time series and a model, posed as an objective for the optimisation loop."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from neuralode.data import Dataset
from neuralode.fitting import split
from neuralode.fitting.defaults import settle
from neuralode.fitting.model.mechanism import Mechanism
from neuralode.fitting.model.ode import Drive, Model, choose_scaling
from neuralode.fitting.model.scaling import Scaling
from neuralode.fitting.model.states import States
from neuralode.fitting.windows import Windows, beginnings, padded_widths, segments
from neuralode.models.mlp import MLPField
from neuralode.settings.fitting import FitSettings
from neuralode.settings.validation import SettingsError
from neuralode.storage.archive import digest
from neuralode.training.compiling import fresh
from neuralode.training.objective import Batches, Objective, Stage, minibatches, take

HORIZON_STAGES = 10
FULL_RATE_SEGMENTS = 4
MAX_SEGMENTS_A_SERIES = 16  # in a batch


class Example(NamedTuple):
    """One window. In multiple shooting it may begin or end at a join, and -1 says it does not."""

    drive: Drive
    series: Any
    guess: Any  # the scaled start of its series, before the learned offset
    targets: Any
    weights: Any
    joins: Any  # None outside multiple shooting


class Study:
    """Holds the data, its split, the model and the settings with every choice made.

    The parameters are a dict: the `network`, the `mechanism`, each fitted series' `offsets` from
    the guess of its start, and the states at the `joins` between segments.
    """

    def __init__(
        self,
        data: Dataset,
        field: Any,
        settings: FitSettings,
        test: Dataset | None = None,
        scaling: Scaling | None = None,
    ) -> None:
        _check_data(data, test, settings)
        self.data, self.test = data, test and split.aligned(test, data)
        self.fitted_lengths = split.fitted_lengths(data, settings, settings.seed)
        self.fitted = split.starting_at(split.truncated(data, self.fitted_lengths), settings.start)
        _check_measurements(self.fitted)
        self.means = np.nanmean(self.fitted.row_ys, axis=0)

        self.own_network = field if isinstance(field, MLPField) else None
        bare = field is None or self.own_network is not None
        if bare and (settings.neural is False or settings.params or settings.constants):
            raise SettingsError("params, constants and neural=False need a field of your own")
        hidden = settings.hidden
        if hidden is None:  # one state alone can only rise or only fall
            hidden = int(field is None and len(settings.states or data.names) == 1)
        neural = bare or bool(settings.neural)
        settings = settings.model_copy(update={"neural": neural, "hidden": hidden})
        mechanism = None if bare else Mechanism(field, settings, settings.seed)
        field_size = sum(map(np.size, jax.tree.leaves(mechanism and mechanism.first_params())))
        states = States.describe(data, settings)
        self.settings = settle(settings, self.fitted, states, field_size)
        scaling = scaling or choose_scaling(self.fitted, states, settings, bare)
        self.model = Model(
            states, scaling, mechanism, settings, data.input_names, data.covariate_names
        )
        self.guesses = self.scaled_guess(self.fitted)
        self._segments = segments(self.fitted, self.settings.segment or int(data.lengths.max()))
        self._continues = self._segments.first > self.fitted.starts[self._segments.series]
        # A start touches one window among many. L-BFGS has no scale for each parameter, so starts
        # are stored in units that curve the loss as much as a shared parameter does.
        many = len(self._segments.series) if self.settings.optimiser == "lbfgs" else 1
        self.start_unit = many**0.5

    def precision(self) -> Any:
        """The context in which this problem is trained and evaluated."""
        return jax.enable_x64(self.settings.precision == "float64")

    def scaled_guess(self, data: Dataset) -> np.ndarray:
        return self.model.scaling.state.apply(self.model.states.first_guess(data, self.means))

    def first_params(self) -> PyTree:
        model, network = self.model, self.own_network
        if network is None and self.settings.neural:
            network = model.new_network(self.settings.seed)
        params = {
            "network": network,
            "mechanism": model.mechanism and model.mechanism.first_params(),
            "offsets": np.zeros((len(self.fitted), len(model.states.learned))),
            "joins": self._guess_joins() / self.start_unit,
        }
        dtype = self.settings.precision
        return jax.tree.map(
            lambda x: np.asarray(x, dtype) if eqx.is_inexact_array(x) else x, params
        )

    def objective(self) -> Objective:
        data, params = self.fitted, self.first_params()
        identity = {
            "settings": self.settings.model_dump(mode="json", exclude={"arguments"}),
            "data": digest(
                (data.row_ts, data.row_ys, data.row_inputs, data.covariates, data.lengths)
            ),
            "field": " ".join(f"{rate:.4g}" for rate in self.field_sample(params)),
            "network": digest(self.own_network),
        }
        return Objective(params, self._residuals, self._stages(), True, identity)

    def field_sample(self, params: PyTree) -> np.ndarray:
        """The user's field at an arbitrary point, by which an edit to its code is noticed."""
        model, aside = self.model, 0.37
        if model.mechanism is None:
            return np.zeros(0)
        scaling, t = model.scaling, self.fitted.row_ts[0] + aside
        y = scaling.state.undo(
            self.guesses[0] + aside * np.sqrt(1 + np.arange(self.guesses.shape[1]))
        )
        measured = model.measured(scaling.inputs.undo(aside), scaling.covariates.undo(aside))
        with self.precision():
            return model.mechanism.sample(params["mechanism"], t, y, measured, model.states.names)

    def _residuals(self, params: PyTree, example: Example, key: Array, **options: Any) -> Array:
        learned, observed = fresh(self.model.states.learned), fresh(self.model.states.observed)
        z0 = example.guess.at[learned].add(self.start_unit * params["offsets"][example.series])
        if example.joins is not None:
            begin, end = self.start_unit * params["joins"][example.joins]
            z0 = jnp.where(example.joins[0] < 0, z0, begin)
        zs = self.model.solve(params, z0, example.drive.ts, example.drive, **options)
        parts = [example.weights * (zs[:, observed] - example.targets)]
        if example.joins is not None:
            gap = jnp.where(example.joins[1] < 0, 0.0, zs[-1] - end)
            parts.append(gap / np.sqrt(gap.size))
        if penalty := self.settings.weight_penalty:
            weights = jax.tree.leaves(eqx.filter(params["network"], eqx.is_inexact_array))
            parts += [penalty**0.5 * leaf for leaf in weights]
        return jnp.concatenate([part.ravel() for part in parts])

    def _stages(self) -> list[Stage]:
        """Multiple shooting, then a growing horizon, then the whole series; each if wanted."""
        settings, stages, left = self.settings, [], 1.0
        if settings.segment and settings.shooting_share:
            begin = np.where(self._continues, np.cumsum(self._continues) - 1, -1)
            joins = np.stack([begin, np.roll(begin, -1)], axis=1)
            stages.append(Stage(self._batches(self._segments, joins), settings.shooting_share))
            left -= settings.shooting_share
        if left and settings.grow_horizon:
            left /= 2
            for share in np.arange(1, HORIZON_STAGES) / HORIZON_STAGES:
                stages.append(self._stage_from_start(share, left / (HORIZON_STAGES - 1)))
        if left:
            stages.append(self._stage_from_start(1.0, left))
        return stages

    def _stage_from_start(self, horizon: float, share: float) -> Stage:
        windows, segment = beginnings(self.fitted, horizon), self.settings.segment
        # The same change to the field moves a longer run further, so the steps shrink with it.
        rate = min(1.0, FULL_RATE_SEGMENTS * segment / windows.lengths.mean()) if segment else 1.0
        return Stage(self._batches(windows), share, rate)

    def _batches(self, windows: Windows, joins: np.ndarray | None = None) -> Batches:
        data, size, observed = self.fitted, self.settings.batch_size, self.model.states.observed
        shift, unit = (values[observed] for values in self.model.scaling.state)
        widths = padded_widths(data.lengths if joins is None else windows.lengths)
        before = np.concatenate([[0], np.cumsum((~np.isnan(data.row_ys)).sum(axis=1))])
        count = max(1, (before[windows.last + 1] - before[windows.first]).sum())
        emphasis = unit / np.sqrt(np.mean(unit**2)) if self.settings.loss == "raw" else 1.0
        weight = emphasis * np.sqrt(len(windows.series) / count)  # makes the loss a mean square
        if size and joins is not None:  # as many rows a step as a batch of whole series has
            size *= min(-(-len(windows.series) // len(data)), MAX_SEGMENTS_A_SERIES)
        positions = minibatches(np.arange(len(windows.series)), size, self.settings.seed)

        def gather(step: int) -> Example:
            chosen = take(windows, positions(step))
            width = int(widths[positions(step)].max())
            targets = (data.row_ys[chosen.rows(width)] - shift) / unit
            real = ~np.isnan(targets) & (np.arange(width) < chosen.lengths[:, None])[..., None]
            return Example(
                chosen.drive(data, width),
                chosen.series,
                self.guesses[chosen.series],
                np.where(real, targets, 0.0),
                real * weight,
                None if joins is None else joins[positions(step)],
            )

        if size and size < len(windows.series):
            return gather
        whole = functools.cache(gather)
        return lambda step: whole(0)

    def _guess_joins(self) -> np.ndarray:
        """Measured states start from the data; the rest from the start of their series."""
        data, scale = self.fitted, self.model.scaling.state
        rows = self._segments.first[self._continues]
        joins = scale.undo(self.guesses[self._segments.series[self._continues]])
        for column, state in zip(data.row_ys.T, self.model.states.observed):
            measured = np.flatnonzero(~np.isnan(column))
            joins[:, state] = np.interp(rows, measured, column[measured])
        return scale.apply(joins)


def _check_data(data: Dataset, test: Dataset | None, settings: FitSettings) -> None:
    for given in (data, data if test is None else test):
        if not isinstance(given, Dataset):
            raise SettingsError(
                f"fit needs a Dataset, not {type(given).__name__}; make one with read_csv, "
                "from_frame or from_arrays"
            )
        if not len(given):
            raise SettingsError("the data has no series")
    if test is not None and settings.holdout:
        raise SettingsError("give either test data or a holdout, not both")


def _check_measurements(data: Dataset) -> None:
    for name, column in zip(data.names, data.row_ys.T):
        if np.isnan(column).all():
            raise SettingsError(f"there is no measurement of {name!r} to fit")
    if (data.row_ts[data.starts] == data.row_ts[data.starts + data.lengths - 1]).all():
        raise SettingsError("there are no dynamics to fit: no series has two different times")
