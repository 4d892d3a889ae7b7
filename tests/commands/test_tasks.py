"""The bundled configs that are not fits to a table, each against its known answer."""

import pytest

from experiments.configuration.loading import load_config
from experiments.running.run import run


@pytest.mark.parametrize(
    ("name", "right", "within"),
    [
        pytest.param(
            "optimal_control", {"cost over the Riccati optimum": 1}, 1e-3, marks=pytest.mark.slow
        ),
        ("robertson", {"k1": 0.04, "k2": 3e7, "k3": 1e4}, 1e-3),
        pytest.param(
            "bouncing_ball", {"gravity": 9.81, "restitution": 0.8}, 1e-6, marks=pytest.mark.slow
        ),
    ],
)
def test_known_answer(name, right, within, tmp_path):
    summary = run(load_config(name, ["methods=adjoint", "audit.count=0"]), tmp_path / "run")
    assert summary["methods"]["adjoint"]["parameters"] == pytest.approx(right, rel=within)


@pytest.mark.slow
def test_reaction_is_learned(tmp_path):
    config = load_config("reaction_diffusion", ["arguments.cells=32", "audit.count=0"])
    findings = run(config, tmp_path / "run")["methods"]["adjoint"]["findings"]
    assert findings["error of the reaction"] < 0.1
    assert findings["diffusivity over the true one"] == pytest.approx(1, abs=0.03)
