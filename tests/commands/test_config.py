"""Configs, overrides and the command line, up to the point where training would begin."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

from experiments.configuration import schema
from experiments.configuration.loading import bundled_configs, load_config
from experiments.running.claiming import claim_folder
from experiments.running.folder import record_run, run_conflict
from experiments.running.interrupts import insistent_interrupts
from experiments.train import main
from neuralode.settings.validation import dotted_keys

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("levels.csv").write_text("time,level\n0,1\n1,2\n")


@pytest.mark.parametrize("name", bundled_configs())
def test_bundled_configs_load_and_survive_being_written_out(name):
    config = load_config(name, ["data.path=levels.csv"])
    record_run(Path("run"), config)
    assert load_config("run/config.json") == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["spirl"], "did you mean 'spiral'?"),
        (["spiral", "train.stpes=5"], "unknown key 'train.stpes'; did you mean 'train.steps'?"),
        (["spiral", "steps=5"], "did you mean 'train.steps'?"),
        (["spiral", "train.lr=1"], "did you mean 'train.learning_rate'?"),
        (["spiral", "train.steps=many"], "train.steps should be a valid integer, got 'many'"),
        (["spiral", "train.steps=1e12"], "less than or equal to 10000000"),
        (["spiral", "solver.rtol=nan"], "solver.rtol should be a finite number"),
        (["spiral", "solver=dopri5"], "solver should be a table"),
        (["spiral", "solver.name=rk4"], "needs solver.dt"),
        (["spiral", "methods=adjoint,backpro"], "did you mean 'backprop'?"),
        (["spiral", "train.optimiser=adma"], "did you mean 'adam'?"),
        (["spiral", "data.generate.series=1e9"], "at most 20,000,000 rows"),
        (["spiral", "seed.x=1", "seed=1", "seed.y=2"], "seed is a value, not a table"),
        (["spiral", "train.steps"], "write key=value"),
        (["spiral", "--processes=2"], "need --coordinator"),
        (["lynx_hare"], "name it with data.path=FILE"),
        (["lynx_hare", "data.path=level.csv"], "did you mean 'levels.csv'?"),
        (["levels.csv"], "levels.csv is not a valid config"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(arguments, message, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


def test_errors_come_before_jax_is_imported():
    script = (
        "import sys; from experiments.train import main;"
        "assert main(['spiral', 'sed=1']) == 2;"
        "assert not {'jax', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_overrides_as_people_type_them():
    overrides = ["methods=[Backprop, adjoint]", "train.optimizer=L-BFGS", "train.steps=1e3"]
    config = load_config("spiral", [*overrides, "solver.rtol=.01", "train.batch_size=none"])
    assert config.methods == ["backprop", "adjoint"]
    assert (config.train.optimiser, config.train.steps) == ("lbfgs", 1000)
    assert (config.solver.rtol, config.train.batch_size) == (0.01, None)


def test_paths_are_found_beside_the_config():
    Path("study").mkdir()
    Path("study/levels.csv").write_text("time,level\n0,5\n")
    Path("study/mine.py").write_text("")
    text = '[data]\r\npath = "levels.csv"\r\n[model]\r\nfield = "mine:decay"\r\n'
    Path("study/a.toml").write_text(text, encoding="utf-8-sig")
    config = load_config("study/a.toml")
    assert config.data.path == str(Path("study/levels.csv").resolve())
    assert config.model.field == f"{Path('study/mine.py').resolve()}:decay"
    overridden = load_config("study/a.toml", ["data.path=levels.csv"])
    assert overridden.data.path == str(Path("levels.csv").resolve())


def test_lists_and_copies_but_never_over_a_file(capsys):
    assert main(["--list"]) == 0
    assert "gradient_failures" in capsys.readouterr().out
    assert main(["spiral", "--copy"]) == 0
    assert load_config("spiral.toml") == load_config(ROOT / "configs" / "spiral.toml")
    Path("spiral.toml").write_text("edited")
    assert main(["spiral", "--copy"]) == 2
    assert Path("spiral.toml").read_text() == "edited"


def test_a_changed_config_or_file_gets_a_new_folder_and_a_moved_file_does_not(capsys):
    def folder_for(*overrides):
        config = load_config("spiral", ["data.path=levels.csv", *overrides])
        with claim_folder(None, "a", lambda folder: run_conflict(config, folder)) as folder:
            return folder

    record_run(folder_for(), load_config("spiral", ["data.path=levels.csv"]))
    Path("runs/a/summary.json").write_text("{}")
    Path("moved.csv").write_text(Path("levels.csv").read_text())
    assert folder_for("data.path=moved.csv") == Path("runs/a")
    assert folder_for("seed=1") == Path("runs/a-2")
    assert main(["spiral", "data.path=levels.csv", "seed=1", "--out=runs/a"]) == 2
    assert "seed was 0 and is now 1" in capsys.readouterr().err
    assert json.loads(Path("runs/a/config.json").read_text())["seed"] == 0
    Path("levels.csv").write_text("time,level\n0,1\n1,3\n")
    assert folder_for() == Path("runs/a-2")


def test_runs_started_together_never_share_a_folder(capsys):
    with claim_folder(None, "a", lambda folder: None) as first:
        with claim_folder(None, "a", lambda folder: None) as second:
            assert (first, second) == (Path("runs/a"), Path("runs/a-2"))
        assert main(["spiral", "--out=runs/a"]) == 2
    assert "in use by another command" in capsys.readouterr().err


def test_a_folder_of_data_is_known_by_its_contents():
    config = load_config("digits", ["data.path=."])
    record_run(Path("out"), config)
    Path("out/summary.json").write_text("{}")
    assert run_conflict(config, Path("out")) is None
    Path("levels.csv").write_text("time,level\n0,1\n1,3\n")
    assert "data.path was" in run_conflict(config, Path("out"))


def test_an_interrupt_that_is_swallowed_comes_again(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    naps = iter(range(1, 1000))
    with pytest.raises(KeyboardInterrupt), insistent_interrupts():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        while next(naps, None):
            time.sleep(0.01)
    assert next(naps, None)


@pytest.mark.parametrize("part", ["a.", '"a" . '])
def test_an_endless_key_is_refused(part):
    Path("deep.toml").write_text(part * 100_000 + "b = 1")
    with pytest.raises(ValueError, match="more than 32 parts"):
        load_config("deep.toml")


def test_someone_elses_results_are_not_overwritten():
    Path("summary.json").write_text("mine")
    assert main(["spiral", "--out=."]) == 2
    assert Path("summary.json").read_text() == "mine"


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [*ROOT.glob("neuralode/**/__init__.py"), *ROOT.glob("experiments/**/__init__.py")]
    assert {".".join(path.parent.relative_to(ROOT).parts) for path in found} <= set(listed)


def test_every_key_is_documented():
    manual = "".join(
        (ROOT / "docs" / page).read_text()
        for page in ("experiments.md", "fitting.md", "data.md", "studies.md")
    )
    names = {key.rpartition(".")[2] for key in dotted_keys(schema.Config)}
    assert [n for n in names if not re.search(rf"[`.]{n}[`=]", manual)] == []
