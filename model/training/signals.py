"""Ctrl-C and its kin wait until the step has ended and been saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
_ECHO = 1.0  # seconds; torchrun passes on a Ctrl-C that the terminal has sent us already


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects the signals' numbers. A second Ctrl-C quits at once."""
    received: list[int] = []
    times: list[float] = []

    def remember(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and times and time.monotonic() - times[0] > _ECHO:
            raise KeyboardInterrupt
        received.append(number)
        times.append(time.monotonic())

    allowed = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _NAMES if allowed and hasattr(signal, name)]
    before = {
        number: signal.signal(number, remember)
        for number in numbers
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
