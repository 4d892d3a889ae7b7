"""Takes a folder for one run or sweep, so that no other can write to it meanwhile."""

import contextlib
import itertools
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from neuralode.settings.validation import SettingsError

LOCK = ".lock"

Conflict = Callable[[Path], str | None]


@contextlib.contextmanager
def claim_folder(out: Path | None, name: str, conflict: Conflict) -> Iterator[Path]:
    """`out`, or else the first of `runs/NAME`, `runs/NAME-2`, ... that is free of `conflict`."""
    for number in itertools.count(1):
        folder = out or Path("runs", name if number == 1 else f"{name}-{number}")
        if not (reason := "is a file" if folder.is_file() else conflict(folder)):
            with _locked(folder) as ours:
                # Another command may have come and gone since the first look.
                if not (reason := conflict(folder) if ours else "is in use by another command"):
                    yield folder
                    return
        if out:
            raise SettingsError(f"{folder} {reason}; it is untouched, so choose another --out")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """SQLite's is the standard library's one portable lock, and it ends with its process."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / LOCK).touch()  # fails with a plain reason where the folder is read-only
    with contextlib.closing(sqlite3.connect(folder / LOCK, timeout=0.2)) as lock:
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise OSError(f"cannot lock {folder / LOCK}: {error}") from None
            yield False
            return
        try:
            yield True
        finally:
            with contextlib.suppress(OSError):  # bad input leaves no empty folder behind
                if [*folder.iterdir()] == [folder / LOCK]:
                    (folder / LOCK).unlink()
                    for path in made:
                        path.rmdir()
