"""Several processes on loopback against one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import neuralode
from experiments.configuration.loading import load_config
from experiments.tasks import make_task
from neuralode.settings.training import solve_options
from neuralode.training import train

# Seven examples a batch do not divide between two processes. The steps are fixed, because an
# adaptive backward pass looks at its own device's share of the gradient when it chooses them.
OVERRIDES = [
    "methods=adjoint",
    "precision=float64",
    "audit.count=0",
    "data.generate={series=12, points=6, duration=1.0}",
    "model={width=8, depth=1}",
    "solver={name='midpoint', dt=0.1}",
    "train.batch_size=7",
    "train.steps=20",
]


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", "experiments.train", "cubic_spiral", *OVERRIDES]
    command += [f"--coordinator={address}", "--processes=2"]
    children = [
        subprocess.Popen(
            [*command, f"--process-id={rank}", f"--out={tmp_path / str(rank)}"],
            cwd=Path(__file__).parents[2],
            env=environment,
        )
        for rank in range(2)
    ]
    try:
        config = load_config("cubic_spiral", OVERRIDES)
        task, _ = make_task(config)
        settings, tolerances = task.settings(config)
        with jax.enable_x64(True):
            alone = train(
                task.objective, settings, solve_options(tolerances, "midpoint", "adjoint")
            )
        assert [child.wait(timeout=600) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()

    summary = json.loads((tmp_path / "0" / "summary.json").read_text())
    assert summary["methods"]["adjoint"]["devices"] == 2
    assert not (tmp_path / "1").exists()
    together = neuralode.load(tmp_path / "0")
    np.testing.assert_allclose(together.losses, alone.history.loss, rtol=1e-12)
    for ours, theirs in zip(*map(jax.tree.leaves, (together.params, alone.params)), strict=True):
        if isinstance(ours, np.ndarray):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)
