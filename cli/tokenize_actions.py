"""What `tfm tokenize` does once its arguments are checked; kept apart so that help is quick."""

import dataclasses
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from tfm.cli.commands.tokenize import Questions
from tfm.cli.console import command_line, console, note, show, warn, write_json
from tfm.cli.tokenize_ids import write_decoded, write_ids, write_json_in_parts
from tfm.cli.views import tokenizer as views
from tfm.cli.views.facts import commands, saved
from tfm.model.storage.overwrite import check_file
from tfm.tokenizer.batches import stream_ids
from tfm.tokenizer.bpe import check_vocab_size, train_bpe
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MB
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.merges import build_word, first_merges
from tfm.tokenizer.readers.settings import ReadSettings
from tfm.tokenizer.tokenizer import Tokenizer

_MEASURED = 4 * MB  # bytes on which a new tokenizer's bytes per token are measured
_SHOWN_TOKENS = 400  # of a file, on a terminal
_SHOWN_MERGES = 8  # after training


def train(
    files: list[str],
    output: Path,
    vocab_size: int,
    questions: Questions,
    reading: ReadSettings,
    *,
    force: bool,
    as_json: bool,
) -> None:
    check_vocab_size(vocab_size)
    check_file(output, force, files)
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
    size, count, whole = _measure(tokenizer, corpus)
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
    )
    show(*(part for drawing in drawings for part in ("", drawing)))
    show("", commands("Next", [command_line("tokenize", "--tokenizer", output, "--text", "Hello")]))


def use(
    name: str, files: list[str], questions: Questions, reading: ReadSettings, *, as_json: bool
) -> None:
    from tfm.model.storage.locate import load_tokenizer

    for file in files:
        if file != "-" and not os.path.lexists(file):
            raise TfmError(f"{file} does not exist. Check the path, or give a text with --text.")
    tokenizer = load_tokenizer(name, note)
    if questions.decode is not None:
        write_decoded(tokenizer, questions.decode, as_json)
    elif files:
        batches = stream_ids(tokenizer, Corpus(files, reading, note).chunks())
        if as_json:
            write_json_in_parts(tokenizer, batches)
        elif questions.ids or not sys.stdout.isatty():
            write_ids(batches)
        else:
            _preview(tokenizer, batches)
    else:
        facts, drawings = _answer(tokenizer, questions)
        if as_json:
            write_json(facts)
        elif questions.ids:
            write_ids([facts["ids"]])
        else:
            show(*[part for drawing in drawings for part in ("", drawing)][1:])


def _measure(tokenizer: Tokenizer, corpus: Corpus) -> tuple[int, int, bool]:
    """The bytes and tokens at the start of the corpus, and whether that was all of it."""
    texts, size, whole = [], 0, True
    for chunk in corpus.chunks():
        if size >= _MEASURED:
            whole = False
            break
        texts.append(chunk)
        size += len(chunk.text.encode())
    count = sum(map(len, stream_ids(tokenizer, texts))) - sum(c.ends_document for c in texts)
    return size, count, whole


def _answer(tokenizer: Tokenizer, asked: Questions) -> tuple[dict[str, Any], list[RenderableType]]:
    """The answers to --text, --merges and --word, both as JSON and as drawings."""
    facts: dict[str, Any] = {}
    drawings: list[RenderableType] = []
    if asked.text is not None:
        ids = tokenizer.encode(asked.text, allow_special=asked.allow_special)
        facts |= {"ids": ids, "tokens": tokenizer.labels(ids)}
        drawings.append(_draw(tokenizer, ids, len(ids), len(asked.text.encode())))
    if asked.merges is not None:
        merges = first_merges(tokenizer, asked.merges)
        facts["merges"] = [dataclasses.asdict(merge) for merge in merges]
        drawings.append(views.merge_list(merges))
    if asked.word is not None:
        steps = build_word(tokenizer, asked.word)
        ids = tokenizer.encode(asked.word)
        facts = {"ids": ids, "tokens": tokenizer.labels(ids)} | facts
        facts["steps"] = [dataclasses.asdict(step) for step in steps]
        drawings.append(views.word_steps(asked.word, steps, ids))
    return facts, drawings


def _draw(tokenizer: Tokenizer, ids: list[int], count: int, size: int) -> RenderableType:
    return views.TokenView(ids, tokenizer.labels(ids), tokenizer.pieces(ids), count, size)


def _preview(tokenizer: Tokenizer, batches: Iterable[list[int]]) -> None:
    shown: list[int] = []
    count = size = 0
    for ids in batches:
        shown += ids[: _SHOWN_TOKENS - len(shown)]
        count += len(ids)
        size += sum(len(tokenizer.token_bytes(id)) for id in ids if id not in tokenizer.special_ids)
    show(_draw(tokenizer, shown, count, size))
