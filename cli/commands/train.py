"""`tfm train`."""

import os
import time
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
from tfm.tokenizer.common.notices import ignore
from tfm.tokenizer.readers.settings import ReadSettings

EXAMPLES = options.examples(
    "tfm train book.txt -o book",
    "tfm train book.txt -o bigger --time 10m --layers 4 --positions learned",
    "tfm train notes.txt -o tuned --from openai-community/gpt2 --lora 8",
    "tfm train --source train.en --target train.de -o translator --time 10m",
    "tfm train --resume book",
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
    run: RunSettings,
    data: DataSettings,
    model: ModelSettings,
    learning: LearningSettings,
    machine: MachineSettings,
    reading: ReadSettings,
) -> None:
    """Train a Transformer on a text or on pairs of texts, or fine-tune one."""
    started = time.monotonic()
    leads = os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ
    notify = note if leads else ignore
    settings = Settings(data, reading, run, model, learning, machine)
    if config is not None:
        settings = settings.over(Settings.from_toml(config, notify).values())
    folder = _folder(files, output, resume)

    from tfm.model.training.request import check_new_run, check_resume

    if resume:
        check_resume(folder, settings)
    else:  # under torchrun, only the leader can tell an old run from the one it is starting
        settings = check_new_run(files or [], folder, settings, force or "WORLD_SIZE" in os.environ)

    from tfm.cli import train_display
    from tfm.model.training import train as sitting
    from tfm.model.training.distributed import AnotherRankError

    if resume:
        events = sitting.resume(folder, settings, started=started, notify=notify)
    else:
        events = sitting.start(
            files or [], folder, settings, force=force, started=started, notify=notify
        )
    try:
        if not leads:
            list(events)
            return
        end = train_display.Display().follow(events, summarise=not as_json)
    except AnotherRankError:
        raise typer.Exit(1) from None
    finally:
        events.close()
    if as_json:
        write_json(train_display.as_json(end))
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
