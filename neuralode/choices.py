"""The message for a name that is not among the valid ones."""

import difflib
from collections.abc import Iterable


def unknown_choice(what: str, given: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    nearest = difflib.get_close_matches(given, choices, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"unknown {what} {given!r}: {hint}choose from {', '.join(choices)}"
