"""`tfm generate`: its flags, and the checks that need no model. The work is in `generating`."""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import typer

from tfm.cli import options
from tfm.cli.console import note, warn
from tfm.model.device import check_device_name
from tfm.model.inference.settings import DEFAULT_BATCH_SIZE, Sampling, Search
from tfm.tokenizer.errors import UsageError
from tfm.tokenizer.settings import ReadSettings

EXAMPLES = options.examples(
    'tfm generate book "Once upon a time" --max-tokens 300 --seed 1',
    "tfm generate book --input prompts.txt --samples 3 --json",
    "tfm generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --quantize int8",
    'tfm generate google-bert/bert-base-uncased "She wore a beautiful [MASK] to the party."',
    "tfm generate translator --input english.txt > german.txt",
)


def _flag(default: Any, help: str, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar})


def _like_other_commands(name: str) -> Any:
    return field(default=None, metadata=ReadSettings.__dataclass_fields__[name].metadata)


@dataclass(frozen=True)
class Reading:
    """Prompts from a file."""

    input: str | None = _flag(None, "One prompt or sentence on each line; - is stdin.", "FILE")
    batch_size: int | None = _flag(
        None, f"Texts to work on at once. Default: {DEFAULT_BATCH_SIZE}; more to translate.", "N"
    )
    encoding: str | None = _like_other_commands("encoding")
    input_format: str | None = _like_other_commands("input_format")
    field: str | None = _like_other_commands("field")
    delimiter: str | None = _like_other_commands("delimiter")
    header: bool | None = _like_other_commands("header")

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise UsageError(f"--batch-size must be at least 1, not {self.batch_size}.")
        self.settings()

    def settings(self) -> ReadSettings:
        values = dataclasses.asdict(self)
        return ReadSettings(**{k: values[k] for k in values.keys() - {"input", "batch_size"}})


@dataclass(frozen=True)
class Chat:
    """Instruct models."""

    chat: bool = _flag(False, "Answer PROMPT as an assistant, or with no PROMPT, converse.")
    system: str | None = _flag(None, "With --chat: the assistant's standing instructions.", "TEXT")

    def __post_init__(self) -> None:
        if self.system is not None and not self.chat:
            raise UsageError("--system is part of a conversation. Add --chat.")


@dataclass(frozen=True)
class Output:
    """Output."""

    json: bool = _flag(False, "Print each result as JSON, one object on a line.")
    echo: bool = _flag(True, "Print the prompt before its continuation.")
    copied: bool = _flag(False, "Report the longest passage copied from the training text.")


@dataclass(frozen=True)
class Request:
    """All that the user asked for."""

    texts: list[str] | None  # None if there is neither a prompt nor a file
    sampling: Sampling
    search: Search
    reading: Reading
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
    quantize: Annotated[
        Literal["int8"] | None,
        typer.Option(help="Run on the CPU with 8-bit weights: much faster, and nearly as good."),
    ] = None,
    device: options.Device = "auto",
    sampling: Sampling,
    search: Search,
    reading: Reading,
    chat: Chat,
    output: Output,
) -> None:
    """Continue a text, hold a conversation, fill in a blank or translate."""
    check_device_name(device)
    if quantize and device not in ("auto", "cpu"):
        raise UsageError(f"--quantize int8 runs on the CPU. Leave out it or --device {device}.")
    if search.is_wanted and sampling.asks_for_chance:
        raise UsageError(
            "Beam search leaves nothing to chance, so it cannot take --temperature, --top-k, "
            "--top-p, --min-p or --samples. Leave out those, or --beam and --n-best."
        )
    request = Request(_read_texts(prompt, reading), sampling, search, reading, chat, output)

    from tfm.model.storage.loading import load_model

    loaded = load_model(model, "cpu" if quantize else device, note)

    from tfm.cli.generating import run

    run(loaded, request, int8=bool(quantize))


def _read_texts(prompt: str | None, reading: Reading) -> list[str] | None:
    from tfm.tokenizer.corpus import read_lines, read_text

    if reading.input is not None:
        if prompt is not None:
            raise UsageError("There is both a PROMPT and an --input file. Give one of them.")
        return list(read_lines(reading.input, reading.settings(), warn))
    if prompt == "-":
        return [read_text("-", reading.settings(), warn).removesuffix("\n")]
    return None if prompt is None else [prompt]
