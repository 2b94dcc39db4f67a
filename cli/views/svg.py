"""Lines of terminal text as a small SVG that needs no font file, script or network."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from rich.cells import cell_len
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from tfm.cli.views.ramps import DARK, Palette

CELL_WIDTH, CELL_HEIGHT, PADDING = 8.43, 18, 16
FONTS = "'DejaVu Sans Mono',Menlo,Consolas,monospace"
# Block characters become exact shapes, because fonts leave gaps around them. (top, width, height)
BLOCKS = {
    "▀": (0, 1, 0.5),
    **{char: (1 - n / 8, 1, n / 8) for n, char in enumerate("▁▂▃▄▅▆▇█", 1)},
    **{char: (0.15, n / 8, 0.7) for n, char in enumerate("▏▎▍▌▋▊▉", 1)},
}
BAR = (0.15, 1, 0.7)
_PIECES = re.compile(rf"([{''.join(BLOCKS)}])\1*|[!-~]+(?: [!-~]+)*|[^\s{''.join(BLOCKS)}!-~]+")
_NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def to_svg(lines: Sequence[Text], palette: Palette = DARK, title: str = "") -> str:
    shapes: dict[str, list[str]] = defaultdict(list)  # one path for each colour
    blocks: dict[str, list[str]] = defaultdict(list)  # drawn over those
    texts = []
    for x, y, text, style in _runs(lines):
        ink, page = _hex(style.color, palette.ink), _hex(style.bgcolor, "")
        if style.reverse:
            ink, page = page or palette.page, ink
        if page:
            shapes[page].append(_box(x, y, cell_len(text), 1))
        for piece in _PIECES.finditer(text):
            at = x + cell_len(text[: piece.start()])
            if piece[1]:
                in_bar = piece[1] == "█" and not set(lines[y].plain) & set("▁▂▃▄▅▆▇░▒▓")
                top, width, height = BAR if in_bar else BLOCKS[piece[1]]
                blocks[ink].append(_box(at, y + top, width * len(piece[0]), height))
            else:
                texts.append(_text(at, y, piece[0], "" if ink == palette.ink else ink, style))
    width = round(max((line.cell_len for line in lines), default=0) * CELL_WIDTH) + 2 * PADDING
    height = len(lines) * CELL_HEIGHT + 2 * PADDING
    paths = "\n".join(
        f'<path fill="{colour}" d="{"".join(boxes)}"/>'
        for colour, boxes in [*shapes.items(), *blocks.items()]
    )
    writing = "\n".join(texts)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="{-PADDING} {-PADDING} {width} {height}" role="img">\n'
        f"<title>{_safe(title)}</title>\n"
        f'<rect x="{-PADDING}" y="{-PADDING}" width="{width}" height="{height}" rx="8" '
        f'fill="{palette.page}"/>\n'
        f'<g transform="scale({CELL_WIDTH} {CELL_HEIGHT})" shape-rendering="crispEdges">\n'
        f"{paths}\n</g>\n"
        f'<g font-family="{FONTS}" font-size="14" fill="{palette.ink}">\n{writing}\n</g>\n</svg>\n'
    )


def _runs(lines: Sequence[Text]) -> Iterator[tuple[int, int, str, Style]]:
    console = Console()
    for y, line in enumerate(lines):
        x = 0
        for segment in Text.assemble(line).render(console):
            yield x, y, segment.text, segment.style or Style.null()
            x += segment.cell_length


def _hex(colour: Color | None, default: str) -> str:
    return default if colour is None or colour.is_default else colour.get_truecolor().hex


def _box(x: float, y: float, width: float, height: float) -> str:
    return f"M{x:g} {y:g}h{width:g}v{height:g}h{-width:g}z"


def _text(x: int, y: int, text: str, colour: str, style: Style) -> str:
    attributes = f'x="{x * CELL_WIDTH:.0f}" y="{y * CELL_HEIGHT + 14}"'
    if len(text) > 8:  # keeps a long run on the grid, whichever font is found
        attributes += f' textLength="{cell_len(text) * CELL_WIDTH:.0f}"'
    attributes += f' fill="{colour}"' * bool(colour)
    attributes += ' font-weight="bold"' * bool(style.bold)
    attributes += ' text-decoration="underline"' * bool(style.underline)
    return f"<text {attributes}>{_safe(text)}</text>"


def _safe(text: str) -> str:
    return escape(_NOT_XML.sub("\ufffd", text), quote=False)
