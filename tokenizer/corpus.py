"""A corpus: files, folders and standard input, read as documents in pieces of bounded size."""

import itertools
import os
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path

from tfm.tokenizer.batches import encode_chunks
from tfm.tokenizer.chunks import CHUNK_SIZE, Chunk, cut
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.limits import MAX_SMALL_FILE
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.charsets import NotTextError
from tfm.tokenizer.readers.formats import find_format, read_fields, stated_format
from tfm.tokenizer.readers.settings import DETECT, ReadSettings
from tfm.tokenizer.readers.source import Source

__all__ = ["Chunk", "Corpus", "encode_chunks", "read_lines", "read_text"]

# A run, finished or not, may lie inside the folder that it is trained on, and is no part of it.
_MODEL_SIGNS = ("model.safetensors", ".preparing", ".unsaved")


class Corpus:
    """Each file, record and part between separators is one document.

    Making one checks the files' kinds and encodings, so most faults show before any long work.
    """

    def __init__(
        self,
        paths: Iterable[Path | str],
        settings: ReadSettings = DETECT,
        notify: Notify = ignore,
    ) -> None:
        self.paths = [str(path) for path in paths]
        if not self.paths:
            raise UsageError("There is no text to read. Give a file, a folder, or - for a pipe.")
        self.settings = settings
        self._files: list[tuple[Source, str]] = []
        for path in self.paths:
            if path != "-" and Path(path).is_dir():
                self._files += _open_folder(Path(path), settings, notify)
            else:
                self._files.append(_open(path, settings, notify))
        if next(self.chunks(), None) is None:
            names = ", ".join("standard input" if path == "-" else path for path in self.paths[:5])
            raise TfmError(
                f"There is no text in {names}: it is empty. Give a file with text in it."
            )

    @property
    def stored_bytes(self) -> int:
        """The size on disk: a first guess at the size of the text."""
        return sum(source.path.stat().st_size for source, _ in self._files)

    def chunks(self, size: int = CHUNK_SIZE) -> Iterator[Chunk]:
        """The text from the start, in pieces of at most `size` characters, cut between words."""
        held = None  # only the next piece shows whether this one ends a document
        for document in self._documents():
            for number, text in enumerate(cut(document, size)):
                if held is not None:
                    yield Chunk(held, ends_document=number == 0)
                held = text
        if held is not None:
            yield Chunk(held, ends_document=False)

    def _documents(self) -> Iterator[Iterable[str]]:
        separator = self.settings.document_mark
        for source, format in self._files:
            wholes = [source.blocks()] if format == "text" else _records(source, format)
            for blocks in wholes:
                yield from _separate(blocks, separator) if separator else [blocks]


def read_text(path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore) -> str:
    """The whole of a small file, such as settings."""
    return Source(path, settings, notify).text(MAX_SMALL_FILE)


def read_lines(
    path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore
) -> Iterator[str]:
    """Prompts or sentences, empty ones too: a file's lines, or the texts in its rows or records."""
    source = Source(path, settings, notify)
    format = find_format(source) if settings.field else stated_format(source) or "text"
    if format == "text":
        return source.sentences()
    return (text for (text,) in read_fields(source, format))


def _open(path: Path | str, settings: ReadSettings, notify: Notify) -> tuple[Source, str]:
    source = Source(path, settings, notify)
    start = next(source.blocks())
    format = find_format(source)
    if format != "text":
        next(read_fields(source, format), None)
    elif "<|endoftext|>" in start and not settings.separator:
        source.notify(
            f"{source.name} spells <|endoftext|>, which stays ordinary text. "
            "To end a document there, give --separator '<|endoftext|>'."
        )
    return source, format


def _open_folder(folder: Path, settings: ReadSettings, notify: Notify) -> list[tuple[Source, str]]:
    files, skipped = [], []
    for path in _walk(folder):
        if path.name.startswith(".") or not path.is_file():
            skipped.append(path)
            continue
        try:
            files.append(_open(path, settings, notify))
        except NotTextError:
            skipped.append(path)
    if skipped:
        names = ", ".join(str(path.relative_to(folder)) for path in skipped[:3])
        notify(
            f"{folder}: skipped {len(skipped):,} hidden or non-text "
            f"file{'s' * (len(skipped) > 1)} ({names}{', ...' * (len(skipped) > 3)})."
        )
    if not files:
        raise TfmError(f"{folder} has no text files. Give a folder or a file with text in it.")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    """Everything below, in an order that is the same on any system. Links are not entered."""
    for path in sorted(folder.iterdir(), key=lambda path: os.fsencode(path.name)):
        ordinary = path.is_dir() and not path.is_symlink() and not path.name.startswith(".")
        if ordinary and not any((path / name).exists() for name in _MODEL_SIGNS):
            yield from _walk(path)
        else:
            yield path


def _records(source: Source, format: str) -> Iterator[Iterable[str]]:
    blank = 0
    for (text,) in read_fields(source, format):
        if text.strip():
            yield [text]
        else:
            blank += 1
    if blank:
        source.notify(f"{source.name}: skipped {blank:,} record{'s' * (blank > 1)} with no text.")


def _separate(blocks: Iterable[str], separator: str) -> Iterator[Iterable[str]]:
    """The documents between separators, without those that are only a little white space."""
    for _, parts in itertools.groupby(_numbered_parts(blocks, separator), key=itemgetter(0)):
        texts = (text for _, text in parts if text)
        start = list(itertools.islice(texts, 3))
        if len(start) == 3 or "".join(start).strip():
            yield itertools.chain(start, texts)


def _numbered_parts(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """The text between separators, each part with the number of its document."""
    number, rest = 0, ""
    for block in blocks:
        *ended, rest = (rest + block).split(separator)
        for text in ended:
            yield number, text
            number += 1
        sure = max(len(rest) - len(separator) + 1, 0)  # what follows may begin a separator
        yield number, rest[:sure]
        rest = rest[sure:]
    yield number, rest
