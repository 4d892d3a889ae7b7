"""One HTML file that needs nothing beside it. All text is escaped, and no script can run."""

import base64
import html
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from neuralode.storage.files import atomic_write

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2127; background: white;
       max-width: 84rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; }
h1, p { overflow-wrap: anywhere; }
h2 { margin: 2rem 0 .6rem; font-size: 1.2rem; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #dde1e6; text-align: left;
         vertical-align: top; }
thead th { border-bottom: 2px solid #8a939e; }
.numbers td + td, .numbers th + th { text-align: right; }
.problem { padding: .5rem .8rem; border-left: 4px solid #b3261e; background: #fcf0ef; }
figure { display: inline-block; vertical-align: top; margin: 0 1rem 1.5rem 0; }
figcaption, summary { font-weight: 600; }
details { margin: .6rem 0; }
img { max-width: 100%; }
"""


def heading(text: str) -> str:
    return f"<h2>{html.escape(text)}</h2>"


def paragraph(text: str, problem: bool = False) -> str:
    return ('<p class="problem">' if problem else "<p>") + f"{html.escape(text)}</p>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = True) -> str:
    frame = pd.DataFrame(list(rows), columns=list(header))
    style = "numbers" if numbers else None
    markup = frame.to_html(index=False, border=0, escape=True, classes=style, justify="left")
    return f'<div class="table">{markup}</div>'


def folded(title: str, part: str) -> str:
    return f"<details><summary>{html.escape(title)}</summary>{part}</details>"


def picture(png: Path, caption: str) -> str:
    data, text = base64.b64encode(png.read_bytes()).decode(), html.escape(caption)
    return (
        f"<figure><figcaption>{text}</figcaption>"
        f'<img alt="{text}" src="data:image/png;base64,{data}"></figure>'
    )


def write_page(path: Path, title: str, parts: Iterable[str]) -> Path:
    """`parts` come from the functions above."""
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style></head>",
        f"<body><h1>{html.escape(title)}</h1>",
        *parts,
        "</body></html>\n",
    ]
    with atomic_write(path) as file:
        file.write("\n".join(lines).encode(errors="replace"))
    return path
