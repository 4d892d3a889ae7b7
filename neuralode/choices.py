"""The message for a name that is not among the valid ones."""

import difflib
from collections.abc import Iterable

MOST_LISTED = 20


def unknown_choice(what: str, given: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(given.lower(), by_lower_case, n=1, cutoff=0.4)
    hint = f"did you mean {by_lower_case[nearest[0]]!r}? " if nearest else ""
    more = f" and {len(choices) - MOST_LISTED} more" if len(choices) > MOST_LISTED else ""
    return f"unknown {what} {given!r}: {hint}choose from {', '.join(choices[:MOST_LISTED])}{more}"
