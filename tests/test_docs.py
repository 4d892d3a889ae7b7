import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["README.md", "docs/solve.md"])
def test_examples_run(page):
    text = (Path(__file__).parents[1] / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    exec("\n".join(block for block in blocks if "read_csv" not in block), {})
