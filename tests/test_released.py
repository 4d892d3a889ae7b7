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


@pytest.mark.parametrize("damaged", ["model.npz", "result.json", "checkpoint.npz"])
def test_a_damaged_file_is_made_again_or_named_and_no_result_is_lost(damaged, tmp_path):
    folder = shutil.copytree(RELEASES[0], tmp_path / "copy")
    config, file = load_config(folder / "levels.toml"), folder / "run/adjoint" / damaged
    before = (folder / "run/summary.json").read_bytes()
    content = file.read_bytes()
    if damaged == "checkpoint.npz":  # an unknown method of compression
        at = content.index(b"PK\x01\x02") + 10
        file.write_bytes(content[:at] + b"\x63" + content[at + 1 :])
        with pytest.raises(ValueError, match=r"checkpoint\.npz is damaged"):
            run(config, folder / "run")
        assert (folder / "run/summary.json").read_bytes() == before
        return
    file.write_bytes(content[: 500 * (damaged == "model.npz")])
    rmse = run(config, folder / "run")["methods"]["adjoint"]["train_rmse"]
    assert rmse == pytest.approx(json.loads(before)["methods"]["adjoint"]["train_rmse"], 1e-3)
    assert neuralode.load(folder / "run").score().rmse == pytest.approx(rmse)
