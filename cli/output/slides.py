"""A report as 16:9 slides, in SVG and PNG. Whatever a slide holds is scaled to fill it."""

import struct
import textwrap
import zlib

from rich.cells import cell_len

from tfm.cli.output import svg
from tfm.cli.views.ramps import Palette
from tfm.cli.views.report import Report, Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Screen

WIDTH, HEIGHT, MARGIN = 1920, 1080, 64  # pixels; 2 pixels are 1 point on a 13⅓ inch slide
COLUMNS, LINES = 88, 22  # a view of this size gets letters of 16 points, and a smaller one more
LARGEST_LETTERS = 58
FONTS = "'Helvetica Neue',Arial,'Liberation Sans','DejaVu Sans',sans-serif"
LINE_SPACING = 1.25
# The size of each kind of writing, and how many of its letters fit across a slide.
TITLE, LONG_TITLE, DETAIL, TEXT, FOOTER = (56, 56), (46, 70), (38, 90), (42, 82), (26, 110)
SIGNATURE = "tfm slide"  # near the start of each file, so that --force can tell whose it is


def draw_deck(report: Report, palette: Palette, pool: bool = True) -> list[str]:
    """An SVG for each slide."""
    deck = report.deck(Screen(COLUMNS, palette, LINES, pool=pool, picture=True, slide=True))
    return [
        _draw(slide, report.title, f"{number} / {len(deck)}" if len(deck) > 1 else "", palette)
        for number, slide in enumerate(deck, 1)
    ]


def to_png(picture: str) -> bytes:
    from resvg_py import svg_to_bytes

    png = svg_to_bytes(picture)
    text = b"Software\0" + SIGNATURE.encode()
    chunk = struct.pack(">I", len(text)) + b"tEXt" + text
    chunk += struct.pack(">I", zlib.crc32(chunk[4:]))
    header = 33  # the signature and the IHDR chunk, which must come first
    return png[:header] + chunk + png[header:]


def _draw(slide: Slide, footer: str, number: str, palette: Palette) -> str:
    title = TITLE if cell_len(slide.title) <= TITLE[1] else LONG_TITLE
    writing, top = [], MARGIN // 2
    for text, (size, columns), most_lines, style in (
        (slide.title, title, 2, 'font-weight="bold"'),
        (slide.detail, DETAIL, 1, 'opacity="0.7"'),
        (slide.text, TEXT, 6, ""),
    ):
        for line in textwrap.wrap(visible(text), columns, max_lines=most_lines, placeholder=" …"):
            top += round(LINE_SPACING * size)
            writing.append(_write(line, MARGIN, top, f'font-size="{size}" {style}'))
        if text:
            top += size // 4
    small = f'font-size="{FOOTER[0]}" opacity="0.6"'
    if footer != slide.title:
        footer = visible(footer) if len(footer) <= FOOTER[1] else f"{visible(footer)[: FOOTER[1]]}…"
        writing.append(_write(footer, MARGIN, HEIGHT - FOOTER[0], small))
    writing.append(_write(number, WIDTH - MARGIN, HEIGHT - FOOTER[0], f'{small} text-anchor="end"'))
    top, bottom = top + MARGIN // 4, HEIGHT - MARGIN - 8
    drawing, width, height = svg.draw_lines(slide.lines, palette)
    scale = min(
        (WIDTH - 2 * MARGIN) / max(width, 1),
        (bottom - top) / max(height, 1),
        LARGEST_LETTERS / svg.FONT_SIZE,
    )
    x, y = (WIDTH - scale * width) / 2, (top + bottom - scale * height) / 2
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="{SIGNATURE}" width="{WIDTH}" '
        f'height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img">\n'
        f"<title>{svg.safe(visible(slide.title))}</title>\n"
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="{palette.page}"/>\n'
        f'<g font-family="{FONTS}" fill="{palette.ink}">\n{"".join(writing)}</g>\n'
        f'<g transform="translate({x:.1f} {y:.1f}) scale({scale:.4g})">\n{drawing}</g>\n</svg>\n'
    )


def _write(text: str, x: int, y: int, attributes: str) -> str:
    # Few fonts have ᵀ or ␣, and one missing letter puts a whole line in another font.
    body = svg.safe(text).replace("ᵀ", '<tspan baseline-shift="super" font-size="65%">T</tspan>')
    body = body.replace("␣", f'<tspan font-family="{svg.FONTS}">␣</tspan>')
    return f'<text x="{x}" y="{y}" {attributes}>{body}</text>\n'
