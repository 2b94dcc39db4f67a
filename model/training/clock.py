"""How far along a run is, when to report and save, and when to stop."""

import time

from tfm.model.training.checkpoint import Tally
from tfm.model.training.recipe import Recipe

_REPORT_EVERY = 0.25  # seconds; reading the loss is the only time that we wait for a GPU
_SAVE_EVERY = 120.0  # seconds, at the most, unless saving is slow
_ENDS = 1.1  # seconds for Python to start, for the closing sample, and for Python to exit


class Clock:
    """Progress runs from 0 to 1: by steps, or by the time left less what finishing will take."""

    def __init__(self, recipe: Recipe, tally: Tally, started: float) -> None:
        self.recipe = recipe
        self._origin = started - tally.seconds  # as if all the sittings had been one
        self._save_cost = 0.0  # of validating and saving; a guess until it has been done once
        self._has_saved = False
        self.begin(tally)

    def begin(self, tally: Tally) -> None:
        """The first step is about to be taken."""
        self._began = self._reported = self._saved = time.monotonic()
        self._first_progress = self._progress = tally.progress
        self._first_tokens = tally.tokens

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    @property
    def spare_seconds(self) -> float:
        if self.recipe.seconds is None:
            return float("inf")
        return self.recipe.seconds - self.seconds - _ENDS

    def progress(self, step: int) -> float:
        if self.recipe.steps is not None:
            self._progress = step / self.recipe.steps
        else:
            used = time.monotonic() - self._began
            share = used / max(1e-9, used + max(0.0, self.spare_seconds - self._finishing()))
            self._progress = max(self._progress, 1 - (1 - self._first_progress) * (1 - share))
        return self._progress

    def seconds_left(self) -> float:
        if self.recipe.steps is None:
            return max(0.0, self.spare_seconds)
        pace = (time.monotonic() - self._began) / max(1e-9, self._progress - self._first_progress)
        return pace * (1 - self._progress)

    def report_is_due(self) -> bool:
        return time.monotonic() - self._reported > _REPORT_EVERY

    def report(self, tally: Tally, validation_tokens: int) -> float:
        """Returns the tokens a second of this sitting."""
        self._reported = time.monotonic()
        speed = (tally.tokens - self._first_tokens) / max(1e-6, self._reported - self._began)
        if not self._has_saved:
            self._save_cost = validation_tokens / speed / 2
        return speed

    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved > max(_SAVE_EVERY, 25 * self._save_cost)

    def saved(self, cost: float) -> None:
        self._saved, self._save_cost, self._has_saved = time.monotonic(), cost, True

    def _finishing(self) -> float:
        """One more validation and, for pairs, translating the validation sentences."""
        translating = min(10 * self._save_cost, 0.03 * (self.recipe.seconds or 0)) + 0.3
        return 1.3 * self._save_cost + (translating if self.recipe.task == "pairs" else 0.0)


def crossed(before: float, after: float, parts: int) -> bool:
    """Whether progress passed from one of `parts` equal stretches into another."""
    return int(after * parts + 1e-9) > int(before * parts + 1e-9)
