"""The `digits` and `euler_limit` configs, on small files written here."""

import struct
from pathlib import Path

import numpy as np
import pytest

from experiments.configuration.loading import load_config
from experiments.papers.digit_data import hold_out, load_digits
from experiments.running.run import run
from neuralode.data.idx import Images
from neuralode.settings.validation import SettingsError

SMALL = {"arguments.channels": 4, "model.width": 4, "train.batch_size": 8, "audit.count": 0}


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    path.write_bytes(header + array.astype(np.uint8).tobytes())


@pytest.fixture
def bars(tmp_path):
    """A file of a folder of noisy images, whose class is where their bright bar lies."""
    random = np.random.default_rng(0)
    for prefix, count in [("train", 60), ("t10k", 15)]:
        labels = np.arange(count) % 3
        bright = np.arange(12)[:, None] // 4 == labels[:, None, None]
        images = 200 * bright + random.integers(50, size=(count, 12, 8))
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte", images)
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte", labels)
    return str(tmp_path / "train-images-idx3-ubyte")


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing would outlast the training. The slow tests draw."""
    monkeypatch.setattr("experiments.running.run._draw", lambda *_: None)


def test_digits_learns_in_a_few_steps(bars, no_figures, tmp_path):
    bare = {f"arguments.{key}": [] for key in ("baselines", "tolerances", "depths")}
    quick = {"methods": "adjoint", "solver.name": "euler", "solver.dt": 0.5, "train.steps": 40}
    config = load_config("digits", SMALL | bare | quick | {"data.path": bars})
    summary = run(config, tmp_path / "run")
    assert (
        summary["untrained"]["test_accuracy"] < summary["methods"]["adjoint"]["test_accuracy"] == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("field", ["conv", "mlp"])
def test_digits_with_its_baselines_and_plots(field, bars, tmp_path):
    sweeps = {"arguments.tolerances": [1e-2, 1e-4], "arguments.depths": [2, 200]}
    chosen = {"arguments.field": field, "data.path": bars, "train.steps": 60}
    summary = run(load_config("digits", SMALL | sweeps | chosen), tmp_path / "run")
    adjoint, backprop = summary["methods"].values()
    assert adjoint["test_loss"] == pytest.approx(backprop["test_loss"], rel=0.1)
    assert [found["test_accuracy"] for found in adjoint["baselines"].values()] == [1, 1, 1]
    assert adjoint["weights"] == adjoint["baselines"]["rknet"]["weights"]
    assert np.less(adjoint["by_tolerance"]["error"], [1e-2, 1e-4]).all()
    memory = adjoint["memory_bytes_by_depth"]
    growth = {method: deep / shallow for method, (shallow, deep) in memory.items()}
    assert growth["adjoint"] < 1.1 and growth["residual network"] > 20
    assert {"evaluations", "memory"} < {plot.stem for plot in tmp_path.glob("run/plots/*.png")}


def test_held_out_images_are_a_fifth_of_each_class_and_never_trained_on():
    train, test = hold_out(Images(np.arange(150), np.repeat([0, 1], [50, 100])))
    assert np.bincount(test.labels).tolist() == [10, 20]
    assert sorted([*train.images, *test.images]) == list(range(150))
    assert ((train.images >= 50) == train.labels).all()


def test_validation_images_come_from_the_training_file(bars):
    whole, parts = load_digits(bars, False).train, load_digits(str(Path(bars).parent), True)
    assert sorted(map(bytes, whole.images)) == sorted(bytes(x) for p in parts for x in p.images)


def test_bad_settings_and_data_are_named(bars, tmp_path):
    for name, overrides, cause in [
        ("digits", ["arguments.field=cnn"], "arguments.field cannot be 'cnn'"),
        ("digits", ["train.batch_size=none"], "set train.batch_size"),
        ("euler_limit", ["arguments.depths=[8, 8]"], "two different depths"),
        ("euler_limit", ["precision=float32"], "needs precision=float64"),
    ]:
        with pytest.raises(SettingsError, match=cause):
            run(load_config(name, overrides), tmp_path / "run")
    write_idx(tmp_path / "t10k-images-idx3-ubyte", np.zeros((15, 8, 12)))
    with pytest.raises(SettingsError, match=r"are \(12, 8\), but the test ones \(8, 12\)"):
        load_digits(bars, False)


@pytest.mark.slow
def test_residual_gradient_tends_to_the_adjoint_at_first_order(no_figures, tmp_path):
    few = ["methods=adjoint", "train.steps=3", "audit.count=0", "model.width=4", "model.depth=1"]
    quick = ["arguments.depths=[100, 1000]", "solver.name=euler", "solver.dt=0.25"]
    found = run(load_config("euler_limit", few + quick), tmp_path / "run")["methods"]["adjoint"]
    shallow, deep = found["gradient_error_by_depth"]
    assert shallow / deep == pytest.approx(10, rel=0.02) and deep < 1e-2


@pytest.mark.slow
def test_euler_limit_after_adaptive_training(tmp_path):
    config = load_config("euler_limit", ["train.steps=20", "audit.count=0"])
    for found in run(config, tmp_path / "run")["methods"].values():
        assert list(found["findings"].values()) == [pytest.approx(1, abs=0.02)]
    assert {"convergence", "paths"} < {plot.stem for plot in tmp_path.glob("run/plots/*.png")}
