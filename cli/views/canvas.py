"""Lines, rings and bands as characters. Places are counted in cells from the top left."""

import itertools
import math
from collections.abc import Iterable, Iterator

from rich.color import Color, blend_rgb

from tfm.cli.views.screen import Screen

Point = tuple[float, float]
Cell = tuple[int, int]  # row and column
# A colour; "line", "dashed", "rings", "band" or "mark"; and places in cells.
Curve = tuple[str, str, list[Point]]

_BRAILLE = 0x2800  # a Braille character is a grid of dots, 4 down and 2 across
_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_BAND_OPACITY = 0.18  # as in a picture


def clipped(points: list[Point], height: int) -> list[list[Point]]:
    """The parts of a line that lie inside the chart.

    >>> clipped([(0, -2), (2, 2), (4, -2)], height=9)
    [[(1.0, 0), (2, 2), (3.0, 0)]]
    """
    parts = itertools.groupby(_with_crossings(points, height), lambda p: 0 <= p[1] <= height)
    return [list(part) for is_inside, part in parts if is_inside]


def clipped_outline(points: list[Point], height: int) -> list[Point]:
    return [(x, min(max(y, 0), height)) for x, y in _with_crossings(points, height)]


def _with_crossings(points: list[Point], height: int) -> Iterator[Point]:
    """The points of a line, and those where it crosses the top or the bottom of the chart."""
    yield from points[:1]
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        for edge in sorted((0, height), reverse=y0 > y1):
            if min(y0, y1) < edge < max(y0, y1):
                yield x0 + (x1 - x0) * (edge - y0) / (y1 - y0), edge
        yield x1, y1


def as_characters(curves: list[Curve], height: int, screen: Screen) -> dict[Cell, tuple[str, str]]:
    """The character and the style of each cell that is not empty."""
    cells: dict[Cell, tuple[str, str]] = {}
    backgrounds: dict[Cell, str] = {}
    for colour, kind, points in curves:
        dots = [(2 * x, min(4 * y, 4 * height - 1)) for x, y in points]
        if kind == "band" and screen.palette:
            tint = _tint(colour, screen.palette.page)
            backgrounds |= dict.fromkeys(_covered(dots), tint)
            continue
        if kind == "band":
            drawn = dict.fromkeys(_covered(dots), "░")
        elif kind == "rings":
            drawn = {(int(y) // 4, int(x) // 2): "●" for x, y in dots}
        elif kind == "mark":
            drawn = {(row, int(points[0][0])): "┊" for row in range(height)}
        else:
            drawn = braille((x, y) for x, y in _joined(dots) if kind == "line" or x % 4 < 2)
        cells |= {cell: (character, colour) for cell, character in drawn.items()}
    for cell, tint in backgrounds.items():
        character, colour = cells.get(cell, (" ", ""))
        cells[cell] = (character, f"{colour} on {tint}")
    return cells


def _covered(outline: list[Point]) -> list[Cell]:
    """The cells whose middle is inside a band. A band thinner than a cell may cover none."""
    heights: dict[int, list[int]] = {}
    for x, y in _joined(outline):
        if x % 2 == 0:
            heights.setdefault(x // 2, []).append(y)
    return [
        (row, column)
        for column, ys in heights.items()
        for row in range((min(ys) + 2) // 4, (max(ys) + 2) // 4)
    ]


def _tint(colour: str, page: str) -> str:
    ink, paper = (Color.parse(name).get_truecolor() for name in (colour, page))
    return blend_rgb(paper, ink, _BAND_OPACITY).hex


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
