"""The surface that views draw on. A view is a list of lines, none wider than it."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.ramps import DARK, Palette, Scale, colours, filled
from tfm.cli.views.safe import visible

Lines = list[Text]
Bar = tuple[str | Text, str | Text, float, str]  # a name, a figure, a share of the width, a colour
BLANK = Text()

MIN_WIDTH = 40
PROSE_WIDTH = 100
LARGE_LETTERS_WIDTH = 68  # columns; they fill a slide with letters of about 20 points
# Replacements of the same width, for a terminal that is not UTF-8.
ASCII = str.maketrans(
    "·░▒▓█" "▁▂▃▄▅▆▇" "▏▎▍▌▋▊▉" "┴├╭╮╰╯²↓↑→←…×−√ᵀ✓✗␣│─‖∞",
    ".:+#@" "__--==^" "   ||||" "++++++2v^><~x-/T+!_|-|8",
)  # fmt: skip
ASCII |= str.maketrans("●└┊" + "".join(map(chr, range(0x2801, 0x2900))), "o+:" + "." * 255)


@dataclass(frozen=True)
class Screen:
    width: int = 80
    palette: Palette | None = DARK  # None: characters must carry the values
    height: int = 40  # views that should fit on one screen or slide heed it; others may be taller
    pool: bool = True  # False: a map grows past `width` rather than lose a value
    fixed_scale: bool = False  # 0 to 1 whatever the values, so that two drawings compare
    picture: bool = False  # it becomes an SVG, in which column labels can slant
    slide: bool = False  # it is read from far away, so a view leaves out its small print

    def narrowed(self, width: int) -> "Screen":
        return dataclasses.replace(self, width=width)

    def for_large_letters(self) -> "Screen":
        """A slide is scaled to fit, so a narrower drawing gets larger letters."""
        return self.narrowed(LARGE_LETTERS_WIDTH) if self.slide else self

    def weight_scale(self, weights: np.ndarray) -> Scale:
        """Up to the largest weight, but at least 0.1, or noise would look like a pattern."""
        return Scale() if self.fixed_scale else Scale.covering(weights.clip(0.1, 1))

    def colours(self, scale: Scale) -> list[str]:
        assert self.palette is not None
        return colours(self.palette.signed if scale.signed else self.palette.weights)

    def fill(self, value: float, scale: Scale) -> Style:
        if self.palette is None:
            return Style.null()
        return filled(self.colours(scale)[int(scale.levels(np.array(value)))])

    def prose(self, text: str | Text, style: str = "", indent: int = 0) -> Lines:
        """Wrap a paragraph. Lines after the first are indented."""
        text = Text(visible(text), style) if isinstance(text, str) else text
        width = min(self.width, PROSE_WIDTH)
        if text.cell_len <= width:
            return [text]
        lines = list(text.wrap(_console(), width - indent, overflow="fold"))
        for line in lines:
            line.rstrip()
        return lines[:1] + [Text(" " * indent) + line for line in lines[1:]]

    def caption(self, *sentences: str) -> Lines:
        """Small print in grey. Empty sentences are left out."""
        text = " ".join(filter(None, sentences))
        return self.prose(text, theme.MUTED) if text else []

    def heading(self, title: str | Text, detail: str = "") -> Lines:
        """The detail follows the title. If that takes two lines, it gets the second to itself."""
        title = Text.assemble((visible(title), theme.HEADING)) if isinstance(title, str) else title
        parts = [title, Text.assemble((visible(detail), theme.MUTED))] if detail else [title]
        lines = self.prose(Text("  ").join(parts))
        apart = [line for part in parts for line in self.prose(part)]
        return apart if len(apart) == len(lines) else lines

    def beside(self, blocks: Iterable[Lines], gap: int = 3, spaced: bool = True) -> Lines:
        """Blocks side by side, in as many rows as it takes."""
        rows: list[list[Lines]] = []
        used = self.width
        for block in blocks:
            if used + gap + width_of(block) > self.width:
                rows.append([])
                used = -gap
            rows[-1].append(block)
            used += gap + width_of(block)
        joined = [_join(row, gap) for row in rows]
        return paragraphs(*joined) if spaced else [line for row in joined for line in row]

    def flow(self, items: Iterable[Text], gap: int = 2) -> Lines:
        """Short items along a line, wrapping between them."""
        return self.beside((self.prose(item) for item in items), gap, spaced=False)

    def table(
        self, header: Sequence[str], rows: Sequence[Sequence[Text]], right: str = ""
    ) -> Lines:
        """Aligned columns; the widest is cut to fit. `right` has a ">" for each flush-right one."""
        body = [[Text(name, theme.MUTED) for name in header]] if header else []
        body += [list(row) for row in rows]
        widths = [max(cell.cell_len for cell in column) for column in zip(*body, strict=True)]
        gap = 2 if sum(widths) + 2 * (len(widths) - 1) <= self.width else 1
        while sum(widths) + gap * (len(widths) - 1) > self.width:
            widths[widths.index(max(widths))] -= 1
        lines = [
            Text(" " * gap).join(
                fitted(cell, widths[i], right[i : i + 1] == ">") for i, cell in enumerate(row)
            )
            for row in body
        ]
        return [_trimmed(line) for line in lines]

    def bars(self, rows: Iterable[Bar], width: int, right: str = ">>") -> Lines:
        """A bar chart. `width` is that of a full bar, and `right` is as for `table`."""
        table = [
            [Text.assemble(name), Text.assemble(figure), bar(share, width, colour)]
            for name, figure, share, colour in rows
        ]
        return self.table([], table, right)


def paragraphs(*blocks: Lines) -> Lines:
    """The blocks that are not empty, with an empty line between them."""
    return [line for block in blocks if block for line in [BLANK, *block]][1:]


def width_of(lines: Lines) -> int:
    return max((line.cell_len for line in lines), default=0)


def fitted(text: Text, width: int, right: bool = False) -> Text:
    text = text.copy()
    text.truncate(width, overflow="ellipsis")
    padding = Text(" " * (width - text.cell_len))
    return Text.assemble(padding, text) if right else Text.assemble(text, padding)


def label(token: str, width: int = 16) -> str:
    """A token as a short, safe name that takes up at least one cell."""
    name = token.strip(" ") or "␣" * len(token) or "∅"
    name = "<eot>" if name == "<|endoftext|>" else visible(name)
    if cell_len(name[0]) == 0:  # an accent alone would settle on whatever stands before it
        name = "◌" + name
    return name if cell_len(name) <= width else set_cell_size(name, width - 1) + "…"


def bar(share: float, width: int, style: str = theme.ACCENT) -> Text:
    whole, part = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return Text(("█" * whole + " ▏▎▍▌▋▊▉"[part].strip()).ljust(width), style)


def _join(blocks: list[Lines], gap: int) -> Lines:
    widths = [width_of(block) for block in blocks]
    return [
        _trimmed(Text(" " * gap).join(map(fitted, row, widths)))
        for row in itertools.zip_longest(*blocks, fillvalue=BLANK)
    ]


def _trimmed(line: Text) -> Text:
    """Without its padding, though with any coloured cells that end it."""
    painted = [s.end for s in line.spans if isinstance(s.style, Style) and s.style.bgcolor]
    line.plain = line.plain[: max([len(line.plain.rstrip()), *painted])]
    return line


@functools.cache
def _console() -> Console:
    return Console()
