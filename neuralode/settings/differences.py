"""Says how the settings of an earlier run differ from today's."""

import json
from typing import Any


def first_difference(before: Any, now: Any, key: str = "") -> str | None:
    """Describes the first value that differs between two JSON documents, if one does."""
    if isinstance(before, dict) and isinstance(now, dict):
        for name in {**before, **now}:
            path = f"{key}.{name}" if key else name
            if found := first_difference(before.get(name), now.get(name), path):
                return found
        return None
    if before == now or all(value in (None, [], {}) for value in (before, now)):
        return None
    return f"{key} was {json.dumps(before):.60} and is now {json.dumps(now):.60}"
