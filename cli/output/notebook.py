"""A report as the output of a Jupyter cell."""

from tfm.cli.output.svg import to_svg
from tfm.cli.views.ramps import LIGHT
from tfm.cli.views.report import Report
from tfm.cli.views.screen import PROSE_WIDTH, Screen


def mime_bundle(report: Report) -> dict[str, str]:
    """An SVG, which shows even where a notebook's scripts are not trusted; and plain text."""
    plain = report.draw(Screen(PROSE_WIDTH, palette=None))
    coloured = report.draw(Screen(PROSE_WIDTH, LIGHT, picture=True))
    return {
        "image/svg+xml": to_svg(coloured, LIGHT, report.title),
        "text/plain": "\n".join(line.plain for line in plain),
    }
