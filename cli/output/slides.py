"""A report as 16:9 slides, in SVG and PNG. Whatever a slide holds is scaled to fill it."""

import struct
import textwrap
import zlib

from rich.cells import cell_len, set_cell_size

from tfm.cli.output import svg
from tfm.cli.views import theme
from tfm.cli.views.ramps import Palette
from tfm.cli.views.report import Report, Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Screen

WIDTH, HEIGHT, MARGIN = 1920, 1080, 64  # pixels; 2 pixels are 1 point on a 13⅓ inch slide
COLUMNS, LINES = 88, 22  # a view of this size gets letters of 16 points, and a smaller one more
LARGEST_LETTERS = 48
TITLE_LETTERS, TITLE_COLUMNS = 54, 56  # a longer title takes two lines of smaller letters
DETAIL_LETTERS, DETAIL_COLUMNS = 36, 92
FOOTER_LETTERS, FOOTER_COLUMNS = 26, 110
TITLE_FONTS = "'Helvetica Neue',Arial,'Liberation Sans','DejaVu Sans',sans-serif"
SIGNATURE = "tfm slide"  # near the start of each file, so that --force can tell whose it is


def draw_deck(report: Report, palette: Palette, pool: bool = True) -> list[str]:
    """An SVG for each slide."""
    deck = report.deck(Screen(COLUMNS, palette, LINES, pool=pool, picture=True, slide=True))
    return [
        _draw(slide, report.title, f"{number} / {len(deck)}" * (len(deck) > 1), palette)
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
    title, letters = [visible(slide.title)], TITLE_LETTERS
    if cell_len(title[0]) > TITLE_COLUMNS:
        letters = TITLE_LETTERS * 4 // 5
        title = textwrap.wrap(title[0], TITLE_COLUMNS * 5 // 4, max_lines=2, placeholder=" …")
    baselines = [MARGIN // 2 + round(1.2 * letters * line) for line in range(1, len(title) + 1)]
    below = baselines[-1] + round(1.4 * DETAIL_LETTERS) * bool(slide.detail)
    top, bottom = below + MARGIN // 2, HEIGHT - MARGIN - 8
    body, width, height = svg.draw_lines(slide.lines, palette)
    scale = min(
        (WIDTH - 2 * MARGIN) / max(width, 1),
        (bottom - top) / max(height, 1),
        LARGEST_LETTERS / svg.FONT_SIZE,
    )
    x, y = (WIDTH - scale * width) / 2, (top + bottom - scale * height) / 2
    footer = "" if footer == slide.title else _shortened(footer, FOOTER_COLUMNS)
    heading = "".join(
        f'<text x="{MARGIN}" y="{baseline}">{svg.safe(line)}</text>'
        for line, baseline in zip(title, baselines, strict=True)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="{SIGNATURE}" width="{WIDTH}" '
        f'height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img">\n'
        f"<title>{svg.safe(visible(slide.title))}</title>\n"
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="{palette.page}"/>\n'
        f'<g font-family="{TITLE_FONTS}" font-size="{letters}" font-weight="bold" '
        f'fill="{palette.ink}">{heading}</g>\n'
        f'<g transform="translate({x:.1f} {y:.1f}) scale({scale:.4g})">\n{body}</g>\n'
        f'<g font-family="{TITLE_FONTS}" font-size="{FOOTER_LETTERS}" fill="{theme.MUTED}">'
        f'<text x="{MARGIN}" y="{below}" font-size="{DETAIL_LETTERS}">'
        f"{_shortened(slide.detail, DETAIL_COLUMNS)}</text>"
        f'<text x="{MARGIN}" y="{HEIGHT - 28}">{footer}</text>'
        f'<text x="{WIDTH - MARGIN}" y="{HEIGHT - 28}" text-anchor="end">{number}</text></g>\n'
        "</svg>\n"
    )


def _shortened(text: str, columns: int) -> str:
    text = visible(text)
    return svg.safe(text if cell_len(text) <= columns else set_cell_size(text, columns) + "…")
