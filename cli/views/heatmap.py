"""A matrix as coloured cells: with labels and numbers if there is room, max-pooled if not."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.ramps import SHADE_EDGES, SHADES, Scale, filled, halves
from tfm.cli.views.screen import Lines, Screen, fitted, label

Format = Callable[[float], str]
WIDEST_CELL = 4  # for a percentage; a cell is wider only to hold its column's label
LONGEST_LABEL = 9
LABEL_OVERHANG = 3  # past the last column
SLANTED = "slanted"  # the key of a label in a style's meta data, for the SVG writer


@dataclass(frozen=True, eq=False)
class Matrix:
    """Labelled numbers, as views draw them and files hold them."""

    name: str
    values: np.ndarray
    rows: Sequence[str]
    columns: Sequence[str]
    allowed: np.ndarray | None = None  # False where a cell is masked, which is not the same as 0
    signed: bool = False

    def part(self, rows: Sequence[int], columns: Sequence[int]) -> "Matrix":
        cells = np.ix_(np.array(rows, dtype=int), np.array(columns, dtype=int))
        return Matrix(
            self.name,
            self.values[cells],
            [self.rows[i] for i in rows],
            [self.columns[i] for i in columns],
            None if self.allowed is None else self.allowed[cells],
            self.signed,
        )

    def shown(self) -> np.ndarray:
        """The values, with NaN where they are masked."""
        return self.values if self.allowed is None else np.where(self.allowed, self.values, np.nan)


@dataclass(frozen=True)
class HeatMap:
    """A labelled map, and what its caption has to say about it."""

    lines: Lines
    has_numbers: bool = False
    rows_in_line: int = 1  # both are 1 unless it was pooled
    columns_in_cell: int = 1


def percent(value: float) -> str:
    return f"{value * 100:.0f}" if abs(value) >= 0.005 else "·"


def numbered(count: int) -> list[str]:
    return [str(i) for i in range(count)]


def max_pool(values: np.ndarray, down: int, across: int) -> np.ndarray:
    """The largest of each block, so that one strong link survives. A mean would wash it out."""
    values = np.fmax.reduceat(values, range(0, values.shape[0], down), axis=0)
    return np.fmax.reduceat(values, range(0, values.shape[1], across), axis=1)


def cells(
    values: np.ndarray,
    scale: Scale,
    screen: Screen,
    width: int | Sequence[int],
    number: Format | None = None,
    marked: tuple[int, int] | None = None,
) -> Lines:
    """A line for each row, and `width` characters for each value or column. NaN is left empty.

    In colour, the `marked` cell's number is underlined, and shown even if the others have none.
    """
    widths = [width] * values.shape[1] if isinstance(width, int) else width
    ramp = screen.colours(scale) if screen.palette else None

    def cell(value: float, level: int, width: int) -> tuple[str, Style | None]:
        if math.isnan(value):
            return " " * width, None
        digits = number(value) if number else ""
        if ramp is None:
            shade = scale.shade(value)
            faint = shade == SHADES[0]
            return (digits or (shade if faint else shade * min(width, 2))).rjust(width), None
        digits = "" if digits == "·" else digits
        return digits.rjust(width - 1).ljust(width), filled(ramp[level])

    rows = zip(values.tolist(), scale.levels(values).tolist(), strict=True)
    drawn = [list(map(cell, row, levels, widths)) for row, levels in rows]
    if marked and ramp:
        row, column = marked
        text, style = drawn[row][column]
        if not number and len(digits := percent(values[marked])) <= len(text):
            text = digits.rjust(len(text))
        drawn[row][column] = text, Style(bold=True, underline=True) + style
    return list(map(_runs, drawn))


def pixels(values: np.ndarray, scale: Scale, screen: Screen, pool: bool = True) -> Lines:
    """One character across and half a line down for each value, which comes out square.

    Without colour a character holds one value: the larger of the two, or without `pool` the upper.
    """
    if screen.palette is None:
        return cells(max_pool(values, 2, 1) if pool else values[::2], scale, screen, 1)
    ramp = np.array([*screen.colours(scale), None])
    rows = ramp[np.where(np.isnan(values), -1, scale.levels(values))].tolist()
    rows += [[None] * values.shape[1]] * (len(rows) % 2)
    pairs = zip(rows[::2], rows[1::2], strict=True)
    return [_runs(list(map(halves, upper, lower))) for upper, lower in pairs]


def column_labels(names: Sequence[str], cell: int, screen: Screen) -> Lines:
    """Each name over its own column: level if all fit, or else slanted or written downwards."""
    texts = [label(name, LONGEST_LABEL) for name in names]
    longest = max(map(cell_len, texts))
    if longest < cell:
        return [_level_labels(texts, [cell] * len(texts), screen)]
    before = (cell - 1) // 2 if screen.palette else cell - 1
    if screen.picture and cell > 1:
        return _slanted_labels(texts, cell, before, longest)
    columns = [[c if cell_len(c) <= cell else "…" for c in _letters(text)] for text in texts]
    depth = max(map(len, columns))
    columns = [[" "] * (depth - len(letters)) + letters for letters in columns]
    return [
        Text().join(fitted(Text(" " * min(before, cell - cell_len(c)) + c), cell) for c in row)
        for row in zip(*columns, strict=True)
    ]


def _level_labels(texts: Sequence[str], widths: Sequence[int], screen: Screen) -> Text:
    padding = " " if screen.palette else ""  # as `cells` pads its numbers
    pairs = zip(texts, widths, strict=True)
    return Text().join(fitted(Text(text + padding), width, right=True) for text, width in pairs)


def _letters(text: str) -> list[str]:
    """The characters of a text, each with the accents that follow it."""
    letters: list[str] = []
    for character in text:
        letters.append(character if cell_len(character) else letters.pop() + character)
    return letters


def _slanted_labels(texts: Sequence[str], cell: int, before: int, longest: int) -> Lines:
    """Marks that the SVG writer replaces with slanted text, under empty room for that text."""

    def mark(text: str) -> Text:
        return Text.assemble(("·", Style.from_meta({SLANTED: text})))

    marks = Text().join(fitted(Text(" " * before) + mark(x), cell) for x in texts)
    # At the SVG writer's angle, a letter rises by 0.4 of a line and leans by 0.6 of a column.
    leaning = Text(" " * max(0, round(0.6 * cell_len(texts[-1])) - cell // 2)) + mark("")
    return [mark("")] * round(0.4 * longest - 0.4) + [marks + leaning]


def _staircase_labels(matrix: Matrix, body: Lines, cell: int, room: int) -> Lines | None:
    """Under a causal mask each column starts a row lower, so its name fits right on top of it.

    Returns the body under one more line, or None if the matrix has no such staircase.
    """
    if matrix.allowed is None or not matrix.allowed[-1].all():
        return None
    starts = matrix.allowed.argmax(axis=0).tolist()
    if any(after <= start for start, after in itertools.pairwise(starts)):
        return None
    lines = [Text(), *body]
    for column, (start, name) in enumerate(zip(starts, matrix.columns, strict=True)):
        left = column * cell + (cell - 1) // 2
        space = min(LONGEST_LABEL, room - left - 1)
        pointer = Text.assemble(("↓", theme.MUTED), label(name, space) if space > 0 else "")
        lines[start] = fitted(lines[start][:left], left) + pointer
    return lines


def margin_width(names: Sequence[str], screen: Screen) -> int:
    most = 12 if screen.width >= 60 else 8
    return 1 + max((cell_len(label(name, most)) for name in names), default=0)


def framed(
    header: Lines, names: Sequence[str], body: Lines, margin: int, marked: int | None = None
) -> Lines:
    """Put the column labels above a body, and each row's name on its left."""
    texts = [
        Text(label(name, margin - 1), f"bold {theme.ACCENT}" if row == marked else "")
        for row, name in enumerate(names)
    ]
    left = [fitted(text, margin - 1, right=True) + " " for text in texts]
    return [Text(" " * margin) + line for line in header] + [
        Text.assemble(name, line) for name, line in zip(left, body, strict=True)
    ]


def heat_map(
    matrix: Matrix,
    scale: Scale,
    screen: Screen,
    positions: Sequence[int],
    marked: tuple[int, int] | None = None,
) -> HeatMap:
    """Wide cells hold percentages. A map that is too wide is pooled, and ruled with `positions`.

    `marked` is the row and column of a cell that the caption speaks of.
    """
    margin = margin_width(matrix.rows, screen)
    room, count = screen.width - margin, len(matrix.columns)
    if not screen.pool:
        room = max(room, 2 * count + 8)
    texts = [label(name, LONGEST_LABEL) for name in matrix.columns]
    longest = max(map(cell_len, texts))
    uneven = [max(WIDEST_CELL, cell_len(text) + 1) for text in texts]  # each as wide as its label
    # Cells widen to hold their labels if all of them can; else the last label needs some room.
    width = min(WIDEST_CELL, room // count, max(2, (room - LABEL_OVERHANG) // count))
    if (longest + 1) * count <= room:
        width = max(width, longest + 1)
    if not width:
        return _pooled(matrix, scale, screen, positions, margin)
    if width == 3 and matrix.signed:  # −12 and 100 would fill their cells and run together
        width = 2
    body = cells(matrix.shown(), scale, screen, width, percent if width >= 3 else None, marked)
    row = marked[0] if marked else None
    if longest >= width and (stairs := _staircase_labels(matrix, body, width, room)):
        header, body = stairs[:1], stairs[1:]
    elif longest >= width and sum(uneven) <= room and not screen.picture:
        body = cells(matrix.shown(), scale, screen, uneven, percent, marked)
        header = [_level_labels(texts, uneven, screen)]
        return HeatMap(framed(header, matrix.rows, body, margin, row), has_numbers=True)
    else:
        header = column_labels(matrix.columns, width, screen)
    return HeatMap(framed(header, matrix.rows, body, margin, row), has_numbers=width >= 3)


def _pooled(
    matrix: Matrix, scale: Scale, screen: Screen, positions: Sequence[int], margin: int
) -> HeatMap:
    room = screen.width - margin
    step = math.ceil(len(matrix.columns) / room)
    if len(matrix.rows) <= room:  # a short translation of a long source keeps every row
        down, body = 1, cells(max_pool(matrix.shown(), 1, step), scale, screen, 1)
    else:
        down, body = 2 * step, pixels(max_pool(matrix.shown(), step, step), scale, screen)
    ruler = "".join(f"#{position}".ljust(10) for position in positions[:: 10 * step])
    ruler = ruler[: (room - 5) // 10 * 10 + 5].rstrip()  # whole numbers only
    lines = framed([Text(ruler, theme.MUTED)], matrix.rows[::down], body, margin)
    return HeatMap(lines, rows_in_line=down, columns_in_cell=step)


def grid(
    matrix: Matrix,
    scale: Scale,
    screen: Screen,
    corner: str,
    number: Format = percent,
    widest: int = WIDEST_CELL,
) -> Lines:
    """A small matrix whose columns are numbered, as layers and heads are. `corner` says which.

    Cells show their values if there is room for that. If not, a legend follows.
    """
    margin = min(max(map(cell_len, [corner, *matrix.rows])), screen.width // 3) + 1
    width = max(1, min(widest, (screen.width - margin) // len(matrix.columns)))
    has_numbers = width >= WIDEST_CELL
    body = cells(matrix.shown(), scale, screen, width, number if has_numbers else None)
    header = "".join(name.ljust(5 * width) for name in matrix.columns[::5])
    if has_numbers:
        header = _level_labels(matrix.columns, [width] * len(matrix.columns), screen).plain
    lines = [Text(f"{corner:>{margin - 1}} {header}".rstrip(), theme.MUTED)]
    lines += framed([], matrix.rows, body, margin)
    for line in lines:
        line.truncate(screen.width)
    return lines if has_numbers else lines + legend(scale, screen)


def legend(scale: Scale, screen: Screen, masked: bool = False, shades: bool = True) -> Lines:
    """What the colours or the characters stand for. `shades` is False if cells hold numbers."""
    low = -scale.top if scale.signed else 0
    if screen.palette is not None:
        ramp = screen.colours(scale)
        half = len(ramp) // 2
        # A picture draws █ lower than a line, which sets the legend apart from the map above it.
        swatches = [("█", Style(color=x)) if screen.picture else (" ", filled(x)) for x in ramp]
        first, second = _runs(swatches[:half]), _runs(swatches[half:])
        middle = f" {(low + scale.top) / 2:g} "
        items = [Text.assemble(f"{low:g} ", first, middle, second, f" {scale.top:g}")]
    elif shades:
        edges = [f"{edge * scale.top:.2g}" for edge in SHADE_EDGES]
        items = [Text(f"{SHADES[0]} under {edges[0]}")]
        items += [Text(f"{s} {edge}+") for s, edge in zip(SHADES[1:], edges, strict=True)]
        if scale.signed:
            items += [Text(f"- below −{edges[0]}"), Text(f"= below −{edges[2]}")]
    else:
        items = []
    return screen.flow([*items, Text("empty: masked", theme.MUTED)] if masked else items)


def _runs(pieces: Sequence[tuple[str, Style | None]]) -> Text:
    line = Text()
    for style, run in itertools.groupby(pieces, key=lambda piece: piece[1]):
        line.append("".join(text for text, _ in run), style)
    return line
