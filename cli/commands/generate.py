"""`tfm generate`: its flags, and the checks that need no model. The work is in `generating`."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from tfm.cli import options
from tfm.cli.console import note, warn
from tfm.model.inference.settings import DEFAULT_BATCH_SIZE, Sampling, Search
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.flags import flag
from tfm.tokenizer.readers.settings import ReadSettings, unescape

EXAMPLES = options.examples(
    'tfm generate book "Once upon a time" --max-tokens 300 --seed 1',
    "tfm generate book --input prompts.txt --samples 3 --json",
    "tfm generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --quantize int8",
    'tfm generate google-bert/bert-base-uncased "She wore a beautiful [MASK] to the party."',
    "tfm generate translator --input english.txt > german.txt",
)


@dataclass(frozen=True)
class Batch:
    """Prompts from a file."""

    input: str | None = flag(None, "One prompt or sentence on each line; - is stdin.", "FILE")
    batch_size: int | None = flag(
        None, f"Texts to work on at once. Default: {DEFAULT_BATCH_SIZE}; more to translate.", "N"
    )

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise UsageError(f"--batch-size must be at least 1, not {self.batch_size}.")


@dataclass(frozen=True)
class Chat:
    """Instruct models."""

    chat: bool = flag(False, "Answer PROMPT as an assistant, or with no PROMPT, converse.")
    system: str | None = flag(None, "With --chat: the assistant's standing instructions.", "TEXT")

    def __post_init__(self) -> None:
        if self.system is not None and not self.chat:
            raise UsageError("--system is part of a conversation. Add --chat.")


@dataclass(frozen=True)
class Output:
    """Output."""

    json: bool = flag(False, "Print each result as JSON, one object on a line.")
    echo: bool = flag(True, "Print the prompt before its continuation. On by default.")
    copied: bool = flag(False, "Report the longest passage copied from the training text.")


@dataclass(frozen=True)
class Request:
    """All that the user asked for."""

    texts: list[str] | None  # None if there is neither a prompt nor a file
    sampling: Sampling
    search: Search
    batch: Batch
    reading: ReadSettings
    chat: Chat
    output: Output


@options.with_settings
def command(
    model: options.Model,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT",
            help="A text to continue or translate, or one with a [MASK] to fill in; - is stdin.",
            show_default=False,
        ),
    ] = None,
    *,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
    sampling: Sampling,
    search: Search,
    batch: Batch,
    reading: Annotated[
        ReadSettings, options.Without(("separator", "source_field", "target_field"))
    ],
    chat: Chat,
    output: Output,
) -> None:
    """Continue a text, hold a conversation, fill in a blank or translate."""
    device = options.device_for(device, quantize)
    if search.is_wanted and sampling.asks_for_chance:
        raise UsageError(
            "Beam search leaves nothing to chance, so it cannot take --temperature, --top-k, "
            "--top-p, --min-p or --samples. Leave out those, or --beam and --n-best."
        )
    sampling = dataclasses.replace(sampling, stop=[unescape(stop) for stop in sampling.stop or ()])
    texts = _read_texts(prompt, batch.input, reading)
    request = Request(texts, sampling, search, batch, reading, chat, output)

    from tfm.model.storage.loading import load_model

    loaded = load_model(model, device, note)

    from tfm.cli.generating import run

    run(loaded, request, int8=bool(quantize))


def _read_texts(prompt: str | None, file: str | None, reading: ReadSettings) -> list[str] | None:
    from tfm.tokenizer.corpus import read_lines, read_text

    if file is not None:
        if prompt is not None:
            raise UsageError("There is both a PROMPT and an --input file. Give one of them.")
        return list(read_lines(file, reading, note))
    if prompt == "-":
        return [read_text("-", reading, note).removesuffix("\n")]
    if prompt and Path(prompt).suffix and os.path.isfile(prompt):  # noqa: PTH113 - never raises
        warn(f"The name '{prompt}' is the prompt. To read the file, give --input {prompt}.")
    return None if prompt is None else [prompt]
