"""The loop and its checkpoints, on a regression whose answer is known."""

import dataclasses
import errno
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralode
from neuralode.settings.training import LoopSettings
from neuralode.storage import archive
from neuralode.training import Objective, Stage, loop, minibatches, train
from neuralode.training.objective import Search

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 3]) + np.random.default_rng(1).normal(size=40).astype(np.float32)


def regression(batch_size=None, noise=0.0):
    def residual(weights, example, key, **options):
        x, y = example
        return x @ weights - y + (noise * jax.random.normal(key) if noise else 0)

    batches = minibatches((X, Y), batch_size)
    return Objective(np.zeros(3, np.float32), residual, [Stage(batches)] * 2, residuals=True)


def stop_at(step, error=KeyboardInterrupt):
    def probe(stepper, position):
        if position.step == step:
            raise error

    return probe


@pytest.mark.parametrize("optimiser", ["sgd", "momentum", "adam", "lbfgs", "least_squares"])
def test_each_optimiser_finds_the_least_squares_solution(optimiser):
    settings = LoopSettings(optimiser=optimiser, learning_rate=0.1, steps=400)
    found = train(regression(), settings, {}).params
    assert found == pytest.approx(np.linalg.lstsq(X, Y)[0], abs=2e-3)


def test_lbfgs_crosses_rosenbrocks_valley(x64):
    def loss(p, example, key, **options):
        return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2

    settings = LoopSettings(optimiser="lbfgs", steps=150)
    found = train(Objective(np.array([-1.2, 1.0]), loss), settings, {}).params
    assert found == pytest.approx([1, 1], abs=1e-6)


@pytest.mark.parametrize(("optimiser", "step"), [("adam", 37), ("lbfgs", 3)])
def test_ctrl_c_loses_no_step(optimiser, step, tmp_path):
    objective = regression(8, noise=0.1) if optimiser == "adam" else regression()
    arguments = objective, LoopSettings(optimiser=optimiser, steps=100), {}
    whole = train(*arguments)
    with pytest.raises(KeyboardInterrupt):
        train(*arguments, checkpoint=tmp_path / "c.npz", probe=stop_at(step))
    resumed = train(*arguments, checkpoint=tmp_path / "c.npz")
    assert resumed.steps_now == whole.steps_now - step
    assert resumed.params.tobytes() == whole.params.tobytes()
    assert resumed.history.loss == whole.history.loss


def long_run(path):
    return train(regression(8, noise=0.1), LoopSettings(steps=2000), {}, checkpoint=path)


def test_sigkill_at_a_random_moment_resumes_to_the_same_bits(tmp_path):
    path = tmp_path / "c.npz"
    # The child saves after every step, so the kill is likely to land inside a write.
    script = (
        "import sys, pathlib, test_checkpoint as t; t.loop.SECONDS_BETWEEN_CHECKPOINTS = 0;"
        "t.loop.TRAINING_PER_SAVING = 0; t.long_run(pathlib.Path(sys.argv[1]))"
    )
    tests = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests), str(tests.parents[1])])}
    with subprocess.Popen([sys.executable, "-c", script, path], env=environment) as child:
        versions = set()  # the first checkpoint is from before any step
        while len(versions) < 3 and child.poll() is None:
            versions |= {path.stat().st_mtime_ns} if path.exists() else set()
            time.sleep(0.01)
        time.sleep(random.uniform(0, 0.2))
        child.kill()
    resumed = long_run(path)
    assert 0 < resumed.steps_now < 2000
    assert resumed.params.tobytes() == long_run(None).params.tobytes()


@pytest.fixture
def saved(tmp_path):
    """A run stopped half way, and a check that its checkpoint has not been touched since."""
    path = tmp_path / "c.npz"
    with pytest.raises(KeyboardInterrupt):
        train(regression(), LoopSettings(steps=20), {}, checkpoint=path, probe=stop_at(10))
    before = path.read_bytes()
    return path, lambda: path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_a_full_disk_keeps_the_last_checkpoint(saved, monkeypatch):
    path, untouched = saved

    def fill(file, **arrays):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill)
    with pytest.raises(OSError, match=r"No space left.*c\.npz"):
        train(regression(), LoopSettings(steps=20), {}, checkpoint=path)
    assert untouched()


def test_other_settings_or_data_never_overwrite_a_checkpoint(saved):
    path, untouched = saved
    with pytest.raises(ValueError, match=r"learning_rate was 0\.01 and is now 0\.5"):
        train(regression(), LoopSettings(steps=20, learning_rate=0.5), {}, checkpoint=path)
    other = dataclasses.replace(regression(), stages=[Stage(minibatches((X, -Y)))])
    with pytest.raises(ValueError, match="data was"):
        train(other, LoopSettings(steps=20), {}, checkpoint=path)
    assert untouched()


def test_damaged_newer_and_pickled_files_are_refused(saved, monkeypatch):
    path, _ = saved
    monkeypatch.setattr(archive, "FORMAT_VERSION", 0)
    with pytest.raises(archive.StorageError, match="has format version 1"):
        archive.read_archive(path, "checkpoint")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(archive.StorageError, match="is damaged"):
        archive.read_archive(path, "checkpoint")

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "unpickled"),)

    np.savez(path, header=np.array([Payload()]))
    with pytest.raises(archive.StorageError, match="is damaged"):
        archive.read_archive(path, "checkpoint")
    assert not (path.parent / "unpickled").exists()


def test_divergence_keeps_the_best_parameters(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    # Each step multiplies the first weight by -0.1 and the second by -10.
    curvature = np.float32([0.55, 5.5])
    objective = Objective(np.float32([1, 1e-9]), lambda p, *_, **options: jnp.sum(curvature * p**2))
    settings = LoopSettings(optimiser="sgd", learning_rate=1, clip=0, schedule="constant")
    for _ in range(2):  # the second time, from the checkpoint
        trained = train(objective, settings, {}, checkpoint=tmp_path / "c.npz")
        assert "not finite" in trained.failure
        assert trained.params == pytest.approx([1e-4, 1e-5], rel=1e-3)


def test_least_squares_resumes_to_the_same_bits_within_its_bounds(tmp_path, x64):
    def valley(p, example, key, **options):
        return jnp.array([10 * (p[1] - p[0] ** 2), 1 - p[0]])

    search = Search((np.full(2, -2.0), np.array([0.5, 2])), starts=[np.zeros(2), -np.ones(2)])
    objective = Objective(np.array([-1.2, 1.0]), valley, residuals=True, search=search)
    arguments = objective, LoopSettings(optimiser="least_squares"), {}
    whole = train(*arguments)
    assert whole.params == pytest.approx([0.5, 0.25], abs=1e-6)
    with pytest.raises(KeyboardInterrupt):
        train(*arguments, checkpoint=tmp_path / "c.npz", probe=stop_at(whole.steps_now - 2))
    resumed = train(*arguments, checkpoint=tmp_path / "c.npz")
    assert 0 < resumed.steps_now < whole.steps_now
    assert resumed.params.tobytes() == whole.params.tobytes()
    assert resumed.history.loss == whole.history.loss


def test_a_refused_gradient_is_skipped_and_only_a_long_run_of_them_fails():
    def loss(rho, span, key, **options):
        def lorenz(t, y):
            return jnp.array(
                [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 3 * y[2]]
            )

        return neuralode.solve(lorenz, jnp.ones(3), jnp.array([0, span]), **options).ys[-1, 2]

    def spans(step):
        return np.float32([0.1 if step < 8 and step != 3 else 60])

    trained = train(Objective(np.float32(28), loss, [Stage(spans)]), LoopSettings(steps=50), {})
    assert trained.history.skipped == [3, *range(8, 28)]
    assert "at step 28" in trained.failure
    assert "accuracy was lost" in trained.failure
