"""How series are cut up and dealt out. Nothing here solves an ODE."""

import jax
import numpy as np
import pytest

import neuralode
from neuralode.fitting.model.scaling import pace
from neuralode.fitting.objective import pose
from neuralode.fitting.study import Study
from neuralode.fitting.windows import segments
from neuralode.settings.fitting import FitSettings
from neuralode.training import minibatches
from neuralode.training.parallel import count_devices


def ragged(lengths):
    ts = [np.arange(float(length)) for length in lengths]
    return neuralode.from_arrays(ts, [np.sin(t) for t in ts])


def stages(data, **settings):
    study = Study(data, lambda t, y: -y, FitSettings(optimiser="adam", **settings))
    return pose(study).stages


def test_each_pass_shows_every_example_once_in_a_new_order():
    batches = minibatches(np.arange(12), 4, seed=3)
    first, second = (np.concatenate([batches(3 * e + i) for i in range(3)]) for e in (0, 1))
    assert sorted(first) == sorted(second) == list(range(12))
    assert list(first) != list(second)
    assert list(minibatches(np.arange(12), 4, seed=3)(4)) == list(second[4:8])


def test_segments_share_their_ends_and_never_cross_series():
    cut = segments(ragged([8, 1, 4]), 3)
    assert np.transpose(cut).tolist() == [[0, 0, 3], [0, 3, 6], [0, 6, 7], [1, 8, 8], [2, 9, 12]]


def test_one_long_series_does_not_pad_the_rest():
    batches = stages(ragged([5000] + [10] * 2000), batch_size=20, segment=0)[-1].batches
    cells = sum(batches(step).targets.size for step in range(100))
    assert cells < 10 * (5000 + 10 * 2000)  # padding them all would take 400 times the data


def test_the_horizon_grows_to_the_whole_series_with_one_shape():
    batches = [stage.batches(0) for stage in stages(ragged([50]), segment=0, grow_horizon=True)]
    assert [batch.drive.ts.max() for batch in batches] == pytest.approx(np.arange(4, 50, 5), abs=1)
    assert {batch.targets.shape for batch in batches} == {(1, 50, 1)}


@pytest.mark.parametrize(
    ("examples", "parameters", "devices"), [(32, 4500, 1), (256, 20_000, 4), (2, 10**7, 2)]
)
def test_only_large_batches_are_spread_over_devices(examples, parameters, devices, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    assert count_devices(None, examples, parameters) == devices


@pytest.mark.parametrize("by", ["time", "series"])
def test_held_out_values_reach_neither_the_scaling_nor_a_batch(by):
    ts, ys = np.tile(np.arange(10.0), (4, 1)), np.random.default_rng(0).normal(size=(4, 10))
    settings = FitSettings(holdout=0.3, holdout_by=by, segment=3)

    def seen(values):
        study = Study(neuralode.from_arrays(ts, values), lambda t, y: -y, settings)
        objective = pose(study)
        batches = [stage.batches(0) for stage in objective.stages]
        return study.fitted_lengths, (study.model.scaling, objective.params, batches)

    lengths, clean = seen(ys)
    held = np.arange(10) >= lengths[:, None]
    assert held.any()
    jax.tree.map(np.testing.assert_array_equal, clean, seen(np.where(held, 1e6, ys))[1])


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_the_time_scale_is_that_of_the_signal_and_not_of_the_noise(noise):
    ts = np.linspace(0, 3000, 2000)
    ys = np.sin(ts / 100) + noise * np.random.default_rng(0).normal(size=len(ts))
    assert pace(neuralode.from_arrays(ts, ys))[0] == pytest.approx(100, rel=0.25)
