"""Progress through the stages of patching or of a circuit search."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from tfm.cli.views import theme
from tfm.model.inspection.prediction import patching

QUIET_SECONDS = 3  # work that ends sooner leaves no lines in a log


@contextlib.contextmanager
def stages(errors: Console) -> Iterator[patching.Progress]:
    """A bar on a terminal; elsewhere a line for each stage. It is silent after the block."""
    columns = BarColumn(complete_style=theme.ACCENT), MofNCompleteColumn(), TimeElapsedColumn()
    meter = Progress(
        "{task.description}", *columns, console=errors, transient=True, redirect_stdout=False
    )
    task, began, logged = meter.add_task(""), time.monotonic(), set()
    is_open = True

    def advance(doing: str, done: int, total: int) -> None:
        if is_open and errors.is_terminal:
            meter.update(task, description=doing, completed=done, total=total)
            meter.start()
        elif is_open and doing not in logged and time.monotonic() - began > QUIET_SECONDS:
            logged.add(doing)
            errors.print(f"{doing}: {done} of {total}", style=theme.MUTED)

    try:
        yield advance
    finally:
        is_open = False
        if errors.is_terminal:
            meter.stop()
