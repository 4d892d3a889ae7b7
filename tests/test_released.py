"""What earlier releases wrote still opens. `released/` holds a run of each, less its pictures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import neuralode
from experiments.configuration.loading import load_config
from experiments.running.run import run

RELEASES = sorted((Path(__file__).parent / "released").iterdir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_run_folder_opens_whole(release, tmp_path):
    folder = shutil.copytree(release, tmp_path / "copy")
    before = json.loads((folder / "run/summary.json").read_bytes())["methods"]
    rmse = neuralode.load(folder / "run").score().rmse
    np.testing.assert_allclose(rmse, before["adjoint"]["train_rmse"], rtol=1e-3)

    assert run(load_config(folder / "levels.toml"), folder / "run")["methods"] == before
    assert (folder / "run/report.html").exists()
