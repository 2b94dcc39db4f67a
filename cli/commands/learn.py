"""`tfm learn`: write the Transformer yourself, and be told your mistakes."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from tfm.cli import options
from tfm.cli.console import console, note, show, write, write_json
from tfm.cli.output.flags import Destination, ThemeName
from tfm.model.exercises import course
from tfm.model.exercises.answers import python_files
from tfm.model.exercises.checker import Checker, Limits, Marks, mark
from tfm.model.exercises.syllabus import NAMES, exercise_name
from tfm.tokenizer.common.errors import TfmError, UsageError

EXAMPLES = options.examples(
    "tfm learn course",
    "tfm learn course --watch",
    "tfm learn course --hint attention",
    "tfm learn submissions/* -o marks.csv",
)
_POLL_SECONDS = 0.1  # looking at the files works on a network drive too; notifications do not


@options.with_settings
def command(
    context: typer.Context,
    limits: Limits,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH...",
            help="A new folder gets the starter files. A folder or a Python file is checked, "
            "which runs its code: this is no sandbox. Several are marked as a class.",
            show_default=False,
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Check again at each save.")] = False,
    hint: Annotated[
        str | None, typer.Option(metavar="NAME", help="Give an exercise's next hint.")
    ] = None,
    solution: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print an exercise's answer.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Train the final model for N steps, not a minute."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write the marks (.csv, .json) or a picture."
        ),
    ] = None,
    as_json: options.Json = False,
    force: options.Force = False,
    theme: ThemeName = "auto",
) -> None:
    """Write the Transformer yourself, one function at a time, and be told your mistakes."""
    paths = paths or []
    if hint is not None or solution is not None:
        if watch or output or len(paths) > 1 or (hint is not None and solution is not None):
            raise UsageError("Give --hint or --solution alone, with one folder at most.")
        if hint is not None:
            _hint(exercise_name(hint), paths[0] if paths else Path(), as_json)
        else:
            _solution(exercise_name(str(solution)), as_json)
        return
    if not paths:
        raise UsageError("Name a folder for your exercises, such as: tfm learn course")
    if watch and (output or len(paths) > 1):
        raise UsageError("--watch takes one folder or file, and no -o.")
    destination = Destination(output, as_json, force, theme)
    destination.check([file for path in paths for file in python_files(path)])
    if len(paths) > 1:
        _mark(paths, limits, destination)
        return

    path = paths[0]
    if output is None and (written := course.write_starters(path)):
        what = f"{len(written)} exercises" if len(written) > 1 else written[0].name
        note(f"Wrote {what} into {path}.")
    with contextlib.closing(Checker(limits)) as checker:
        marks = _watch(checker, path, destination) if watch else _check(checker, path, destination)
    if _is_done(marks) and not as_json and output is None:
        _finish(path, steps, context.obj)
    elif marks.count("failed") and output is None:
        raise typer.Exit(1)


def _check(checker: Checker, path: Path, destination: Destination) -> Marks:
    from tfm.cli.output.show import show_report
    from tfm.cli.views.learn import course_report

    with console(stderr=True).status("Checking"):
        marks = checker.check(path)
    show_report(course_report(marks), destination)
    return marks


def _is_done(marks: Marks) -> bool:
    return marks.path.is_dir() and marks.count("passed") == len(NAMES)


def _watch(checker: Checker, path: Path, destination: Destination) -> Marks:
    """Returns when a save completes the course."""
    from tfm.cli.output.show import show_report
    from tfm.cli.views.learn import course_report

    was_done = None
    for saved in _saves(path):
        try:
            marks = checker.check(path)
        except (TfmError, OSError) as error:  # an editor may remove a file while it saves
            if was_done is None:
                raise
            note(str(error))
            continue
        if not destination.as_json:
            console().clear()
        show_report(course_report(marks, saved), destination)
        if _is_done(marks) and was_done is False:
            break
        was_done = _is_done(marks)
        note(f"\nWatching {path}. Save a file to check it, or press Ctrl-C to stop.")
        sys.stdout.flush()
        checker.start()  # now, so that the next save need not wait for it
    return marks


def _saves(path: Path) -> Iterator[Path | None]:
    """None at once, and then each file that changes."""

    def stamps() -> set[tuple[Path, int, int]]:
        found = set()
        for file in python_files(path):
            with contextlib.suppress(OSError):
                found.add((file, file.stat().st_mtime_ns, file.stat().st_size))
        return found

    before = stamps()
    yield None
    while True:
        time.sleep(_POLL_SECONDS)
        if (now := stamps()) != before:
            changed, before = now - before or before - now, now
            yield max(changed, key=lambda stamp: stamp[1])[0]


def _mark(paths: list[Path], limits: Limits, destination: Destination) -> None:
    from tfm.cli.output.show import show_report
    from tfm.cli.views.learn import class_report
    from tfm.cli.views.progress import progress

    for path in paths:
        if not path.exists():
            raise TfmError(f"{path} does not exist. Give the students' folders or Python files.")
    note("This runs the students' code with your rights. It is no sandbox.")
    submissions = []
    with progress("Checking", len(paths)) as advance:
        for marks in mark(paths, limits):
            submissions.append(marks)
            advance(1)
    report = class_report(submissions)
    show_report(report, destination)
    if destination.file is not None and not destination.as_json:
        show_report(report, Destination(theme=destination.theme))


def _hint(name: str, path: Path, as_json: bool) -> None:
    from tfm.cli.output.show import print_lines
    from tfm.cli.views.learn import hint_lines
    from tfm.cli.views.screen import MIN_WIDTH, Screen

    hints, total = course.next_hints(name, path.parent if path.is_file() else path)
    if as_json:
        write_json({"name": name, "hints": hints, "remaining": total - len(hints)})
    else:
        print_lines(hint_lines(name, hints, total, Screen(max(console().width, MIN_WIDTH))))


def _solution(name: str, as_json: bool) -> None:
    from rich.syntax import Syntax

    from tfm.model.exercises.chapters import EXERCISES
    from tfm.model.exercises.texts import solution

    text = solution(EXERCISES[name])
    if as_json:
        write_json({"name": name, "solution": text})
    elif console().is_terminal:
        code = Syntax(text, "python", theme="ansi_dark", background_color="default").highlight(text)
        console().print(code, end="", soft_wrap=True)  # so that a copy of a long line is one line
    else:
        write(text)


def _finish(folder: Path, steps: int | None, execute: Callable[[list[str]], int]) -> None:
    """Train a model that is made of the learner's functions, once, and let it write."""
    from rich.text import Text

    from tfm.cli.demos.data import python_documentation
    from tfm.cli.views.facts import commands
    from tfm.model.storage.layout import BEST
    from tfm.tokenizer.common.shell import command_line

    def run_command(title: str, *arguments: object) -> None:
        show(Text(), commands(title, [command_line(*arguments, "--with", folder)]), Text())
        if code := execute([*map(str, arguments), "--with", str(folder)]):
            raise typer.Exit(code)

    run = folder / "model"
    writing = ("generate", run, "A function", "--top-k", 40, "--top-p", 0.9, "--max-tokens", 100)
    if (run / BEST).exists():
        again = f"Your model is trained. (Delete {run} to train it again.) Let it write"
        show(Text(), commands(again, [command_line(*writing, "--with", folder)]))
    else:
        from tfm.model.exercises.final_model import prepare

        show(Text(), Text("You have written a Transformer. Now it learns to write.", "bold"))
        with console(stderr=True).status("Your BPE is learning tokens from Python's manual"):
            training = prepare(folder, python_documentation(), note)
        budget = ("--steps", steps) if steps else ("--time", "60s")
        run_command(
            "Train it, with your loss and your AdamW", "train", *training, "-o", run, *budget
        )
        run_command("Let it write, with your sampling and your KV cache", *writing)
    ideas = [
        command_line("explain-attention", run, "The function returns a list.", "--with", folder),
        command_line("generate", "gpt2", "The meaning of life is", "--with", folder),
    ]
    show(Text(), commands("Look inside it, or run GPT-2 on your code", ideas))
