"""How far along a run is, when to validate, and when to stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from tfm.model.training.checkpoint import Tally
from tfm.model.training.recipe import Recipe

_SAVE_EVERY = 120.0  # seconds, at the most, unless saving is slow


class Clock:
    """Progress runs from 0 to 1: by steps, or by the time left less what finishing will take."""

    def __init__(self, recipe: Recipe, tally: Tally, started: float) -> None:
        self.recipe = recipe
        self.reserve = 0.0  # seconds kept back for the last validation, the save and the summary
        self._origin = started - tally.seconds  # as if all the sittings had been one
        self._first_progress = self._progress = tally.progress
        self._began = self._saved = time.monotonic()
        self._save_cost = 0.0

    def begin(self) -> None:
        """Progress counts from here, the first step."""
        self._began = time.monotonic()

    @property
    def has_saved(self) -> bool:
        return self._save_cost > 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    @property
    def spare_seconds(self) -> float:
        return float("inf") if self.recipe.seconds is None else self.recipe.seconds - self.seconds

    def progress(self, step: int) -> float:
        if self.recipe.steps is not None:
            self._progress = step / self.recipe.steps
        else:
            used = time.monotonic() - self._began
            share = used / max(1e-9, used + max(0.0, self.spare_seconds - self.reserve))
            reached = 1 - (1 - self._first_progress) * (1 - share)
            self._progress = max(self._progress, reached)
        return self._progress

    def seconds_left(self) -> float:
        if self.recipe.steps is None:
            return max(0.0, self.spare_seconds)
        pace = (time.monotonic() - self._began) / max(1e-9, self._progress - self._first_progress)
        return pace * (1 - self._progress)

    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved > max(_SAVE_EVERY, 50 * self._save_cost)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._saved = time.monotonic()
        self._save_cost = self._saved - began


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the step can end and be saved. A second Ctrl-C quits."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def remember(number: int, frame: FrameType | None) -> None:
        # A wrapper such as torchrun passes on a Ctrl-C that the terminal has sent us already.
        if number == signal.SIGINT and received and time.monotonic() - first[0] > 1:
            raise KeyboardInterrupt
        first.append(time.monotonic())
        received.append(number)

    first: list[float] = []
    names = [name for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [getattr(signal, name) for name in names]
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
