"""`tfm train --vary`: the part of the train command that runs an experiment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tfm.cli.console import note
from tfm.cli.output.flags import Destination
from tfm.model.training.settings import DEFAULT_SECONDS, Settings, parse_duration
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.shell import command_line

Vary = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=A,B",
        help="Compare values of any setting in a fair experiment. Several make a grid.",
    ),
]
Seeds = Annotated[
    int | None, typer.Option(metavar="N", help="Runs for each condition of --vary. Default: 3.")
]
Jobs = Annotated[
    int | None,
    typer.Option(metavar="N", help="An experiment's runs at once. Default: one for each core."),
]


def run_experiment(
    files: Sequence[Path] | None,
    folder: Path,
    settings: Settings,
    vary: Sequence[str] | None,
    seeds: int | None,
    jobs: int | None,
    *,
    resume: bool,
    force: bool,
    as_json: bool,
) -> None:
    from tfm.cli.output.show import show_report
    from tfm.cli.views.experiment import report
    from tfm.cli.views.experiment_progress import follow
    from tfm.cli.views.facts import duration
    from tfm.model.training.experiments import design, running

    varied, budget = design.parse_vary(vary or ()), ""
    if resume:
        if seeds is not None:
            raise UsageError("A resumed experiment keeps its seeds. Leave out --seeds.")
        events = running.resume(folder, settings, varied, jobs=jobs, notify=note)
    else:
        if not varied and seeds is None:
            raise UsageError("--jobs is for an experiment. Add --vary or --seeds, or leave it out.")
        events = running.start(
            files or [], folder, settings, varied, seeds, jobs=jobs, force=force, notify=note
        )
        if settings.run.steps is None and not varied.keys() & {"steps", "time"}:
            budget = duration(parse_duration(settings.run.time or str(DEFAULT_SECONDS)))

    end = follow(events, budget)
    next_command = ["info", str(folder), "-o", "results.png"]
    if not end.results.is_finished:
        next_command = ["train", "--resume", str(folder)]
    if end.signal:
        note(f"Stopped and saved. To go on: {command_line(*next_command)}")
    if as_json or not end.signal:
        show_report(report(end.results), Destination(as_json=as_json), next_command, "Next:")
    if end.signal:
        raise typer.Exit(128 + end.signal)
