"""What an audit found, and how it prints."""

import dataclasses
import html
import textwrap
from typing import Any, Literal

from jaxtyping import PyTree

LEAVES_SHOWN = 20
TEXT_WIDTH = 80
Table = list[list[str]]


@dataclasses.dataclass(frozen=True)
class MethodResult:
    """One gradient method. A method that failed has only its verdict and reason."""

    verdict: Literal["ok", "wrong", "failed", "unchecked"]
    reason: str = ""
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # relative, for each leaf
    loss: float | None = None
    gradient: PyTree = None
    forward_evaluations: int | None = None  # of the field, summed over samples and solves
    backward_evaluations: int | None = None  # None if the method makes no backward solve
    seconds: float | None = None  # for one value and gradient
    compile_seconds: float | None = None
    memory_bytes: int | None = None  # the compiled program's working memory
    backend: str | None = None  # the engine that ran it

    @property
    def ok(self) -> bool:
        return self.verdict == "ok"

    @property
    def error(self) -> float | None:
        """The relative error of the worst leaf."""
        return max(self.errors.values(), default=None)


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit`. Print it, or look a method up: `result["adjoint"].ok`."""

    methods: dict[str, MethodResult]
    tolerance: float
    finite_differences: Literal["agree", "disagree", "inconclusive", "failed"]
    reference_loss: float | None = None
    reference: PyTree = None
    near_zero: tuple[str, ...] = ()  # leaves whose error is measured against a stand-in
    notes: tuple[str, ...] = ()

    def __getitem__(self, method: str) -> MethodResult:
        return self.methods[method]

    @property
    def ok(self) -> bool:
        """Whether every method passed."""
        return all(result.ok for result in self.methods.values())

    def __repr__(self) -> str:
        blocks = [
            textwrap.fill(block, TEXT_WIDTH) if isinstance(block, str) else _text_table(block)
            for block in self._blocks()
        ]
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        blocks = [
            f"<p>{html.escape(block)}</p>" if isinstance(block, str) else _html_table(block)
            for block in self._blocks()
        ]
        return f"<div>{''.join(blocks)}</div>"

    def _blocks(self) -> list[str | Table]:
        blocks: list[str | Table] = [self._method_table()]
        if self.reference_loss is not None:
            check = self.finite_differences.replace("inconclusive", "are inconclusive")
            blocks.append(
                f"Errors up to {self.tolerance:.2g} pass. They are relative to a tight float64 "
                f"solve; finite differences {check}."
            )
            blocks += self._leaf_blocks()
        blocks += [f"{name}: {r.reason}" for name, r in self.methods.items() if r.reason]
        return blocks + list(self.notes)

    def _method_table(self) -> Table:
        header = [
            "method",
            "verdict",
            "error",
            "fwd evals",
            "bwd evals",
            "time",
            "compile",
            "memory",
            "engine",
        ]
        return [header] + [
            [
                name,
                result.verdict if result.ok else result.verdict.upper(),
                _cell(result.error, "{:.1e}"),
                _cell(result.forward_evaluations, "{:,}"),
                _cell(result.backward_evaluations, "{:,}"),
                _cell(result.seconds, "{:,.2f} ms", 1e3),
                _cell(result.compile_seconds, "{:.1f} s"),
                _cell(result.memory_bytes, "{:,.1f} kB", 1e-3),
                result.backend or "-",
            ]
            for name, result in self.methods.items()
        ]

    def _leaf_blocks(self) -> list[str | Table]:
        columns = {name: r.errors for name, r in self.methods.items() if r.errors}
        if not columns:
            return []
        leaves = list(next(iter(columns.values())))
        by_error = sorted(leaves, key=lambda leaf: -max(e[leaf] for e in columns.values()))
        worst = set(by_error[:LEAVES_SHOWN])
        rows = [
            [leaf + " *" * (leaf in self.near_zero), *(f"{e[leaf]:.1e}" for e in columns.values())]
            for leaf in leaves
            if leaf in worst
        ]
        title = "leaf" if len(rows) == len(leaves) else f"worst {len(rows)} of {len(leaves)} leaves"
        blocks: list[str | Table] = [[[title, *columns], *rows]]
        if worst & set(self.near_zero):
            blocks.append(
                "* The gradient is near zero, so the error is relative to its usual size."
            )
        return blocks


def _cell(value: Any, form: str, factor: float = 1) -> str:
    return "-" if value is None else form.format(value * factor)


def _text_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    )


def _html_table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        sides = ["left"] + ["right"] * (len(cells) - 1)
        return "<tr>{}</tr>".format(
            "".join(
                f'<{tag} style="text-align:{side};padding:.2em .6em">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells)
            )
        )

    body = "".join(row(cells, "td") for cells in table[1:])
    return f"<table><thead>{row(table[0], 'th')}</thead><tbody>{body}</tbody></table>"
