"""The loss curves as a chart of characters: training as a line of dots, validation as rings."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from tfm.cli.views import theme

Point = tuple[float, float]

_BRAILLE = 0x2800
_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # 4 rows of 2 in a cell
_AXIS = 7  # cells for the numbers on the left
_WIDEST = 96


def loss_chart(rows: Sequence[dict[str, Any]], height: int = 9, end: float = 0) -> "Chart":
    """From rows of metrics.jsonl. The axis reaches to step `end`, if that is still to come."""

    def points(key: str) -> list[Point]:
        found = ((row["step"], row.get(key)) for row in rows)
        return [(x, y) for x, y in found if isinstance(y, int | float) and math.isfinite(y)]

    return Chart(points("train_bits_per_byte"), points("valid_bits_per_byte"), height, end)


@dataclass
class Chart:
    train: list[Point]
    valid: list[Point]
    height: int
    end: float

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not self.train and not self.valid:
            return
        width = max(8, min(options.max_width, _WIDEST) - _AXIS - 1)
        dot, ring, side, corner, rule = ".o|+-" if options.ascii_only else "⠒●│└─"
        last = max(1, self.end, *(x for x, _ in self.train + self.valid))
        low, high = self._range()
        yield Text.assemble(
            ("bits per byte  ", theme.MUTED),
            (f"{dot * 2} training  ", theme.ACCENT),
            (f"{ring} validation", theme.SECOND),
        )

        def place(point: Point) -> Point:  # in dots, from the top left
            down = (high - point[1]) / (high - low)
            return point[0] / last * (2 * width - 1), 1.5 + down * 4 * (self.height - 1)

        cells = self._line([place(point) for point in self.train], width)
        rings = {(round(y) // 4, round(x) // 2) for x, y in map(place, self.valid)}
        for row in range(self.height):
            value = high - (high - low) * row / (self.height - 1)
            number = f"{value:.2f}" if row % 2 == 0 else ""
            line = Text(f"{number:>{_AXIS - 2}} {side}", theme.MUTED)
            for column, bits in enumerate(cells[row]):
                if (row, column) in rings:
                    line.append(ring, theme.SECOND)
                elif bits:
                    line.append(dot if options.ascii_only else chr(_BRAILLE + bits), theme.ACCENT)
                else:
                    line.append(" ")
            line.rstrip()
            yield line
        label = f" step {round(last):,}"
        yield Text(f"{corner:>{_AXIS}}{rule * (width - len(label))}{label}", theme.MUTED)

    def _range(self) -> tuple[float, float]:
        """The first steps are far worse than the rest, and would flatten all that follows."""
        settled = self.train[len(self.train) // 12 :] + self.valid
        low, high = min(y for _, y in self.train + self.valid), max(y for _, y in settled)
        return low, max(high, low + 0.08)

    def _line(self, points: list[Point], width: int) -> list[list[int]]:
        cells = [[0] * width for _ in range(self.height)]
        for (x0, y0), (x1, y1) in itertools.pairwise(points[:1] + points):
            count = min(4 * width, max(1, math.ceil(max(abs(x1 - x0), abs(y1 - y0)))))
            for i in range(count + 1):
                x, y = round(x0 + (x1 - x0) * i / count), round(y0 + (y1 - y0) * i / count)
                if 0 <= y < 4 * self.height and 0 <= x < 2 * width:
                    cells[y // 4][x // 2] |= _DOT_BITS[y % 4][x % 2]
        return cells
