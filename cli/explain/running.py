"""`tfm explain-attention` once its arguments are checked: load, record, then print or write."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from tfm.cli.console import console, note, warn, write
from tfm.cli.explain import reports
from tfm.cli.explain.settings import Experiment, Focus, Subject, Theme
from tfm.cli.explain.study import Report, Study
from tfm.cli.views import paste
from tfm.cli.views.ramps import DARK, LIGHT, Palette
from tfm.cli.views.screen import ASCII, BLANK, MIN_WIDTH, Lines, Screen
from tfm.model.inspection.passage import read_passage
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import Model

SAMPLE = "The grass was tall and it needed cutting, but the mower was old and it would not start."
MAX_QUOTED = 300  # a longer text is not repeated in the suggested command


@dataclass
class Request:
    model: str
    text: str | None  # None: the sample
    focus: Focus
    subject: Subject
    experiment: Experiment
    device: str
    theme: Theme

    def study(self, model: Model, text: str | None, target: str | None) -> Study:
        passage = read_passage(
            model, text or SAMPLE, target=target, generate=self.subject.generate, notify=warn
        )
        return Study(model, passage, self.experiment.seed)

    def first_study(self) -> Study:
        model = load_model(self.model, self.device, note)
        return self.study(model, self.text, self.subject.target)

    def report(self, study: Study) -> Report:
        experiment = self.experiment
        if experiment.ablated:
            return reports.with_ablation(study, self.focus, experiment.ablated)
        if not experiment.compares:
            return reports.build(study, self.focus)
        model = study.model
        if experiment.compare_model is not None:
            model = load_model(experiment.compare_model, self.device, note)
        target = self.subject.target if experiment.compare is None else None
        second = self.study(model, experiment.compare or self.text, target)
        return reports.compared(study, second, self.focus)

    def arguments(self, focus: Focus, text: str | None) -> list[str]:
        """The command that shows `focus` for this model and text."""
        subject = self.subject
        given = {
            "--input": subject.input if subject.input != "-" else None,
            "--encoding": subject.encoding,
            "--target": subject.target,
            "--generate": subject.generate or None,
            "--seed": self.experiment.seed or None,
            "--theme": self.theme if self.theme != "auto" else None,
        }
        flags = [x for flag, v in given.items() if v is not None for x in (flag, str(v))]
        flags += focus.arguments()
        start = ["explain-attention", self.model]
        if text is None or given["--input"]:
            return start + flags
        return [*start, *flags, "--", text] if text.startswith("-") else [*start, text, *flags]


def print_view(request: Request) -> None:
    report, out = request.report(request.first_study()), console()
    height = out.height if out.is_terminal else Screen.height
    screen = Screen(max(out.width, MIN_WIDTH), _terminal_palette(out, request.theme), height)
    lines = report.draw(screen) + _suggestion(request, report.next, screen)
    if report.summary and out.is_terminal and len(lines) >= out.height:
        lines = [line for line in lines if line]  # so that it still fits on one screen
    for line in lines:
        if out.options.ascii_only:
            line.plain = line.plain.translate(ASCII)
        out.print(line, soft_wrap=True)


def print_json(request: Request) -> None:
    study = request.first_study()
    _print_document(reports.document(study, request.focus, request.report(study)))


def write_view(request: Request, path: Path, also_json: bool) -> None:
    from tfm.cli.explain.export import export

    study = request.first_study()
    report = request.report(study)

    def document() -> dict[str, object]:
        return reports.document(study, request.focus, report)

    title = f"{study.model.name}: {(request.text or SAMPLE)[:100]}"
    export(path, report, document, LIGHT if request.theme == "light" else DARK, title)
    note(f"Wrote {path}.")
    if also_json:
        _print_document(document())


def explore(request: Request) -> None:
    from tfm.cli.explain.cursor import Cursor
    from tfm.cli.explain.explorer import Explorer

    study = request.first_study()
    study.thrifty = False
    cursor = Cursor.at(study, request.focus)
    explorer = Explorer(cursor, _terminal_palette(console(), request.theme))
    if (left_at := explorer.run()) is None:
        sys.exit(explorer.return_code or 1)
    write(paste.one_line(request.arguments(left_at, request.text)) + "\n")


def _print_document(document: dict[str, object]) -> None:
    from tfm.cli.explain.export import json_pieces

    sys.stdout.writelines(json_pieces(document))
    write("\n")


def _suggestion(request: Request, focus: Focus | None, screen: Screen) -> Lines:
    if focus is None:
        return []
    text, title = request.text, "Next (or add -i to explore):"
    if text is not None and len(text) > MAX_QUOTED and request.subject.input in (None, "-"):
        text, title = "TEXT", "Next, with your text as TEXT:"
    return [
        BLANK,
        *screen.caption(title),
        *paste.wrapped(request.arguments(focus, text), screen.width),
    ]


def _terminal_palette(out: Console, theme: Theme) -> Palette | None:
    """None unless there are colours enough for a ramp, which sixteen are not."""
    if out.no_color or out.color_system not in ("256", "truecolor") or out.options.ascii_only:
        return None
    # Some terminals say "foreground;background" here, and 7 and 15 are the whites.
    white = os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
    return LIGHT if theme == "light" or (theme == "auto" and white) else DARK
