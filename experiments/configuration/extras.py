"""Optional packages, and the command that installs one that is missing."""

import importlib.util
from pathlib import Path

from neuralode.settings.validation import SettingsError


def require(package: str, extra: str) -> Path:
    """The package's folder. It is not imported, so its data files cost nothing to reach."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise SettingsError(
            f"this run needs {package}, of the extra {extra!r}: pip install {package}"
        )
    return Path(spec.origin).parent
