"""Sweeps and reports, on a task whose result is known in closed form."""

import base64
import html.parser
import json
import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from experiments import sweep, train
from experiments.report import write_report
from experiments.sweeping.grid import Grid
from experiments.sweeping.results import write_results

MARKUP = "<script>document.title='ran'</script>"
TASK = """
import jax.numpy as jnp
from neuralode.training.objective import Objective

def bowl(config):
    if config.train.learning_rate > 0.3:
        raise ValueError("too bold")
    return Objective(jnp.array(1.0 + config.seed), lambda x, example, key, **options: x**2)
"""
CONFIG = f"""
task = "bowl.py:bowl"
arguments = {{ note = "{MARKUP}" }}
audit.count = 0
train = {{ optimiser = "sgd", steps = 1, schedule = "constant", clip = 1000, devices = 1 }}
"""
KEYS = ["train.learning_rate=0.1,0.5", "seed=0..1"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "bowl.py").write_text(TASK)
    (folder / "bowl.toml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_NUM_CPU_DEVICES", os.environ.get("JAX_NUM_CPU_DEVICES", "1"))
        patch.syspath_prepend(folder)
        assert sweep.main([str(folder / "bowl.toml"), *KEYS, "--out", str(folder / "out")]) == 0
    return folder


@pytest.fixture
def command(swept, tmp_path):
    """Runs the command line on a copy of the finished sweep."""
    shutil.copytree(swept, tmp_path, dirs_exist_ok=True)
    config = str(tmp_path / "bowl.toml")
    return lambda *keys, out="out": sweep.main([config, *keys, "--out", str(tmp_path / out)])


@pytest.fixture
def started(monkeypatch):
    """The runs that are started; each is interrupted at once."""
    calls = []
    monkeypatch.setattr(train, "main", lambda argv: calls.append(argv) or 130)
    return calls


def test_the_table_has_the_spread_over_seeds_and_the_failures(swept):
    good, bad = pd.read_csv(swept / "out/summary.csv").to_dict("records")
    losses = (np.array([1, 2]) * (1 - 2 * 0.1)) ** 2  # one step of gradient descent on x**2
    assert (good["train.learning_rate"], good["runs"], good["finished"]) == (0.1, 2, 2)
    assert good["train_loss_mean"] == pytest.approx(losses.mean())
    assert good["train_loss_std"] == pytest.approx(losses.std(ddof=1))
    assert (bad["runs"], bad["finished"]) == (2, 0)
    assert set(pd.read_csv(swept / "out/runs.csv")["failure"].dropna()) == {"ValueError: too bold"}


def test_a_rerun_starts_only_what_is_not_done(command, started):
    assert command("seed=1,0", "train.learning_rate=1e-1") == 0
    assert not started
    assert command("seed=0..5", "train.learning_rate=0.1") == 130
    assert len(started) == 1
    assert "seed=2" in started[0]


def test_nothing_is_overwritten(command, started, tmp_path, capsys):
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.is_file()}
    a_run = next((tmp_path / "out/runs").glob("*/summary.json")).parent
    assert command(*KEYS, out=a_run) == 2
    assert "not from a sweep" in capsys.readouterr().err
    (tmp_path / "bowl.toml").write_text(CONFIG.replace("steps = 1", "steps = 2"))
    assert command(*KEYS) == 2
    assert "train.steps was 1 and is now 2" in capsys.readouterr().err
    assert not started
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["solver.rtoll=1e-3,1e-4"], "did you mean 'solver.rtol'"),
        (["solver.name=tsit5,dopri"], "solver.name cannot be 'dopri'"),
        (["solver.rtol=[1e-3,1e-4]"], "leave out the brackets"),
        (["arguments.noet=a,b"], "did you mean 'arguments.note'"),
        (["task=experiments.papers.rings:Rings", "arguments={extre=1}"], "'arguments.extra'"),
        (["seed=0,,1"], "empty value"),
        (["seed=0", "seed=1"], "given twice"),
        (["seed=0..999999999999"], "over the limit"),
        (["seed=1..200", "train.steps=1..200"], "40,000 runs"),
        ([], "name a key"),
    ],
)
def test_bad_keys_are_refused_before_any_run(command, started, capsys, keys, message):
    assert command(*keys) == 2
    assert message in capsys.readouterr().err
    assert not started


def test_values_are_split_only_at_top_level_commas():
    keys = ["methods=adjoint,backprop", "data.observe=[a,b],[c]", 'data.separator=",",;']
    grid = Grid.parse([*keys, "seed=0..1,1,7"])
    assert list(grid.axes.values()) == [
        ["adjoint,backprop"],
        ["[a,b]", "[c]"],
        ['","', ";"],
        ["0", "1", "7"],
    ]
    assert grid.compared == ["data.observe", "data.separator"]
    assert len({point.folder_name for point in grid.points()}) == 12
    assert "/" not in Grid.parse(["data.path=../../x.csv"]).points()[0].folder_name


class Page(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_a_sweep(tmp_path, capsys):
    notes = ["=1+1", "<i>$x_$\x1b[31m", "-1"]
    row = {"method": "adjoint", "run": "r", "failure": None, "train_loss": 1.0}
    rows = [row | {"arguments.note": note} for note in notes]
    write_results(tmp_path, Grid({"arguments.note": notes}), rows)
    assert pd.read_csv(tmp_path / "runs.csv")["arguments.note"].tolist() == ["'=1+1", *notes[1:]]
    assert "\x1b" not in capsys.readouterr().out
    assert "i" not in Page((tmp_path / "report.html").read_text("utf-8")).tags


@pytest.fixture
def run_folder(swept, tmp_path):
    return shutil.copytree(
        next(swept.glob("out/runs/*seed=0*/summary.json")).parent, tmp_path / "r"
    )


def test_the_report_holds_the_whole_run(run_folder):
    summary = json.loads((run_folder / "summary.json").read_text())
    summary["methods"]["adjoint"] |= {"accuracy": 0.875, "parameters": {"<b>k": [1.5, 2.5]}}
    summary["methods"]["backsolve"] = {"status": "failed", "failure": "at step 3: <i>drift"}
    (run_folder / "summary.json").write_text(json.dumps(summary))
    page = Page(write_report(run_folder).read_text("utf-8"))
    for text in ("0.64", "0.875", "<b>k", "[1.5, 2.5]", "backsolve failed at step 3", MARKUP):
        assert text in page.text
    assert not page.tags & {"script", "b", "i", "link"}
    embedded = {
        base64.b64decode(link.removeprefix("data:image/png;base64,")) for link in page.links
    }
    assert embedded == {plot.read_bytes() for plot in run_folder.glob("plots/*.png")} != set()


def test_a_folder_without_a_run_has_no_report(tmp_path):
    with pytest.raises(ValueError, match="no finished run"):
        write_report(tmp_path)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_report_opens_alone_in_a_browser(run_folder, tmp_path):
    alone = tmp_path / "alone.html"
    shutil.move(write_report(run_folder), alone)
    shutil.rmtree(run_folder)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [f"--{flag}" for flag in flags.split()] + [f"--user-data-dir={tmp_path / 'user'}"]
    shown = subprocess.run(
        ["chromium", *arguments, alone.as_uri()], capture_output=True, timeout=120, check=True
    ).stdout.decode()
    assert "<title>Run r</title>" in shown
    assert MARKUP in Page(shown).text
