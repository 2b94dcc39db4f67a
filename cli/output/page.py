"""A report as one web page that needs no network: its maps to point at, and its slides."""

import base64
import json
from importlib import resources
from string import Template

from tfm.cli.output.numbers import VERSION
from tfm.cli.output.slides import draw_deck
from tfm.cli.output.svg import to_svg
from tfm.cli.views.ramps import DARK, Palette, colours
from tfm.cli.views.report import Report
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import PROSE_WIDTH, Screen, label


def to_page(report: Report, palette: Palette) -> str:
    matrices = report.matrices()
    sides = list(dict.fromkeys(tuple(side) for m in matrices for side in (m.rows, m.columns)))
    data = {
        "version": VERSION,
        "title": visible(report.title),
        "dark": palette is DARK,
        "ramps": {"weights": colours(palette.weights), "signed": colours(palette.signed)},
        "sides": [[label(name, 40) for name in side] for side in sides],
        "first": next((i for i, m in enumerate(matrices) if m.name == report.first_matrix), 0),
        "row": report.first_row,
        "matrices": [
            {
                "name": matrix.name,
                "rows": sides.index(tuple(matrix.rows)),
                "columns": sides.index(tuple(matrix.columns)),
                "signed": matrix.signed,
                "values": base64.b64encode(matrix.shown().astype("<f4").tobytes()).decode(),
            }
            for matrix in matrices
        ],
    }
    files = resources.files("tfm.cli.output")
    parts = {
        "style": (files / "page.css").read_text("utf-8"),
        "script": (files / "page.js").read_text("utf-8"),
        "data": json.dumps(data).replace("<", "\\u003c"),  # so that no token can end the element
        "slides": "".join(draw_deck(report, palette)),
        "picture": to_svg(report.draw(Screen(PROSE_WIDTH, palette, picture=True)), palette),
    }
    return Template((files / "page.html").read_text("utf-8")).substitute(parts)
