"""What the API's results do in a program: draw themselves in Jupyter, and save themselves."""

from pathlib import Path

from tfm.cli.output.files import write_report
from tfm.cli.output.flags import Destination, Theme
from tfm.cli.output.svg import to_svg
from tfm.cli.views import diagram, experiment, explanation
from tfm.cli.views.attention.overview import record_report
from tfm.cli.views.info import samples
from tfm.cli.views.ramps import LIGHT
from tfm.cli.views.report import Report
from tfm.cli.views.screen import PROSE_WIDTH, Screen
from tfm.model.inspection.architecture import Architecture
from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.explanation import Explanation
from tfm.model.inspection.history import Samples
from tfm.model.training.experiments.results import Results


def report_of(result: object) -> Report:
    match result:
        case Explanation():
            return explanation.report(result)
        case AttentionRecord():
            return record_report(result)
        case Architecture():
            return diagram.report(result)
        case Samples():
            return samples.report(result)
        case Results():
            return experiment.report(result)
    raise TypeError(f"A {type(result).__name__} has no drawing.")


def mime_bundle(result: object) -> dict[str, str]:
    """An SVG, which shows even where a notebook's scripts are not trusted; and plain text."""
    report = report_of(result)
    plain = report.draw(Screen(PROSE_WIDTH, palette=None))
    coloured = report.draw(Screen(PROSE_WIDTH, LIGHT, picture=True))
    return {
        "image/svg+xml": to_svg(coloured, LIGHT, report.title),
        "text/plain": "\n".join(line.plain for line in plain),
    }


def save(result: object, path: Path, theme: Theme, force: bool) -> list[Path]:
    Destination(path, force=force).check()
    return write_report(report_of(result), path, theme, force)
