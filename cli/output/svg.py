"""Lines of terminal text as a small SVG that needs no font file, script or network."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from rich.cells import cell_len, set_cell_size
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from tfm.cli.views.curves import CURVES, Point
from tfm.cli.views.heatmap import SLANTED
from tfm.cli.views.ramps import DARK, Palette

FONT_SIZE, CELL_WIDTH, CELL_HEIGHT, PADDING = 14, 8.43, 18, 16
FONTS = "'DejaVu Sans Mono',Menlo,Consolas,'Liberation Mono',monospace"
# Block characters become exact shapes, because fonts leave gaps around them. (top, width, height)
BLOCKS = {
    "▀": (0, 1, 0.5),
    **{char: (1 - n / 8, 1, n / 8) for n, char in enumerate("▁▂▃▄▅▆▇█", 1)},
    **{char: (0.15, n / 8, 0.7) for n, char in enumerate("▏▎▍▌▋▊▉", 1)},
}
BAR = (0.15, 1, 0.7)
# So do lines. Each runs from the middle of its cell to these sides: left, right, up and down.
RULES = {"─": "lr", "│": "ud", "├": "udr", "┴": "lru", "╭": "rd", "╮": "ld", "╰": "ru", "╯": "lu"}
RULE_WIDTH = 1.4
ARROWS = {"→": 1, "←": -1}  # which way each points; one that ends a line is a shape too
PENS = {
    "line": 'stroke-width="2.5"',
    "dashed": 'stroke-width="1.5" stroke-dasharray="5 5"',
    "rings": 'stroke-width="7"',
    "mark": 'stroke-width="1" stroke-dasharray="2 4"',
}
_CHART_PARTS = frozenset("▁▂▃▄▅▆▇░▒▓")
_PIECES = re.compile(
    rf"([{''.join(BLOCKS)}])\1*|─+|[{''.join(RULES)}]|[!-~]+(?: [!-~]+)*"
    rf"|[^\s{''.join([*BLOCKS, *RULES])}!-~]+"
)
_NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def to_svg(lines: Sequence[Text], palette: Palette = DARK, title: str = "") -> str:
    """A whole picture, as large as the lines are on a terminal."""
    body, width, height = draw_lines(lines, palette)
    width, height = width + 2 * PADDING, height + 2 * PADDING
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="{-PADDING} {-PADDING} {width} {height}" role="img">\n'
        f"<title>{safe(title)}</title>\n"
        f'<rect x="{-PADDING}" y="{-PADDING}" width="{width}" height="{height}" rx="8" '
        f'fill="{palette.page}"/>\n{body}</svg>\n'
    )


def draw_lines(lines: Sequence[Text], palette: Palette) -> tuple[str, int, int]:
    """SVG elements with their top left corner at the origin, and their width and height."""
    shapes: dict[str, list[str]] = defaultdict(list)  # one path for each colour
    blocks: dict[str, list[str]] = defaultdict(list)  # drawn over those
    texts = []
    for x, y, text, style in _runs(lines):
        ink, page = _hex(style.color, palette.ink), _hex(style.bgcolor, "")
        if SLANTED in style.meta:
            if style.meta[SLANTED]:
                texts.append(_slanted(x, y, style.meta[SLANTED]))
            continue
        if style.reverse:
            ink, page = page or palette.page, ink
        if page:
            shapes[page].append(_box(x, y, cell_len(text), 1))
        texts += [_curve(x + 1, y, *curve) for curve in style.meta.get(CURVES, ())]
        for piece in _PIECES.finditer(text):
            at = x + cell_len(text[: piece.start()])
            if piece[1]:
                in_bar = piece[1] == "█" and not _in_a_chart(lines, at, y, len(piece[0]))
                top, width, height = BAR if in_bar else BLOCKS[piece[1]]
                blocks[ink].append(_box(at, y + top, width * len(piece[0]), height))
            elif piece[0][0] in RULES:
                blocks[ink] += _rule(at, y, piece[0])
            elif piece[0] in ARROWS and not RULES.keys().isdisjoint(text):
                blocks[ink] += [*_rule(at, y, "─"), _arrowhead(at, y, ARROWS[piece[0]])]
            else:
                texts.append(_text(at, y, piece[0], "" if ink == palette.ink else ink, style))
    paths = "\n".join(
        f'<path fill="{colour}" d="{"".join(boxes)}"/>'
        for colour, boxes in [*shapes.items(), *blocks.items()]
    )
    writing = "\n".join(texts)
    elements = (
        f'<g transform="scale({CELL_WIDTH} {CELL_HEIGHT})" shape-rendering="crispEdges">\n'
        f"{paths}\n</g>\n"
        f'<g font-family="{FONTS}" font-size="{FONT_SIZE}" fill="{palette.ink}">\n'
        f"{writing}\n</g>\n"
    )
    width = round(max((line.cell_len for line in lines), default=0) * CELL_WIDTH)
    return elements, width, len(lines) * CELL_HEIGHT


def _runs(lines: Sequence[Text]) -> Iterator[tuple[int, int, str, Style]]:
    console = Console()
    for y, line in enumerate(lines):
        x = 0
        for segment in Text.assemble(line).render(console):
            yield x, y, segment.text, segment.style or Style.null()
            x += segment.cell_length


def _in_a_chart(lines: Sequence[Text], x: int, y: int, length: int) -> bool:
    """Whether a run of █ belongs to columns or shades, as a part of one touches it, or to a bar."""
    near = (set_cell_size(line.plain, x + length + 1) for line in lines[max(0, y - 1) : y + 1])
    return any(not _CHART_PARTS.isdisjoint(line[-length - 2 :]) for line in near)


def _hex(colour: Color | None, default: str) -> str:
    return default if colour is None or colour.is_default else colour.get_truecolor().hex


def _box(x: float, y: float, width: float, height: float) -> str:
    return f"M{x:g} {y:g}h{width:g}v{height:g}h{-width:g}z"


def _rule(x: int, y: int, text: str) -> list[str]:
    across, down = RULE_WIDTH / CELL_WIDTH / 2, RULE_WIDTH / CELL_HEIGHT / 2
    sides, boxes = RULES[text[0]], []
    for start, end, is_level in (("l", "r", True), ("u", "d", False)):
        if start in sides or end in sides:
            half, length = (across, len(text)) if is_level else (down, 1)
            first, last = (
                0 if start in sides else 0.5 - half,
                length if end in sides else 0.5 + half,
            )
            level = (x + first, y + 0.5 - down, last - first, 2 * down)
            upright = (x + 0.5 - across, y + first, 2 * across, last - first)
            boxes.append(_box(*(level if is_level else upright)))
    return boxes


def _arrowhead(x: int, y: int, direction: int) -> str:
    """It is drawn clockwise, as boxes are, since opposite outlines cancel where they overlap."""
    tip = f"M{x + 0.5 + 0.7 * direction:g} {y + 0.5}"
    return f"{tip}l{-direction} {0.22 * direction}v{-0.44 * direction}z"


def _text(x: int, y: int, text: str, colour: str, style: Style) -> str:
    attributes = f'x="{x * CELL_WIDTH:.0f}" y="{y * CELL_HEIGHT + 14}"'
    if len(text) > 8:  # keeps a long run on the grid, whichever font is found
        attributes += f' textLength="{cell_len(text) * CELL_WIDTH:.0f}"'
    if colour:
        attributes += f' fill="{colour}"'
    if style.bold:
        attributes += ' font-weight="bold"'
    if style.underline:
        attributes += ' text-decoration="underline"'
    return f"<text {attributes}>{safe(text)}</text>"


def _curve(x: int, y: int, colour: str, kind: str, points: Sequence[Point]) -> str:
    """A chart's line, band, rings or dashed mark. `points` are in cells from (x, y)."""
    places = [f"{(x + i) * CELL_WIDTH:.1f} {(y + j) * CELL_HEIGHT:.1f}" for i, j in points]
    if kind == "band":
        return f'<path fill="{colour}" opacity="0.18" d="M{"L".join(places)}z"/>'
    # A stroke of no length with round ends is a disc.
    path = "".join(f"M{at}h0" for at in places) if kind == "rings" else f"M{'L'.join(places)}h0"
    ends = 'stroke-linecap="round" stroke-linejoin="round"'
    return f'<path fill="none" stroke="{colour}" {PENS[kind]} {ends} d="{path}"/>'


def _slanted(x: int, y: int, text: str) -> str:
    start = f"{(x + 1.2) * CELL_WIDTH:.0f} {(y + 1) * CELL_HEIGHT - 3}"
    return f'<text transform="translate({start}) rotate(-55)">{safe(text)}</text>'


def safe(text: str) -> str:
    return escape(_NOT_XML.sub("\ufffd", text), quote=False)
