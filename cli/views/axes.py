"""The axes of a chart: where a number lies, and which numbers are written on them."""

import math
from dataclasses import dataclass
from typing import Literal

from tfm.cli.views.facts import amount

Scale = Literal["linear", "root", "log"]  # a square-root axis gives the early steps more room

NUMBER_CELLS = 5  # the widest number on a vertical axis
_ROUND_NUMBERS = [digit * 10**power for power in range(25) for digit in (1, 2, 5)]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    scale: Scale = "linear"

    def share(self, value: float) -> float:
        """How far along the axis a value lies: 0 at its low end, and 1 at its high end."""
        if self.scale == "log":
            return math.log(max(value, 1e-300) / self.low) / math.log(self.high / self.low)
        share = (value - self.low) / (self.high - self.low)
        return math.sqrt(share) if self.scale == "root" else share

    def value(self, share: float) -> float:
        """The inverse of `share`."""
        if self.scale == "log":
            return float(self.low * (self.high / self.low) ** share)
        return self.low + (self.high - self.low) * (share**2 if self.scale == "root" else share)

    def ticks(self) -> list[int]:
        """
        >>> Axis(0, 400).ticks(), Axis(0, 400, "root").ticks()
        ([100, 200, 300], [5, 10, 20, 50, 100, 200])
        """
        if self.scale != "linear":
            first = self.low if self.scale == "log" else self.high / 100
            return [number for number in _ROUND_NUMBERS if first <= number < self.high]
        gap = next((n for n in _ROUND_NUMBERS if n >= self.high / 6), _ROUND_NUMBERS[-1])
        return list(range(gap, math.ceil(self.high), gap))

    def ruler(self, width: int, unit: str) -> str:
        """A horizontal axis, with each round number centred on its place."""
        last = _short(self.high)
        ending = f" {unit} {last}" if unit in ("step", "layer") else f" {last} {unit}"
        ruler = f" {_short(self.low)} " if self.scale == "log" or unit == "layer" else ""
        room = width - len(ending)
        for tick in self.ticks():
            label = f" {_short(tick)} "
            start = int(self.column(tick, width)) - len(label) // 2
            if len(ruler) + 2 <= start <= room - len(label) - 2:
                ruler = ruler.ljust(start, "─") + label
        return (ruler.ljust(room, "─") + ending)[-width:]

    def column(self, value: float, width: int) -> float:
        """In cells from the left: from the first dot of the first cell to the last of the last."""
        return 0.25 + self.share(value) * (width - 0.5)


def axis_number(value: float, number_format: str) -> str:
    """In the given format or, if that is too wide, with fewer digits.

    >>> [axis_number(value, ".3g") for value in (2.413, 0.01234, 12345.0, 3e-9)]
    ['2.41', '0.012', '1e+04', '3e-09']
    """
    spellings = [f"{value:z{form}}" for form in (number_format, ".3g", ".2g", ".1g", ".0e")]
    return next((text for text in spellings if len(text) <= NUMBER_CELLS), spellings[-1])


def _short(number: float) -> str:
    if number >= 1e12:
        return f"{number:.1e}".replace("e+", "e").replace(".0e", "e")
    return f"{round(number):,}" if number < 1e5 else amount(number)
