"""Any `Scores`: what `tfm evaluate` shows, and the samples that training shows."""

from collections.abc import Callable, Sequence

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.confusion import confusion
from tfm.cli.views.facts import Facts
from tfm.cli.views.report import Report, Table
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, paragraphs
from tfm.cli.views.surprise import surprise
from tfm.model.evaluation.scores import Figure, Sample, Scores
from tfm.tokenizer.tokenizer import Tokenizer

Rows = list[tuple[str, str | Text]]
_LONGEST_SAMPLE = 300  # characters

# Each drawing is shown above the figures, for scores that have a detail of its name.
DRAWINGS: dict[str, Callable[[Screen, Scores, Tokenizer], Lines]] = {
    "surprise": surprise,
    "confusion": confusion,
}


def scores_report(title: str, scores: Scores, tokenizer: Tokenizer) -> Report:
    def draw(screen: Screen) -> Lines:
        names = [name for name in DRAWINGS if name in scores.details]
        drawings = (DRAWINGS[name](screen, scores, tokenizer) for name in names)
        samples = list(Facts(sample_rows(scores.samples)).lines(screen.width, wrap=True))
        return paragraphs(*drawings, _figures(screen, scores), samples)

    def table() -> Table:
        return [("metric", "value"), *((f.metric.name, f.value) for f in scores.figures)]

    return Report(title, draw, lambda: scores.data, table=table)


def scores_in_a_line(scores: Scores) -> str:
    known = (figure for figure in scores.figures if figure.value is not None)
    figures = ", ".join(f"{figure.metric.label} {_value(figure)}" for figure in known)
    return f"{figures}, on {scores.size}" if scores.size else figures


def sample_rows(samples: Sequence[Sample], references: bool = True) -> Rows:
    """Samples that share a prompt show it once."""
    rows: Rows = []
    previous = None
    for sample in samples:
        if sample.continues:
            prompt, output = (visible(text, keep="\n") for text in (sample.prompt, sample.output))
            rows.append(("Sample", Text.assemble((prompt, "bold"), output.rstrip())))
        elif not sample.prompt:
            rows.append(("" if rows else "Samples", _line(sample.output, theme.ACCENT)))
        else:
            if sample.prompt != previous:
                rows.append(("Given", _line(sample.prompt, "bold")))
            if sample.before is not None:
                rows.append(("  Before", _line(sample.before, theme.MUTED)))
            label = sample.label if sample.before is None else "After"
            rows.append((f"  {label}", _line(sample.output, theme.ACCENT)))
            if references and sample.reference is not None:
                rows.append(("  Expected", _line(sample.reference, theme.MUTED)))
        previous = sample.prompt
    return rows


def _figures(screen: Screen, scores: Scores) -> Lines:
    rows: Rows = []
    for figure in scores.figures:
        style = "" if rows or scores.warning else f"bold {theme.ACCENT}"
        text = Text.assemble((_value(figure), style), (f"  {figure.remark}", theme.MUTED))
        rows.append((figure.metric.title, text))
    if scores.size:
        rows.append(("Scored", scores.size))
    if scores.warning:
        rows.append(("Warning", Text(scores.warning, theme.WARNING)))
    return list(Facts(rows).lines(screen.width, wrap=True))


def _value(figure: Figure) -> str:
    return "none" if figure.value is None else figure.metric.show(figure.value, figure.digits)


def _line(text: str, style: str) -> Text:
    short = text if len(text) <= _LONGEST_SAMPLE else f"{text[:_LONGEST_SAMPLE]}…"
    return Text(visible(" ".join(short.split())) or "(nothing)", style)
