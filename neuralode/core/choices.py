"""The message for a name that is not among the valid ones."""

import difflib
from collections.abc import Iterable

MOST_LISTED = 20


def nearest(name: object, choices: Iterable[object], cutoff: float = 0.6) -> str | None:
    by_lower_case = {str(choice).lower(): str(choice) for choice in choices}
    matches = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: object, choices: Iterable[object]) -> str:
    """The end of an error message: the nearest choice, or else the first few."""
    choices = list(choices)
    match = nearest(name, choices)
    return f"did you mean {match!r}?" if match else _listed(choices)


def unknown_choice(what: str, given: str, choices: Iterable[str]) -> str:
    """A whole message, which lists the choices whether or not one is near."""
    choices = list(choices)
    match = nearest(given, choices, cutoff=0.4)
    hint = f"did you mean {match!r}? " if match else ""
    return f"unknown {what} {given!r}: {hint}{_listed(choices)}"


def _listed(choices: list) -> str:
    if not choices:
        return "there are none to choose from"
    more = f" and {len(choices) - MOST_LISTED} more" if len(choices) > MOST_LISTED else ""
    return f"choose from {', '.join(map(str, choices[:MOST_LISTED]))}{more}"
