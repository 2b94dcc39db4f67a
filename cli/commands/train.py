"""`tfm train`."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from tfm.cli import options
from tfm.cli.console import note, write_json
from tfm.model.training.settings import (
    DataSettings,
    LearningSettings,
    MachineSettings,
    ModelSettings,
    RunSettings,
    Settings,
)
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.readers.settings import ReadSettings

EXAMPLES = options.examples(
    "tfm train book.txt -o book",
    "tfm train book.txt -o bigger --time 10m --layers 4 --positions learned",
    "tfm train notes.txt -o tuned --from openai-community/gpt2 --lora 8",
    "tfm train chats.jsonl -o tuned --from HuggingFaceTB/SmolLM2-135M-Instruct --lora 8",
    "tfm train names.txt -o names --time 1m",
    "tfm train --source train.en --target train.de -o translator --time 10m",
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
    force: options.Force = False,
    as_json: options.Json = False,
    help_all: options.HelpAll = False,
    run: RunSettings,
    data: DataSettings,
    model: ModelSettings,
    learning: LearningSettings,
    machine: MachineSettings,
    reading: ReadSettings,
) -> None:
    """Train a Transformer on a text, a list, conversations or pairs of texts, or fine-tune one."""
    from tfm.model.training import train
    from tfm.model.training.events import AnotherRankError

    settings = Settings(data, reading, run, model, learning, machine)
    if config is not None:
        settings = settings.over(Settings.from_toml(config, note).values())
    folder = _folder(files, output, resume)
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
        write_json(dataclasses.asdict(end) | {"folder": str(folder), "overfitted": end.overfitted})
    if end.signal:
        raise typer.Exit(128 + end.signal)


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
