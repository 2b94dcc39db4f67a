"""`tfm demo`: a tour that runs the real commands, and shows each before it does."""

import itertools
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Literal

import typer

from tfm.cli import options
from tfm.model.device import check_device_name
from tfm.model.training.settings import RunSettings

EXAMPLES = options.examples(
    "tfm demo",
    "tfm demo --task dates -o dates",
    "tfm demo --task induction -o copier",
    "tfm demo --task grokking -o sums --seed 1",
)


def command(
    context: typer.Context,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="RUN", help="Where to train. Default: demo-run."),
    ] = None,
    task: Annotated[
        Literal["text", "dates", "induction", "grokking"],
        typer.Option(
            metavar="NAME",
            help="text writes like Python's manual; dates turns '3 March 1999' into 1999-03-03; "
            "induction shows the heads that copy as they form; grokking memorises sums, and much "
            "later understands them.",
        ),
    ] = "text",
    time: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long to train. Default: 40s for text and dates."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Train for this many steps, as the other two do by default."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Another seed, another model.")] = 0,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """See it all in a minute: tokenize, train, generate and draw attention."""
    chosen = RunSettings(time=time, steps=steps, seed=seed)
    check_device_name(device)
    from tfm.cli.demos.tour import Tour

    module = "basics" if task in ("text", "dates") else task
    give_tour = resolve_name(f"tfm.cli.demos.{module}:{task}_tour")
    give_tour(Tour(output or _unused_name(), chosen, device, force, context.obj))


def _unused_name() -> Path:
    """One that is also free with each ending that a tour adds for its other folders."""
    names = itertools.chain(["demo-run"], (f"demo-run-{number}" for number in itertools.count(2)))
    endings = ("", "-data", "-one-layer")
    return Path(next(name for name in names if not any(Path(name + x).exists() for x in endings)))
