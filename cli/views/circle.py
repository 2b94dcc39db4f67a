"""The embeddings of numbers as a scatter plot, in which a circle may have formed."""

from collections.abc import Mapping

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.canvas import braille
from tfm.cli.views.screen import Lines, Screen, paragraphs
from tfm.model.inspection.circle import Circle

_LINES = 17  # a character is about twice as tall as it is wide, so a plot is twice as many across
_COUNTED = 5  # the first few numbers stand out, to show that each is the same turn from the last


def draw_circles(circles: Mapping[int, Circle], screen: Screen) -> Lines:
    """The plots of several steps, side by side."""
    plots = [
        screen.heading(f"Step {step:,}", f"{circle.roundness:.0%} round") + _numbered(circle)
        for step, circle in circles.items()
    ]
    title = screen.heading("Where each number's embedding lies")
    caption = (
        "Each plot shows the plane of the strongest circle in that step's embeddings. "
        "Even random ones come to about 60% round. A dot is a number with no room for its name."
    )
    return paragraphs(title, screen.beside(plots, 4), screen.caption(caption))


def ring_of_dots(circle: Circle, lines: int = 11) -> Lines:
    """A small plot without names."""
    cells = braille(_placed(circle, 4 * lines, 4 * lines))
    rows = ("".join(cells.get((y, x), " ") for x in range(2 * lines)) for y in range(lines))
    title = Text(f"embeddings: {circle.roundness:.0%} round", theme.MUTED)
    return [title, *(Text(row, theme.GOOD) for row in rows)]


def _placed(circle: Circle, across: int, down: int) -> list[tuple[int, int]]:
    """Each number's column and row, on a grid of this size."""
    shares = (circle.points / np.abs(circle.points).max() * (1, -1) + 1) / 2
    return [(x, y) for x, y in np.rint(shares * (across - 1, down - 1)).astype(int).tolist()]


def _numbered(circle: Circle) -> Lines:
    width = 2 * _LINES + 3
    grid = [[(" ", "")] * width for _ in range(_LINES)]
    places = _placed(circle, width - 2, _LINES)
    unnamed = []
    for number, (x, y) in enumerate(places):
        name = str(number)
        if all(cell[0] == " " for cell in grid[y][max(0, x - 1) : x + len(name) + 1]):
            style = f"bold {theme.SECOND}" if number < _COUNTED else theme.ACCENT
            grid[y][x : x + len(name)] = [(digit, style) for digit in name]
        else:
            unnamed.append((x, y))
    for x, y in unnamed:
        if grid[y][x][0] == " ":
            grid[y][x] = ("·", theme.MUTED)
    return [Text.assemble(*row) for row in grid]
