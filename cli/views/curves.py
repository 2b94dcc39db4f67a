"""Line charts made of characters: the loss curves, and anything else that changes with training."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import amount
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import ASCII

Point = tuple[float, float]
Cell = tuple[int, int]  # row and column

# One for each of several lines. They differ in brightness too, and suit dark and light pages.
COLOURS = (theme.ACCENT, theme.SECOND, theme.GOOD, "#b076d6", theme.ERROR, "#b3a11f")

_BRAILLE = 0x2800  # a Braille character is a grid of dots, 4 down and 2 across
_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_MARGIN = 7  # cells for the numbers on the left
_WIDEST = 96


@dataclass(frozen=True)
class Series:
    name: str  # for the legend; a series with no name is left out of it
    points: Sequence[Point]
    colour: str
    rings: bool = False  # a ring at each point, in place of a line through them
    tag: str = ""  # written where the line ends, so that it can be told apart without colour


def points_of(rows: Sequence[dict[str, Any]], key: str, along: str = "step") -> list[Point]:
    """One column of metrics.jsonl against another."""
    found = ((row.get(along, 0), row.get(key)) for row in rows)
    return [(x, y) for x, y in found if isinstance(y, int | float) and math.isfinite(y)]


def loss_chart(rows: Sequence[dict[str, Any]], height: int = 9, end: float = 0) -> "Chart":
    """From rows of metrics.jsonl. The axis reaches to step `end`, if that is still to come."""
    train, valid = (points_of(rows, f"{split}_bits_per_byte") for split in ("train", "valid"))
    series = [
        Series("training", train, theme.ACCENT),
        Series("validation", valid, theme.SECOND, rings=True),
    ]
    # The first steps are far worse than the rest, and would flatten all that follows.
    top = max((y for _, y in train[len(train) // 12 :] + valid), default=None)
    return Chart("bits per byte", series, height, end, top=top)


def accuracy_chart(
    rows: Sequence[dict[str, Any]], height: int, end: float = 0, marks: Sequence[int] = ()
) -> "Chart":
    series = [
        Series("training", points_of(rows, "train_accuracy"), theme.ACCENT),
        Series("validation", points_of(rows, "valid_accuracy"), theme.SECOND, rings=True),
    ]
    return Chart("answers right", series, height, end, 0, 1, ".0%", marks=marks)


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]  # later ones are drawn over earlier ones
    height: int = 9
    end: float = 0  # the horizontal axis reaches at least this far
    bottom: float | None = None  # of the vertical axis; by default the lowest and highest values
    top: float | None = None
    number_format: str = ".2f"
    detail: str = ""  # follows the title, if there is room
    unit: str = "step"
    stretched: bool = False  # a square-root axis, which gives the early steps more room
    marks: Sequence[float] = ()  # where to draw upright lines
    tag_room: int = 0  # cells kept free on the right; stacked charts line up if theirs are equal

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines(options.max_width):
            if options.ascii_only:
                line.plain = line.plain.translate(ASCII)
            yield line

    def lines(self, room: int) -> list[Text]:
        if not any(series.points for series in self.series):
            return []
        width = max(8, min(room, _WIDEST) - _MARGIN - 1 - self.tag_room)
        cells, (low, high) = self._cells(width), self._range()
        lines = self._legend(room)
        for row in range(self.height):
            value = high - (high - low) * row / (self.height - 1)
            number = f"{value:z{self.number_format}}" if row % 2 == 0 else ""
            line = Text(f"{number:>{_MARGIN - 2}} │", theme.MUTED)
            drawn = (cells.get((row, column), (" ", "")) for column in range(width + self.tag_room))
            for colour, run in itertools.groupby(drawn, key=lambda cell: cell[1]):
                line.append("".join(character for character, _ in run), colour)
            line.rstrip()
            lines.append(line)
        return [*lines, Text(f"{'└':>{_MARGIN}}{self._ruler(width)}", theme.MUTED)]

    def _legend(self, room: int) -> list[Text]:
        lines = [Text.assemble((self.title, theme.HEADING if self.detail else theme.MUTED))]
        if self.detail and len(self.title) + 2 + len(self.detail) <= room:
            lines[0].append(f"  {self.detail}", theme.MUTED)
        for series in self.series:
            if series.name:
                item = Text(
                    f"{'●' if series.rings else '⠒⠒'} {visible(series.name)}", series.colour
                )
                item.truncate(room, overflow="ellipsis")
                if lines[-1].cell_len + 2 + item.cell_len > room:
                    lines.append(item)
                else:
                    lines[-1] = Text.assemble(lines[-1], "  ", item)
        return lines

    def _range(self) -> tuple[float, float]:
        values = [y for series in self.series for _, y in series.points]
        low = min(values) if self.bottom is None else self.bottom
        high = max(values) if self.top is None else self.top
        return low, max(high, low + 0.08)  # any less, and the numbers on the axis would repeat

    def _last(self) -> float:
        return max(1, self.end, *(x for series in self.series for x, _ in series.points))

    def _across(self, x: float, last: float, width: int) -> float:
        """In dots, from the left."""
        return (x / last) ** (0.5 if self.stretched else 1) * (2 * width - 1)

    def _cells(self, width: int) -> dict[Cell, tuple[str, str]]:
        """The character and the colour of each cell that is not empty."""
        last, (low, high) = self._last(), self._range()
        cells: dict[Cell, tuple[str, str]] = {}
        for x in self.marks:
            column = round(self._across(x, last, width)) // 2
            cells |= {(row, column): ("┊", theme.MUTED) for row in range(self.height)}
        tags = []
        for series in self.series:
            # In dots from the top left. 1.5 is the middle of the first row, where its number is.
            dots = [
                (
                    self._across(x, last, width),
                    1.5 + (high - y) / (high - low) * 4 * (self.height - 1),
                )
                for x, y in series.points
            ]
            if series.rings:
                cells |= {(round(y) // 4, round(x) // 2): ("●", series.colour) for x, y in dots}
            else:
                line = braille(_joined(dots, longest=4 * width)).items()
                cells |= {cell: (character, series.colour) for cell, character in line}
            if series.tag and dots:
                tags.append((round(dots[-1][1]) // 4, round(dots[-1][0]) // 2 + 2, series))
        free = list(range(self.height))
        for wanted, column, series in sorted(tags, key=lambda tag: tag[0])[: self.height]:
            free.remove(row := min(free, key=lambda row: (abs(row - wanted), -row)))
            cells |= {(row, column + i): (c, series.colour) for i, c in enumerate(series.tag)}
        return cells

    def _ruler(self, width: int) -> str:
        """The horizontal axis, with each round number centred on its place."""
        last = self._last()
        ending = f" {self.unit} {_short(last)}"
        ruler, room = "", width - len(ending)
        for tick in _ticks(last, self.stretched):
            label = f" {_short(tick)} "
            start = round(self._across(tick, last, width)) // 2 - len(label) // 2
            if len(ruler) + 2 <= start <= room - len(label) - 2:
                ruler = ruler.ljust(start, "─") + label
        return ruler.ljust(room, "─") + ending


def braille(dots: Iterable[tuple[int, int]]) -> dict[Cell, str]:
    """The characters that show these dots, which are counted across and down from the top left.

    >>> braille([(0, 0), (1, 3), (2, 4)])
    {(0, 0): '⢁', (1, 1): '⠁'}
    """
    codes: dict[Cell, int] = {}
    for x, y in dots:
        codes[y // 4, x // 2] = codes.get((y // 4, x // 2), _BRAILLE) | _DOT_BITS[y % 4][x % 2]
    return {cell: chr(code) for cell, code in codes.items()}


def braille_dots(text: str) -> Iterator[tuple[int, int]]:
    """The inverse of `braille`, for one line of text.

    >>> list(braille_dots("a⢁"))
    [(2, 0), (3, 3)]
    """
    for index, character in enumerate(text):
        if 0 < (bits := ord(character) - _BRAILLE) < 256:
            left = 2 * cell_len(text[:index])
            yield from ((left + x, y) for y in range(4) for x in (0, 1) if bits & _DOT_BITS[y][x])


def _joined(dots: list[Point], longest: int) -> Iterator[tuple[int, int]]:
    """The dots of straight lines from each to the next, at most `longest` for each line."""
    for (x0, y0), (x1, y1) in itertools.pairwise(dots[:1] + dots):
        count = min(longest, max(1, math.ceil(max(abs(x1 - x0), abs(y1 - y0)))))
        for i in range(count + 1):
            yield round(x0 + (x1 - x0) * i / count), round(y0 + (y1 - y0) * i / count)


def _ticks(last: float, stretched: bool) -> list[int]:
    """
    >>> _ticks(400, stretched=False), _ticks(400, stretched=True)
    ([100, 200, 300], [5, 10, 20, 50, 100, 200])
    """
    round_numbers = [digit * 10**power for power in range(19) for digit in (1, 2, 5)]
    if stretched:
        return [number for number in round_numbers if last / 100 <= number < last]
    gap = next((number for number in round_numbers if number >= last / 6), round_numbers[-1])
    return list(range(gap, math.ceil(last), gap))


def _short(number: float) -> str:
    return f"{round(number):,}" if number < 1e6 else amount(number)
