"""Line charts made of characters: the loss curves, and anything else that changes with training."""

import functools
import itertools
import math
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.axes import NUMBER_CELLS, Axis, axis_number
from tfm.cli.views.canvas import Cell, Curve, as_characters, clipped, clipped_outline
from tfm.cli.views.canvas import Point as Point
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import ASCII, Lines, Screen
from tfm.model.storage.record import BITS_PER_BYTE, Metric

CURVES = "curves"  # in a picture, the key in a style's meta data for the SVG writer to draw from

# One for each of several lines. They differ in brightness too, and suit dark and light pages.
COLOURS = (
    *(theme.ACCENT, theme.SECOND, theme.GOOD, "#b076d6", theme.ERROR, "#b3a11f"),
    *("#1fb8b0", "#e573b5", "#6f7df0", "#a5714a", "#7fb52c", "#7f93a8"),
)

_MARGIN = NUMBER_CELLS + 2  # the numbers on the left, a space and the axis
_WIDEST = 96


@dataclass(frozen=True)
class Series:
    name: str  # for the legend; a series with no name is left out of it
    points: Sequence[Point]
    colour: str
    rings: bool = False  # a ring at each point, in place of a line through them
    tag: str = ""  # written where the line ends, so that it can be told apart without colour
    band: Sequence[tuple[float, float, float]] = ()  # shaded: each x with its lowest and highest y
    dashed: bool = False
    diverged: bool = False  # its tag stands in the top right corner, away from the other lines


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def letter_of(index: int) -> str:
    """
    >>> letter_of(0), letter_of(25), letter_of(26)
    ('A', 'Z', 'A2')
    """
    lap, place = divmod(index, 26)
    return string.ascii_uppercase[place] + (str(lap + 1) if lap else "")


def points_of(rows: Sequence[dict[str, Any]], key: str, along: str = "step") -> list[Point]:
    """One column of metrics.jsonl against another."""
    found = ((row.get(along, 0), row.get(key)) for row in rows)
    return [(x, y) for x, y in found if isinstance(y, int | float) and math.isfinite(y)]


def direction(metric: Metric) -> str:
    return "higher is better" if metric.higher_is_better else "lower is better"


def loss_chart(
    rows: Sequence[dict[str, Any]], height: int = 9, end: float = 0, metric: Metric = BITS_PER_BYTE
) -> "Chart":
    """Any metric of metrics.jsonl. The axis reaches to step `end`, if that is still to come."""
    train, valid = (points_of(rows, f"{split}_{metric.name}") for split in ("train", "valid"))
    series = [
        Series("training", train, theme.ACCENT),
        Series("validation", valid, theme.SECOND, rings=True),
    ]
    if metric.is_share:
        return Chart(metric.label, series, height, end, 0, 1, ".0%")
    # A loss is far higher in the first steps than later, which would flatten all that follows.
    top = max((y for _, y in train[len(train) // 12 :] + valid), default=None)
    return Chart(metric.label, series, height, end, top=None if metric.higher_is_better else top)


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
    log_x: bool = False
    log_y: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines(Screen(options.max_width)):
            if options.ascii_only:
                line.plain = line.plain.translate(ASCII)
            yield line

    def lines(self, screen: Screen) -> Lines:
        if not any(series.points for series in self.series):
            return []
        width = max(8, min(screen.width, _WIDEST) - _MARGIN - 1 - self.tag_room)
        curves = self._curves(width)
        cells = {} if screen.picture else as_characters(curves, self.height, screen)
        cells |= self._tags(width)
        lines = self._legend(screen)
        for row in range(self.height):
            value = self._y_axis.value(1 - row / (self.height - 1))
            number = axis_number(value, self.number_format) if row % 2 == 0 else ""
            line = Text(f"{number:>{NUMBER_CELLS}} │", theme.MUTED)
            if screen.picture and row == 0:
                line.stylize(Style.from_meta({CURVES: curves}), len(line) - 1)
            used = max((column + 1 for at, column in cells if at == row), default=0)
            drawn = (cells.get((row, column), (" ", "")) for column in range(used))
            for style, run in itertools.groupby(drawn, key=lambda cell: cell[1]):
                line.append("".join(character for character, _ in run), style)
            lines.append(line)
        if self.ruled:
            ruler = self._x_axis.ruler(width, self.unit)
            lines.append(Text(f"{'└':>{_MARGIN}}{ruler}", theme.MUTED))
        return lines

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

    @functools.cached_property
    def _x_axis(self) -> Axis:
        xs = [x for series in self.series for x, _ in series.points]
        if self.log_x:
            return Axis(min(xs), max(*xs, 1.01 * min(xs)), "log")
        return Axis(0, max(1, self.end, *xs), "root" if self.stretched else "linear")

    @functools.cached_property
    def _y_axis(self) -> Axis:
        ys = [y for series in self.series for _, y in series.points]
        ys += [y for series in self.series for _, *edges in series.band for y in edges]
        if self.log_y:
            ys = [y for y in ys if y > 0] or [1.0]
        low = min(ys) if self.bottom is None else self.bottom
        high = max(ys) if self.top is None else self.top
        if self.log_y and high > 300 * low:  # so that each number on the axis is a power of ten
            gaps, top = self.height // 2, math.ceil(math.log10(high))
            bottom = top - gaps * math.ceil((top - math.log10(low)) / gaps)
            return Axis(10.0**bottom, 10.0**top, "log")
        # In a narrower range than these, the numbers on the axis would repeat.
        if self.log_y:
            return Axis(low, max(high, 1.05 * low), "log")
        return Axis(low, max(high, low + 0.08, low + abs(low) / 1000))

    def _placed(self, points: Iterable[Point], width: int) -> list[Point]:
        """In cells from the top left. Each row's number stands for the middle of that row."""
        rows = self.height - 1
        return [
            (self._x_axis.column(x, width), 0.5 + (1 - self._y_axis.share(y)) * rows)
            for x, y in points
        ]

    def _curves(self, width: int) -> list[Curve]:
        curves: list[Curve] = []
        for series in self.series:
            outline = [(x, high) for x, _, high in series.band]
            outline += [(x, low) for x, low, _ in reversed(series.band)]
            if placed := self._placed(outline, width):
                curves.append((series.colour, "band", clipped_outline(placed, self.height)))
        for mark in self.marks:
            x = self._x_axis.column(mark, width)
            curves.append((theme.MUTED, "mark", [(x, 0.0), (x, float(self.height))]))
        for series in self.series:
            placed = self._placed(series.points, width)
            if series.rings:
                inside = [(x, y) for x, y in placed if 0 <= y <= self.height]
                curves.append((series.colour, "rings", inside))
            else:
                kind = "dashed" if series.dashed else "line"
                curves += [(series.colour, kind, part) for part in clipped(placed, self.height)]
        return [curve for curve in curves if curve[2]]

    def _tags(self, width: int) -> dict[Cell, tuple[str, str]]:
        """Beside the end of each line, in the lines' own order from top to bottom."""
        tagged = [s for s in self.series if s.tag and s.points and not s.diverged]
        ends = [(self._placed(series.points[-1:], width)[0], series) for series in tagged]
        ends += [((width - 1, -1e9), series) for series in self.series if series.diverged]
        ends = sorted(ends, key=lambda end: end[0][1])[-self.height :]
        rows = _spread([math.floor(y) for (_, y), _ in ends], self.height)
        cells: dict[Cell, tuple[str, str]] = {}
        for row, ((x, y), series) in zip(rows, ends, strict=True):
            arrow = "↑" if y < 0 else "↓" if y > self.height else " "  # it has left the chart
            tag = Text((" ✗ " if series.diverged else arrow) + visible(series.tag))
            tag.truncate(width + self.tag_room - int(x) - 1, overflow="ellipsis")
            for column, character in enumerate(tag.plain, start=int(x) + 1):
                cells[row, column] = (character, series.colour)
        return cells


def _spread(wanted: list[int], height: int) -> list[int]:
    """A row of its own for each of these rising numbers, as near to it as the others allow.

    >>> _spread([-3, 4, 4, 4], height=6)
    [0, 3, 4, 5]
    """
    rows: list[int] = []
    for row in wanted:
        rows.append(max(row, rows[-1] + 1 if rows else 0))
    return [min(row, height - len(rows) + index) for index, row in enumerate(rows)]
