"""`tfm demo`: a tour that runs the real commands, and shows each before it does."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tfm.cli import options
from tfm.model.device import check_device_name
from tfm.model.training.settings import RunSettings
from tfm.tokenizer.common.errors import UsageError

if TYPE_CHECKING:
    from tfm.cli.demos.tour import Tour

Task = Literal[
    "text", "dates", "induction", "grokking", "rewards",
    "why-scale", "why-heads", "why-positions", "why-mask", "why-residual", "why-norm",
    "why-attention",
]  # fmt: skip

EXAMPLES = options.examples(
    "tfm demo",
    "tfm demo --task dates -o dates",
    "tfm demo --task induction -o copier",
    "tfm demo --task grokking -o sums --seed 1",
    "tfm demo --task why-heads -o heads",
)


def command(
    context: typer.Context,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="RUN", help="Where to train. Default: demo-run."),
    ] = None,
    task: Annotated[
        Task,
        typer.Option(
            metavar="NAME",
            help="text writes like Python's manual; dates turns '3 March 1999' into 1999-03-03; "
            "induction shows the heads that copy as they form; grokking memorises sums, and much "
            "later understands them; rewards improves a half-trained model by reinforcement "
            "learning. These each test one claim: why-scale, why-heads, "
            "why-positions, why-mask, why-residual, why-norm and why-attention.",
        ),
    ] = "text",
    time: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long to train. Default: 40s for text and dates."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Train for this many steps, as the other tasks do by default."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Another seed, another model.")] = 0,
    device: options.Device = "auto",
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """See it all in a minute: tokenize, train, generate and draw attention."""
    chosen = RunSettings(time=time, steps=steps, seed=seed)
    check_device_name(device)
    if as_json and not task.startswith("why-"):
        raise UsageError("--json is for the why-… demos. For this one, use tfm info RUN --json.")
    from tfm.cli.demos.tour import Tour

    _tour(task)(Tour(output or _unused_name(), chosen, device, force, context.obj, as_json))


def _tour(task: Task) -> "Callable[[Tour], None]":
    from tfm.cli.demos import basics

    if task in ("text", "dates"):  # these begin without torch, which takes seconds to import
        return basics.text_tour if task == "text" else basics.dates_tour

    from tfm.cli.demos import grokking, induction, rewards
    from tfm.cli.demos.why import depth, heads, mask, positions, recurrence, scale

    tours: dict[str, Callable[[Tour], None]] = {
        "induction": induction.induction_tour,
        "grokking": grokking.grokking_tour,
        "rewards": rewards.rewards_tour,
        "why-scale": scale.DEMO,
        "why-heads": heads.DEMO,
        "why-positions": positions.DEMO,
        "why-mask": mask.DEMO,
        "why-residual": depth.RESIDUAL,
        "why-norm": depth.NORM,
        "why-attention": recurrence.DEMO,
    }
    return tours[task]


def _unused_name() -> Path:
    """One that is also free with each ending that a tour adds for its other folders."""
    names = itertools.chain(["demo-run"], (f"demo-run-{number}" for number in itertools.count(2)))
    endings = ("", "-data", "-one-layer", "-base")
    return Path(next(name for name in names if not any(Path(name + x).exists() for x in endings)))
