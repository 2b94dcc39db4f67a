"""`tfm tokenize`: train a tokenizer, or use one and look inside it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from tfm.cli.options import Force, Json, Without, examples, with_settings
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.flags import flag
from tfm.tokenizer.common.limits import MAX_WORD
from tfm.tokenizer.readers.settings import ReadSettings

DEFAULT_VOCAB_SIZE = 4096

EXAMPLES = examples(
    "tfm tokenize book.txt -o tokenizer.json --vocab-size 2000",
    'tfm tokenize --tokenizer tokenizer.json --text "To be, or not to be"',
    'tfm tokenize --tokenizer openai-community/gpt2 --word " unbelievably"',
    'tfm tokenize --tokenizer tokenizer.json --decode "415 304 12"',
)


@dataclass(frozen=True)
class Questions:
    """Looking at tokens."""

    text: str | None = flag(None, "Show this text's tokens and their ids.", "TEXT")
    decode: str | None = flag(None, "Turn ids back into text; - reads them from a pipe.", "IDS")
    merges: int | None = flag(None, "Show the first N merges that were learned.", "N")
    word: str | None = flag(None, "Show how this word is built, merge by merge.", "WORD")
    ids: bool = flag(False, "Print only the ids, as is done for files when piped.")
    allow_special: bool = flag(False, "Read <|endoftext|> and the like in --text as one token.")

    def __post_init__(self) -> None:
        if self.merges is not None and self.merges < 1:
            raise UsageError(f"--merges {self.merges} would show nothing. Give 1 or more.")
        if self.word is not None and not 0 < len(self.word) <= MAX_WORD:
            raise UsageError(f"--word takes 1 to {MAX_WORD} characters. For more, use --text.")
        if self.allow_special and self.text is None:
            raise UsageError("--allow-special is for --text. For files, use --separator.")

    @property
    def about_merges(self) -> bool:
        return self.merges is not None or self.word is not None


@with_settings
def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE",
            help="Text to learn from or to encode: files, folders, or - for standard input.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Train a tokenizer and save it here."),
    ] = None,
    vocab_size: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"Tokens to learn. Default: {DEFAULT_VOCAB_SIZE:,}."),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="FILE_OR_MODEL", help="Use this tokenizer.json, or this model's."),
    ] = None,
    as_json: Json = False,
    force: Force = False,
    *,
    questions: Questions,
    reading: Annotated[ReadSettings, Without(("source_field", "target_field"))],
) -> None:
    """Train a tokenizer, or turn text into tokens and back."""
    if as_json and questions.ids:
        raise UsageError("--ids and --json are two ways to print the result. Choose one.")
    if tokenizer is None:
        _check_training(files, output, questions)
        assert files and output
        from tfm.cli.tokenize_actions import train

        size = DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
        train(files, output, size, questions, reading, force=force, as_json=as_json)
    else:
        _check_use(files, output is not None or vocab_size is not None, questions)
        from tfm.cli.tokenize_actions import use

        use(tokenizer, files or [], questions, reading, as_json=as_json)


def _check_training(files: list[str] | None, output: Path | None, questions: Questions) -> None:
    if not files or output is None:
        raise UsageError(
            "To train a tokenizer, give text and -o: tfm tokenize book.txt -o tokenizer.json\n"
            'To use one, give --tokenizer: tfm tokenize --tokenizer tokenizer.json --text "Hello"'
        )
    if str(output) == "-":
        raise UsageError("A tokenizer is saved as a file. Give its name, as in -o tokenizer.json.")
    if questions.decode is not None or questions.ids:
        raise UsageError("--decode and --ids need a tokenizer that exists. Give it as --tokenizer.")


def _check_use(files: list[str] | None, wants_training: bool, questions: Questions) -> None:
    if wants_training:
        raise UsageError(
            "-o and --vocab-size train a new tokenizer, and --tokenizer uses one that exists. "
            "Leave one out; to save ids, redirect the output with > FILE."
        )
    inputs = sum([bool(files), questions.text is not None, questions.decode is not None])
    if inputs > 1:
        raise UsageError("Give only one of FILE, --text and --decode.")
    if not (inputs or questions.about_merges):
        raise UsageError("Say what to do: give a FILE, --text, --decode, --merges or --word.")
    if questions.about_merges and (files or questions.decode is not None or questions.ids):
        raise UsageError("--merges and --word go only with --text. Ask for them separately.")
