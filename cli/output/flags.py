"""The flags that say where a report goes, checked before anything slow is loaded."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from tfm.model.storage.overwrite import check_file
from tfm.tokenizer.common.errors import UsageError

Theme = Literal["auto", "dark", "light"]
FORMATS = (".png", ".svg", ".html", ".json", ".csv", ".npz")

Interactive = Annotated[
    bool, typer.Option("--interactive", "-i", help="Explore with the keyboard.")
]
OutputFile = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="Write slides (.png, .svg), a page (.html) or the numbers (.json, .csv, .npz).",
    ),
]
ThemeName = Annotated[
    Theme, typer.Option("--theme", metavar="NAME", help="Colours for a dark or a light background.")
]


@dataclass(frozen=True)
class Destination:
    file: Path | None = None
    as_json: bool = False
    force: bool = False
    theme: Theme = "auto"
    interactive: bool = False

    def check(self, inputs: Iterable[Path | str | None] = ()) -> None:
        """`inputs` are the paths that the command reads, which it must never write over."""
        if self.interactive and (self.file or self.as_json):
            raise UsageError("-i cannot go with -o or --json. Leave one out.")
        if self.interactive and not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise UsageError("-i needs a terminal for both input and output. Try -o page.html.")
        if self.file is None:
            return
        if self.file.suffix.lower() not in FORMATS:
            raise UsageError(
                f"Cannot tell the format of {self.file}. End it in {', '.join(FORMATS)}."
            )
        check_file(self.file, self.force, inputs)
