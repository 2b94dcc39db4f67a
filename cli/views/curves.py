"""Line charts made of characters: the loss curves, and anything else that changes with training."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import amount
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import ASCII, Lines, Screen

Point = tuple[float, float]
Cell = tuple[int, int]  # row and column
Curve = tuple[str, str, list[Point]]  # a colour; "line", "rings" or "mark"; and places in cells

CURVES = "curves"  # in a picture, the key in a style's meta data for the SVG writer to draw from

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
    ruled: bool = True  # False leaves out the horizontal axis, for a chart that stands on another
    tag_room: int = 0  # cells kept free on the right; stacked charts line up if theirs are equal

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines(Screen(options.max_width)):
            if options.ascii_only:
                line.plain = line.plain.translate(ASCII)
            yield line

    def lines(self, screen: Screen) -> Lines:
        if not any(series.points for series in self.series):
            return []
        width = max(8, min(screen.width, _WIDEST) - _MARGIN - 1 - self.tag_room)
        curves, (low, high) = self._curves(width), self._range()
        cells = {} if screen.picture else _as_characters(curves, self.height)
        cells |= self._tags(width)
        lines = self._legend(screen)
        for row in range(self.height):
            value = high - (high - low) * row / (self.height - 1)
            number = f"{value:z{self.number_format}}" if row % 2 == 0 else ""
            line = Text(f"{number:>{_MARGIN - 2}} │", theme.MUTED)
            if screen.picture and row == 0:
                line.stylize(Style.from_meta({CURVES: curves}), len(line) - 1)
            drawn = (cells.get((row, column), (" ", "")) for column in range(width + self.tag_room))
            for colour, run in itertools.groupby(drawn, key=lambda cell: cell[1]):
                line.append("".join(character for character, _ in run), colour)
            line.rstrip()
            lines.append(line)
        ruler = Text(f"{'└':>{_MARGIN}}{self._ruler(width)}", theme.MUTED)
        return lines + [ruler] * self.ruled

    def _legend(self, screen: Screen) -> Lines:
        lines = [Text.assemble((self.title, theme.HEADING if self.detail else theme.MUTED))]
        names = sum(len(series.name) + 5 for series in self.series if series.name)
        if self.detail and len(self.title) + 2 + len(self.detail) + names <= screen.width:
            lines[0].append(f"  {self.detail}", theme.MUTED)
        for series in self.series:
            if series.name:
                sign = "●" if series.rings else "━━" if screen.picture else "⠒⠒"
                item = Text(f"{sign} {visible(series.name)}", series.colour)
                item.truncate(screen.width, overflow="ellipsis")
                if lines[-1].cell_len + 2 + item.cell_len > screen.width:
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
        """In cells from the left: from the first dot of the first cell to the last of the last."""
        return 0.25 + (x / last) ** (0.5 if self.stretched else 1) * (width - 0.5)

    def _placed(self, points: Sequence[Point], width: int) -> list[Point]:
        """In cells from the top left. Each row's number stands for the middle of that row."""
        last, (low, high) = self._last(), self._range()
        placed = [
            (self._across(x, last, width), 0.5 + (high - y) / (high - low) * (self.height - 1))
            for x, y in points
        ]
        # A line that starts above the chart is drawn from where it comes in.
        inside = next((i for i, (_, y) in enumerate(placed) if y >= 0), len(placed))
        if 0 < inside < len(placed):
            (x0, y0), (x1, y1) = placed[inside - 1 : inside + 1]
            inside -= 1
            placed[inside] = x0 + (x1 - x0) * y0 / (y0 - y1), 0
        return [(x, max(y, 0)) for x, y in placed[inside:]]

    def _curves(self, width: int) -> list[Curve]:
        marks = (self._across(x, self._last(), width) for x in self.marks)
        curves = [(theme.MUTED, "mark", [(x, 0.0), (x, float(self.height))]) for x in marks]
        for series in self.series:
            if points := self._placed(series.points, width):
                curves.append((series.colour, "rings" if series.rings else "line", points))
        return curves

    def _tags(self, width: int) -> dict[Cell, tuple[str, str]]:
        """Each on the free row that is nearest to the end of its line."""
        tagged = [series for series in self.series if series.tag and series.points]
        ends = [(self._placed(series.points, width)[-1], series) for series in tagged]
        cells: dict[Cell, tuple[str, str]] = {}
        free = list(range(self.height))
        for (x, y), series in sorted(ends, key=lambda end: end[0][1])[: self.height]:
            free.remove(row := min(free, key=lambda row: (abs(row - int(y)), -row)))
            cells |= {(row, int(x) + 2 + i): (c, series.colour) for i, c in enumerate(series.tag)}
        return cells

    def _ruler(self, width: int) -> str:
        """The horizontal axis, with each round number centred on its place."""
        last = self._last()
        ending = f" step {_short(last)}" if self.unit == "step" else f" {_short(last)} {self.unit}"
        ruler, room = "", width - len(ending)
        for tick in _ticks(last, self.stretched):
            label = f" {_short(tick)} "
            start = int(self._across(tick, last, width)) - len(label) // 2
            if len(ruler) + 2 <= start <= room - len(label) - 2:
                ruler = ruler.ljust(start, "─") + label
        return ruler.ljust(room, "─") + ending


def _as_characters(curves: list[Curve], height: int) -> dict[Cell, tuple[str, str]]:
    """The character and the colour of each cell that is not empty."""
    cells: dict[Cell, tuple[str, str]] = {}
    for colour, kind, points in curves:
        if kind == "line":
            drawn = braille(_joined([(2 * x, 4 * y) for x, y in points]))
        elif kind == "rings":
            drawn = {(int(y), int(x)): "●" for x, y in points}
        else:
            drawn = {(row, int(points[0][0])): "┊" for row in range(height)}
        cells |= {cell: (character, colour) for cell, character in drawn.items()}
    return cells


def braille(dots: Iterable[tuple[int, int]]) -> dict[Cell, str]:
    """The characters that show these dots, which are counted across and down from the top left.

    >>> braille([(0, 0), (1, 3), (2, 4)])
    {(0, 0): '⢁', (1, 1): '⠁'}
    """
    codes: dict[Cell, int] = {}
    for x, y in dots:
        codes[y // 4, x // 2] = codes.get((y // 4, x // 2), _BRAILLE) | _DOT_BITS[y % 4][x % 2]
    return {cell: chr(code) for cell, code in codes.items()}


def _joined(dots: list[Point]) -> Iterator[tuple[int, int]]:
    """The dots of straight lines from each to the next."""
    for (x0, y0), (x1, y1) in itertools.pairwise(dots[:1] + dots):
        count = max(1, math.ceil(max(abs(x1 - x0), abs(y1 - y0))))
        for i in range(count + 1):
            yield int(x0 + (x1 - x0) * i / count), int(y0 + (y1 - y0) * i / count)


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
