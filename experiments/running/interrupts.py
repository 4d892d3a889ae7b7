"""Makes Ctrl-C stick."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

SECONDS_BETWEEN_REPEATS = 0.2


@contextlib.contextmanager
def insistent_interrupts() -> Iterator[None]:
    """Repeats a `KeyboardInterrupt` until it gets out.

    Python drops one that is raised in a finaliser or a garbage collector's callback, and an
    extension module that is loading turns it into another error.
    """
    pressed, over = threading.Event(), threading.Event()

    def repeat() -> None:
        while not over.wait(SECONDS_BETWEEN_REPEATS):
            _thread.interrupt_main()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not pressed.is_set():
            pressed.set()
            threading.Thread(target=repeat, daemon=True).start()
        if not (over.is_set() or _is_winding_up()):
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        over.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed.is_set():
            raise KeyboardInterrupt


def _is_winding_up() -> bool:
    """Whether an interrupt is being handled, as by saving a checkpoint."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
