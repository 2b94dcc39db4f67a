"""`tfm train`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfm.cli import options
from tfm.cli.commands.experiment import Jobs, Seeds, Vary, run_experiment
from tfm.cli.console import console, note, write_json
from tfm.model.objectives.support.settings import DataSettings, ObjectiveSettings
from tfm.model.training.settings import (
    LearningSettings,
    MachineSettings,
    ModelSettings,
    RunSettings,
    Settings,
)
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.readers.settings import ReadSettings

if TYPE_CHECKING:
    from tfm.model.training.events import Planned

EXAMPLES = options.examples(
    "tfm train book.txt -o book",
    "tfm train book.txt -o bigger --time 10m --layers 4 --positions learned",
    "tfm train notes.txt -o tuned --from openai-community/gpt2 --lora 8",
    "tfm train chats.jsonl -o tuned --from HuggingFaceTB/SmolLM2-135M-Instruct --lora 8",
    "tfm train names.txt -o names --time 1m",
    "tfm train reviews.csv -o classifier --label stars",
    "tfm train preferences.jsonl -o polite --from tuned",
    "tfm train --source train.en --target train.de -o translator --time 10m",
    "tfm train book.txt -o exp --vary heads=1,2,4 --seeds 3",
    "tfm train --resume book",
)
COMMON_FLAGS = (
    *("--output", "--time", "--steps", "--from", "--lora", "--valid", "--pairs", "--field"),
    *("--dry-run", "--vary", "--resume", "--force"),
)


@options.with_settings
def command(
    files: options.Files = None,
    *,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="RUN", help="The folder to train into.")
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Go on from a run's last checkpoint.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Any of the settings below, as TOML.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be learned, and stop.")
    ] = False,
    vary: Vary = None,
    seeds: Seeds = None,
    jobs: Jobs = None,
    force: options.Force = False,
    as_json: options.Json = False,
    help_all: options.HelpAll = False,
    run: RunSettings,
    data: DataSettings,
    objective: ObjectiveSettings,
    model: ModelSettings,
    learning: LearningSettings,
    machine: MachineSettings,
    reading: ReadSettings,
) -> None:
    """Train or fine-tune a Transformer on text, chats, pairs, labels, preferences or rewards."""
    from tfm.model.training import train
    from tfm.model.training.events import AnotherRankError
    from tfm.model.training.experiments.stored import is_experiment

    settings = Settings(data, reading, run, model, learning, machine, objective)
    if config is not None:
        settings = settings.over(Settings.from_toml(config, note).values())
    asks_experiment = bool(vary) or seeds is not None or jobs is not None
    if dry_run:
        if asks_experiment:
            raise UsageError("--dry-run shows one run. Leave out --vary, --seeds and --jobs.")
        if resume:
            raise UsageError("--dry-run is for a new run. To see an old one: tfm info RUN")
        _show_plan(train.dry_run(files or [], settings, note), as_json)
        return
    folder = _folder(files, output, resume)
    if asks_experiment or (resume and is_experiment(resume)):
        how = {"resume": bool(resume), "force": force, "as_json": as_json}
        run_experiment(files, folder, settings, vary, seeds, jobs, **how)
        return
    if resume:
        events = train.resume(folder, settings, notify=note)
    else:
        events = train.train(files or [], folder, settings, force=force, notify=note)

    from tfm.cli.views.training_progress import Progress

    try:
        with contextlib.closing(events):
            if not train.is_main_process():
                train.to_the_end(events)
                return
            end = Progress().follow(events, summarise=not as_json)
    except AnotherRankError:
        raise typer.Exit(1) from None
    if as_json:
        write_json(end.to_dict())
    if end.signal:
        raise typer.Exit(128 + end.signal)


def _show_plan(plan: "Planned", as_json: bool) -> None:
    from tfm.cli.views.training_plan import plan_view

    if as_json:
        example = [{"text": text, "scored": scored} for text, scored in plan.preview]
        about = plan.record.to_dict() | {"model": plan.model.to_dict(), "example": example}
        write_json({name: value for name, value in about.items() if name != "given"})
    else:
        out = console()
        out.print(plan_view(plan, out.is_terminal and not out.no_color), crop=False)


def _folder(files: list[Path] | None, output: Path | None, resume: Path | None) -> Path:
    if resume is None:
        if output is None:
            raise UsageError(
                "The run needs a folder. Name one with -o, as in: tfm train book.txt -o book"
            )
        return output
    if files or output not in (None, resume):
        raise UsageError(
            "--resume goes on with a run's own data and folder. Leave out FILE and -o."
        )
    return resume
