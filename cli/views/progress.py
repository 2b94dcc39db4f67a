"""Progress through many texts, or through stages: a bar on a terminal, or a few lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from tfm.cli.console import console, note
from tfm.cli.views import theme

MANY = 100  # texts; fewer are done too soon to need progress in a log
QUIET_SECONDS = 3  # stages that end sooner leave no lines in a log


def meter(*, shown: bool = True) -> Progress:
    """A bar on stderr that vanishes when it is done."""
    errors = console(stderr=True)
    columns = (BarColumn(complete_style=theme.ACCENT), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(
        "{task.description}",
        *columns,
        console=errors,
        transient=True,
        redirect_stdout=False,
        disable=not (shown and errors.is_terminal),
    )


@contextlib.contextmanager
def progress(doing: str, total: int, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of finished texts."""
    with meter(shown=shown and total > 1) as bar:
        task = bar.add_task(doing, total=total)

        def advance(count: int) -> None:
            before = int(bar.tasks[0].completed)
            bar.advance(task, count)
            another_quarter = 4 * (before + count) // max(total, 1) > 4 * before // max(total, 1)
            if shown and bar.disable and total >= MANY and another_quarter:
                note(f"{doing}: {before + count:,} of {total:,}")

        yield advance


@contextlib.contextmanager
def stages() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function to call with a stage's name, its steps done and its steps in all.

    That function is silent after the block, when the explorer may have taken over the screen.
    """
    bar, began, logged = meter(), time.monotonic(), set()
    task, is_open = bar.add_task(""), True

    def advance(doing: str, done: int, total: int) -> None:
        if is_open and not bar.disable:
            bar.update(task, description=doing, completed=done, total=total)
            bar.start()
        elif is_open and doing not in logged and time.monotonic() - began > QUIET_SECONDS:
            logged.add(doing)
            note(f"{doing}: {done} of {total}")

    try:
        yield advance
    finally:
        is_open = False
        if not bar.disable:
            bar.stop()
