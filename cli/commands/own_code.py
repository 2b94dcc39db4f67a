"""`--with`, the flag of every command that runs a model."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from tfm.cli.console import note
from tfm.model.exercises.answers import find_answers

WithCode = Annotated[
    Path | None,
    typer.Option(
        "--with",
        metavar="PATH",
        help="Run the functions in this Python file or folder in place of tfm's. See tfm learn.",
    ),
]


def own_code(path: Path | None) -> contextlib.AbstractContextManager[None]:
    """Load the model and use it inside this block."""
    if path is None:
        return contextlib.nullcontext()
    find_answers(path)  # refuses a wrong path before torch is loaded
    from tfm.model.exercises.using import using

    return using(path, note)
