"""When training reports, saves and stops: by the budget, or on a signal such as Ctrl-C."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING

from tfm.model.storage.record import Recipe

if TYPE_CHECKING:  # the stopwatch starts before torch is imported
    from tfm.model.training.checkpoint import TrainState

# All in seconds.
_REPORT_EVERY = 0.25  # reading the loss is the only time that training waits for a GPU
_SAVE_EVERY = 120.0  # the most work that a crash can lose, unless saving is slow
_START_AND_EXIT = 1.1  # measured: Python's start, the closing sample, and Python's exit
_TICK = 0.2  # how often the stopwatch looks, and so the most that it can be wrong about a pause
_SHORTEST_PAUSE = 1.0  # a busy machine may keep a thread waiting for less than this
_ECHO = 1.0  # torchrun passes on a Ctrl-C that the terminal has sent already


class Stopwatch:
    """Counts the seconds for which this process has been running, without Ctrl-Z or sleep.

    No clock of the system does that everywhere. So a thread reads the time five times a second,
    and a gap between readings in which the process used almost no CPU time is a pause.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._wall, self._cpu = time.monotonic(), time.process_time()
        self._lock = threading.Lock()

    def read(self) -> float:
        with self._lock:
            wall, cpu = time.monotonic(), time.process_time()
            gap, worked = wall - self._wall, cpu - self._cpu
            # A call that holds Python's lock also delays the thread, but it uses the CPU.
            paused = gap > _SHORTEST_PAUSE and worked < gap / 2
            self._seconds += worked if paused else gap
            self._wall, self._cpu = wall, cpu
            return self._seconds

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()

        def tick() -> None:
            while not done.wait(_TICK):
                self.read()

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            done.set()


class Clock:
    """Progress runs from 0 to 1: by steps, or by the time left less what finishing will take."""

    def __init__(
        self,
        recipe: Recipe,
        state: "TrainState",
        stopwatch: Stopwatch,
        closing: Callable[[float], float],
    ) -> None:
        """`closing` gives the seconds to leave for the end, from those that a validation takes."""
        self.recipe, self._stopwatch, self._closing = recipe, stopwatch, closing
        self._before_resuming = state.seconds
        self._save_cost = 0.0  # of validating and saving; a guess until it has been done once
        self._has_saved = False
        self.begin(state)

    def begin(self, state: "TrainState") -> None:
        """Call this just before the first step."""
        self._began = self._reported = self._saved = self.seconds
        self._first_progress = self._progress = state.progress
        self._first_tokens = state.tokens

    @property
    def seconds(self) -> float:
        """The run's whole running time so far."""
        return self._before_resuming + self._stopwatch.read()

    def spare_seconds(self) -> float:
        if self.recipe.seconds is None:
            return float("inf")
        return self.recipe.seconds - self.seconds - _START_AND_EXIT

    def progress(self, step: int) -> float:
        if self.recipe.steps is not None:
            self._progress = step / self.recipe.steps
        else:
            used = self.seconds - self._began
            left = max(0.0, self.spare_seconds() - self._finishing())
            share = used / (used + left) if left else 1.0
            by_time = 1 - (1 - self._first_progress) * (1 - share)
            by_steps = step / (self.recipe.most_steps or math.inf)
            self._progress = max(self._progress, by_time, by_steps)
        return self._progress

    def seconds_left(self) -> float:
        if self.recipe.steps is None and self.recipe.most_steps is None:
            return max(0.0, self.spare_seconds())
        pace = (self.seconds - self._began) / max(1e-9, self._progress - self._first_progress)
        return pace * (1 - self._progress)

    def report_is_due(self) -> bool:
        return self.seconds - self._reported > _REPORT_EVERY

    def report(self, state: "TrainState", validation_cost: float) -> float:
        """Returns the tokens a second since `begin`. The cost is in tokens of training."""
        self._reported = self.seconds
        speed = (state.tokens - self._first_tokens) / max(1e-6, self._reported - self._began)
        if not self._has_saved:
            self._save_cost = 1.5 * validation_cost / speed  # with a margin for saving
        return speed

    def save_is_due(self) -> bool:
        """Saving may take a 25th of the time at the most."""
        return self.seconds - self._saved > max(_SAVE_EVERY, 25 * self._save_cost)

    def saved(self, cost: float) -> None:
        self._saved, self._save_cost, self._has_saved = self.seconds, cost, True

    def _finishing(self) -> float:
        """One more validation with a margin, and then the objective's samples and report."""
        return 1.3 * self._save_cost + self._closing(self._save_cost)


def crossed(before: float, after: float, parts: int) -> bool:
    """Whether progress passed from one of `parts` equal stretches into another."""
    return int(after * parts + 1e-9) > int(before * parts + 1e-9)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and other requests to stop in a list, so that the step can end and be saved.

    A second Ctrl-C quits at once.
    """
    received: list[int] = []
    times: list[float] = []

    def remember(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and times and time.monotonic() - times[0] > _ECHO:
            raise KeyboardInterrupt
        received.append(number)
        times.append(time.monotonic())

    before = {}
    if threading.current_thread() is threading.main_thread():  # only it may set handlers
        for number in signal.Signals:
            # Leave alone what is ignored, as under nohup, and handlers that Python cannot restore.
            left_alone = (None,) if number == signal.SIGINT else (None, signal.SIG_IGN)
            stops = number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # Ctrl-Break
            if stops and signal.getsignal(number) not in left_alone:
                before[number] = signal.signal(number, remember)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
