"""Every code sample and notebook runs, and every link leads somewhere."""

import json
import re
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest

import neuralode

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("docs/notebooks/*.ipynb"))
SLOW = {"sequences", "flows", "stochastic", "stiff", "adjoint_against_backprop", "first_neural_ode"}


def marked(page):
    return pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW))


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """Holds made-up files under the names that the samples read."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    t = np.arange(10.0)
    pelts = {"Year": 1900 + t, "Hare": 40 + 20 * np.cos(t), "Lynx": 20 + 9 * np.sin(t)}
    pd.DataFrame(pelts).to_csv("pelts.csv", index=False)
    conc = 8 * (np.exp(-0.08 * t) - np.exp(-1.5 * t))
    trial = pd.concat(
        pd.DataFrame({"Subject": i, "Dose": 4 * i, "Time": t, "conc": i * conc}) for i in (1, 2)
    )
    for name in ("trial.csv", "Theoph.csv"):
        trial.to_csv(name, index=False)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", [marked(x) for x in PAGES if samples(x)])
def test_samples_run(page, monkeypatch):
    fit = neuralode.fit
    brief = {"steps": 20, "segment": 0, "grow_horizon": False}  # test_fit.py trains in earnest
    monkeypatch.setattr(
        neuralode, "fit", lambda *args, **kw: fit(*args, **kw, **({} if args[1:] else brief))
    )
    names = {"neuralode": neuralode}
    for sample in samples(page):
        if "import nnx" in sample:  # Flax uses JAX's internals, so it can lag behind a new release
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(sample, names)
    assert len(names) > 2


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.parametrize("notebook", [marked(x) for x in NOTEBOOKS])
def test_notebook_runs(notebook):
    cells = json.loads(notebook.read_bytes())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert "assert " in code
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`|\n    [^\n]*", "", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in neuralode.__all__ if not re.search(rf"`{name}\b", text)] == []
