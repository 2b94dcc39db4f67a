"""The course: progress, a verdict with its evidence, hints, and a class's marks."""

import itertools
import os
from collections import Counter
from pathlib import Path
from typing import Any

from rich.text import Text

from tfm.cli.views import paste, theme
from tfm.cli.views.report import Report, Table
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import BLANK, Lines, Screen, paragraphs
from tfm.model.exercises.checker import Marks
from tfm.model.exercises.syllabus import CHAPTERS, NAMES, file_name
from tfm.model.exercises.verdict import Grid, Verdict

_SIGNS = {"passed": ("✓", theme.GOOD), "failed": ("✗", theme.ERROR), "todo": ("·", theme.MUTED)}
_MOST_PRINTED_LINES = 8
_MOST_COMMON_MISTAKES = 5


def course_report(marks: Marks, saved: Path | None = None) -> Report:
    """One learner's work. The verdict on the file that was `saved` last is the one explained."""
    return Report(
        f"Exercises in {marks.path}",
        lambda screen: _course(marks, saved, screen),
        lambda: _data(marks),
        table=lambda: _table([marks]),
    )


def class_report(submissions: list[Marks]) -> Report:
    return Report(
        "Marks",
        lambda screen: _class(submissions, screen),
        lambda: {"submissions": [_data(marks) for marks in submissions]},
        table=lambda: _table(submissions),
    )


def _data(marks: Marks) -> dict[str, Any]:
    exercises = [
        {"name": v.name, "status": v.status, "message": v.message, "file": v.file, "line": v.line}
        for v in marks.verdicts
    ]
    data = {"path": str(marks.path), "passed": marks.count("passed"), "exercises": exercises}
    return data | {"problem": marks.problem} if marks.problem else data


def _table(submissions: list[Marks]) -> Table:
    rows: list[list[Any]] = [["submission", "passed", "failed", *NAMES, "messages"]]
    for marks, name in zip(submissions, _names(submissions), strict=True):
        statuses = {verdict.name: verdict.status for verdict in marks.verdicts}
        messages = [f"{v.name}: {v.summary}" for v in marks.verdicts if v.status == "failed"]
        counts = [marks.count("passed"), marks.count("failed")]
        cells = [statuses.get(exercise, "todo") for exercise in NAMES]
        rows.append([name, *counts, *cells, visible(marks.problem or " | ".join(messages))])
    return rows


def _names(submissions: list[Marks]) -> list[str]:
    """Each submission's own name, or its whole path if two have the same name."""
    names = [marks.path.absolute().name for marks in submissions]
    return names if len(set(names)) == len(names) else [str(marks.path) for marks in submissions]


def _course(marks: Marks, saved: Path | None, screen: Screen) -> Lines:
    failures = [verdict for verdict in marks.verdicts if verdict.status == "failed"]
    failures.sort(key=lambda verdict: saved is None or Path(verdict.file).name != saved.name)
    blocks = [_progress(marks, screen), _chapters(marks, screen)]
    if failures:
        first, *others = failures
        # A file that cannot be run fails all its exercises in the same way.
        others = [verdict for verdict in others if verdict.summary != first.summary]
        brief = [line for verdict in others for line in _brief(verdict, screen)]
        blocks += [brief, *_explained(first, screen)]
        blocks.append(_command("For a hint:", screen, "learn", marks.path, "--hint", first.name))
    elif todo := next((verdict for verdict in marks.verdicts if verdict.status == "todo"), None):
        blocks.append(_next(marks, todo, screen))
    return paragraphs(*blocks)


def _progress(marks: Marks, screen: Screen) -> Lines:
    passed, total = marks.count("passed"), len(marks.verdicts)
    gap = Text(" " if screen.width >= 2 * total + 20 else "")
    dots = gap.join(
        Text("●", theme.GOOD) if verdict.status == "passed" else Text(*_SIGNS[verdict.status])
        for verdict in marks.verdicts
    )
    return [Text.assemble(dots, (f"  {passed} of {total} passed", theme.HEADING))]


def _chapters(marks: Marks, screen: Screen) -> Lines:
    verdicts = {verdict.name: verdict for verdict in marks.verdicts}
    lines, margin = [], max(map(len, CHAPTERS)) + 2
    for chapter, names in CHAPTERS.items():
        items = [_signed(verdicts[name]) for name in names if name in verdicts]
        rows = screen.narrowed(screen.width - margin).flow(items) if items else []
        for label, row in zip([chapter, *[""] * len(rows)], rows, strict=False):
            lines.append(Text.assemble((label.ljust(margin), theme.MUTED), row))
    return lines


def _signed(verdict: Verdict) -> Text:
    sign, colour = _SIGNS[verdict.status]
    style = {"passed": "", "failed": f"bold {colour}", "todo": colour}[verdict.status]
    return Text.assemble((sign, colour), " ", (verdict.name, style))


def _brief(verdict: Verdict, screen: Screen) -> Lines:
    return screen.prose(Text.assemble(_signed(verdict), "  ", visible(verdict.summary)), indent=2)


def _explained(verdict: Verdict, screen: Screen) -> list[Lines]:
    inner = screen.narrowed(screen.width - 2)
    place = _nearby(verdict.file) + (f", line {verdict.line}" if verdict.line else "")
    blocks = [inner.prose(verdict.finding, theme.HEADING)]
    if verdict.source:
        source = Text.assemble((f"{verdict.line} │ ", theme.MUTED), visible(verdict.source))
        blocks.append(inner.prose(source, indent=len(f"{verdict.line} │ ")))
    blocks.append([line for clue in verdict.clues for line in inner.prose(clue)])
    if verdict.inputs:
        inputs = [_grid(name, grid, inner) for name, grid in verdict.inputs.items()]
        said = verdict.case in verdict.finding
        caption = "The smallest input that fails:" if said else f"It fails {verdict.case}:"
        blocks.append(inner.caption(caption) + inner.beside(inputs, gap=4))
    if verdict.expected:
        expected = _grid("expected", verdict.expected, inner, verdict.actual, theme.GOOD)
        actual = _grid("yours", verdict.actual, inner, verdict.expected, theme.ERROR)
        part = inner.caption(f"Here is {verdict.part}:") if verdict.part else []
        blocks.append(part + inner.beside([expected, actual], gap=6))
    if printed := verdict.printed.splitlines()[:_MOST_PRINTED_LINES]:
        lines = [line for text in printed for line in inner.prose(text)]
        blocks.append(inner.caption("Your code printed:") + lines)
    indented = [Text("  ") + line if line else BLANK for line in paragraphs(*blocks)]
    return [screen.heading(_signed(verdict), place) + indented]


def _nearby(file: str) -> str:
    """The path from the current folder, if the file is inside that."""
    path = Path(file).absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _grid(
    title: str, grid: Grid, screen: Screen, other: Grid | None = None, colour: str = ""
) -> Lines:
    """A value under its title. A cell has the `colour` if the `other` value differs there."""
    heading = [Text(title, theme.ACCENT if other is None else f"bold {colour}")]
    if len(grid) == 1 and len(grid[0]) == 1:
        return heading + screen.prose(grid[0][0], colour)
    columns = itertools.zip_longest(*grid, fillvalue="")
    widths, lines = [max(map(len, column)) for column in columns], []
    for row, others in zip(grid, [*(other or grid), *[[]] * len(grid)], strict=False):
        cells = [
            Text(visible(cell).rjust(width), "" if others[i : i + 1] == [cell] else colour)
            for i, (cell, width) in enumerate(zip(row, widths, strict=False))
        ]
        lines += screen.prose(Text("  ").join(cells))
    return heading + lines


def _next(marks: Marks, todo: Verdict, screen: Screen) -> Lines:
    file = _nearby(todo.file or os.fspath(marks.path / file_name(todo.name)))
    title = Text.assemble(("Next: ", theme.HEADING), (todo.name, f"bold {theme.ACCENT}"))
    lines = screen.heading(title, f"Write it in {file}")
    if not marks.count("passed"):
        advice = _command(
            "Then run this again. To check at each save:", screen, "learn", marks.path, "--watch"
        )
        return paragraphs(lines, advice)
    if any(v.name == "attention" and v.status == "passed" for v in marks.verdicts):
        arguments = ("generate", "gpt2", "The meaning of life is", "--with", marks.path)
        return paragraphs(lines, _command("Your code can run GPT-2 already:", screen, *arguments))
    return lines


def _command(title: str, screen: Screen, *arguments: object) -> Lines:
    return screen.caption(title) + paste.wrapped([str(word) for word in arguments], screen.width)


def hint_lines(name: str, hints: tuple[str, ...], total: int, screen: Screen) -> Lines:
    lines = screen.heading(name, f"hint {len(hints)} of {total}")
    for number, hint in enumerate(hints, 1):
        style = "" if number == len(hints) else theme.MUTED
        lines += screen.prose(f"{number}. {hint}", style, indent=3)
    if len(hints) < total:
        return paragraphs(lines, screen.caption("Run this again for the next hint."))
    return paragraphs(lines, _command("To see the answer:", screen, "learn", "--solution", name))


def _class(submissions: list[Marks], screen: Screen) -> Lines:
    rows = []
    for marks, name in zip(submissions, _names(submissions), strict=True):
        statuses = {verdict.name: verdict.status for verdict in marks.verdicts}
        chapters = [
            Text.assemble(*(_SIGNS[statuses.get(exercise, "todo")] for exercise in names))
            for names in CHAPTERS.values()
        ]
        signs = (
            Text("nothing to check", theme.WARNING) if marks.problem else Text(" ").join(chapters)
        )
        rows.append([Text(visible(name)), Text(str(marks.count("passed"))), signs])
    table = screen.table(["submission", "passed", f"exercises 1 to {len(NAMES)}"], rows, " > ")
    failures = (v for marks in submissions for v in marks.verdicts if v.status == "failed")
    common = Counter((v.name, v.finding) for v in failures).most_common(_MOST_COMMON_MISTAKES)
    lines = screen.heading("The commonest mistakes") if common else []
    for (name, finding), count in common:
        line = Text.assemble((f"{count} × {name}  ", theme.ERROR), visible(finding))
        lines += screen.prose(line, indent=4)
    return paragraphs(table + screen.caption("✓ passed   ✗ failed   · not written"), lines)
