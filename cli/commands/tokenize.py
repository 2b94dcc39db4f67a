"""`tfm tokenize`: train a tokenizer, or use one and look inside it."""

import dataclasses
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfm.cli.console import console, note, show, warn, write, write_json
from tfm.cli.options import Force, Json, Without, examples, with_settings
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.flags import flag
from tfm.tokenizer.common.limits import MAX_WORD
from tfm.tokenizer.readers.settings import ReadSettings

if TYPE_CHECKING:  # the libraries are imported where they are used, so that help is quick
    from tfm.tokenizer.tokenizer import Tokenizer

_SHOWN_MERGES = 8  # after training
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
    reading: Annotated[ReadSettings, Without(("source_field", "target_field", "label"))],
) -> None:
    """Train a tokenizer, or turn text into tokens and back."""
    if as_json and questions.ids:
        raise UsageError("--ids and --json are two ways to print the result. Choose one.")
    if tokenizer is None:
        _check_training(files, output, questions)
        assert files and output
        from tfm.model.storage.overwrite import check_file

        check_file(output, force, files)
        size = DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
        _train(files, output, size, questions, reading, as_json)
        return
    _check_use(files, output is not None or vocab_size is not None, questions)
    from tfm.model.storage.locate import load_tokenizer

    loaded = load_tokenizer(tokenizer, note)
    if questions.decode is not None:
        _decode(loaded, questions.decode, as_json)
    elif files:
        _encode(loaded, files, reading, questions.ids, as_json)
    else:
        facts, drawings = _answer(loaded, questions)
        if as_json:
            write_json(facts)
        elif questions.ids:
            write(" ".join(map(str, facts["ids"])) + "\n")
        else:
            show(*drawings[1:])


def _train(
    files: list[str],
    output: Path,
    vocab_size: int,
    questions: Questions,
    reading: ReadSettings,
    as_json: bool,
) -> None:
    from tfm.cli.views import tokenizer as views
    from tfm.cli.views.facts import commands, saved
    from tfm.tokenizer.batches import measure_compression
    from tfm.tokenizer.bpe import check_vocab_size, train_bpe
    from tfm.tokenizer.common.shell import command_line
    from tfm.tokenizer.corpus import Corpus

    check_vocab_size(vocab_size)
    corpus = Corpus(files, reading, note)
    started = time.perf_counter()
    with views.training_progress(console(stderr=True)) as progress:
        texts = (chunk.text for chunk in corpus.chunks())
        tokenizer = train_bpe(texts, vocab_size, progress=progress, notify=note)
    tokenizer.save(output)
    seconds = time.perf_counter() - started
    if tokenizer.vocab_size < vocab_size:
        warn(
            f"The text ran out of pairs to merge, so the vocabulary has {tokenizer.vocab_size:,} "
            f"tokens and not {vocab_size:,}. More text would give more."
        )
    size, count, whole = measure_compression(tokenizer, corpus.chunks())
    if not (as_json or questions.about_merges or questions.text is not None):
        questions = dataclasses.replace(questions, merges=_SHOWN_MERGES)
    facts, drawings = _answer(tokenizer, questions)
    if as_json:
        report = {"output": str(output), "vocab_size": tokenizer.vocab_size}
        write_json(report | {"bytes_per_token": size / count} | facts)
        return
    show(
        saved(str(output), f"in {seconds:.1f}s"),
        views.report(tokenizer.vocab_size, size, count, whole),
        *drawings,
        "",
        commands("Next", [command_line("tokenize", "--tokenizer", output, "--text", "Hello")]),
    )


def _encode(
    tokenizer: "Tokenizer", files: list[str], reading: ReadSettings, only_ids: bool, as_json: bool
) -> None:
    from tfm.cli.views import token_ids
    from tfm.cli.views import tokenizer as views
    from tfm.tokenizer.batches import stream_ids
    from tfm.tokenizer.corpus import Corpus

    batches = stream_ids(tokenizer, Corpus(files, reading, note, split=None).chunks())
    if as_json:
        _write_all(token_ids.as_json(tokenizer, batches))
    elif only_ids or not sys.stdout.isatty():
        _write_all(token_ids.as_line(batches))
    else:
        show(views.preview(tokenizer, batches))


def _decode(tokenizer: "Tokenizer", typed: str, as_json: bool) -> None:
    from tfm.cli.views import token_ids
    from tfm.tokenizer.readers.ids import read_ids

    batches = read_ids(typed, tokenizer.vocab_size)
    if as_json:
        ids = [id for batch in batches for id in batch]
        write_json({"ids": ids, "tokens": tokenizer.labels(ids), "text": tokenizer.decode(ids)})
    else:
        _write_all(token_ids.as_text(tokenizer, batches))
        if sys.stdout.isatty():  # a pipe gets exactly the text
            write("\n")


def _answer(tokenizer: "Tokenizer", asked: Questions) -> tuple[dict[str, Any], list[Any]]:
    """The answers to --text, --merges and --word: as JSON, and drawn after a blank line each."""
    from tfm.cli.views import tokenizer as views
    from tfm.tokenizer.merges import build_word, first_merges

    facts: dict[str, Any] = {}
    drawings: list[Any] = []
    if asked.text is not None:
        ids = tokenizer.encode(asked.text, allow_special=asked.allow_special)
        facts |= {"ids": ids, "tokens": tokenizer.labels(ids)}
        drawings += ["", views.TokenView(tokenizer, ids, len(ids), len(asked.text.encode()))]
    if asked.merges is not None:
        merges = first_merges(tokenizer, asked.merges)
        facts["merges"] = [dataclasses.asdict(merge) for merge in merges]
        drawings += ["", views.merge_list(merges)]
    if asked.word is not None:
        steps = build_word(tokenizer, asked.word)
        ids = tokenizer.encode(asked.word)
        facts = {"ids": ids, "tokens": tokenizer.labels(ids)} | facts
        facts["steps"] = [dataclasses.asdict(step) for step in steps]
        drawings += ["", views.word_steps(asked.word, steps, ids)]
    return facts, drawings


def _write_all(parts: Iterable[str]) -> None:
    for part in parts:
        write(part)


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
    for file in files or []:
        if file != "-" and not os.path.lexists(file):
            raise TfmError(f"{file} does not exist. Check the path, or give a text with --text.")
