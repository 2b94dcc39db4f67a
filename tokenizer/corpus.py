"""A corpus: files, folders and standard input, read as documents in pieces of bounded size."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tfm.tokenizer.batches import encode_chunks
from tfm.tokenizer.chunks import CHUNK_SIZE, Chunk, cut, separate
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.conversations import Conversation, read_conversations
from tfm.tokenizer.readers.documents import find_document_format, read_notebook, read_subtitles
from tfm.tokenizer.readers.encoding import NotTextError
from tfm.tokenizer.readers.formats import (
    CODE_SUFFIXES,
    conversation_layout,
    find_format,
    read_fields,
    read_whole_records,
)
from tfm.tokenizer.readers.lists import JUDGED_LINES, are_items
from tfm.tokenizer.readers.settings import DETECT, ReadSettings
from tfm.tokenizer.readers.source import Source

__all__ = ["Chunk", "Corpus", "encode_chunks"]

# A run, finished or not, may lie inside the folder that it is trained on, and is no part of it.
_MODEL_SIGNS = ("model.safetensors", ".preparing", ".unsaved")
_DOCUMENTS = {
    "subtitles": "subtitles as their words, without time codes",
    "notebook": "a Jupyter notebook as its prose and code, without outputs",
}

Kind = Literal["text", "lines", "conversations"]


@dataclass
class _File:
    source: Source
    format: str
    layout: str | None = None  # of its conversations, if it holds any
    is_list: bool = False


class Corpus:
    """Each file, record, list item and part between separators is one document.

    Making one checks the files' kinds and encodings, so most faults show before any long work.

    `lists` says when plain text is read as a list, with one item on each line: never, when it
    looks like one, or always. With `legacy`, files that tfm 0.1 read are read as it did, so that
    its runs keep their scores. The user's `settings` outrank both.
    """

    def __init__(
        self,
        paths: Iterable[Path | str],
        settings: ReadSettings = DETECT,
        notify: Notify = ignore,
        *,
        lists: Literal["never", "detect", "always"] = "never",
        legacy: bool = False,
    ) -> None:
        self.paths = [str(path) for path in paths]
        if not self.paths:
            raise UsageError("There is no text to read. Give a file, a folder, or - for a pipe.")
        self.settings = settings
        self._notify = notify
        self._legacy = legacy
        self._files: list[_File] = []
        for path in self.paths:
            is_folder = path != "-" and Path(path).is_dir()
            self._files += self._open_folder(Path(path)) if is_folder else [self._open(path)]
        if lists != "never" and not (settings.input_format or settings.separator):
            self._find_lists(always=lists == "always")
        self.kind = self._find_kind()
        self._announce_documents()
        if next(self.chunks(), None) is None:
            raise TfmError(
                f"There is no text in {self._name}: it is empty. Give a file with text in it."
            )

    @property
    def has_documents(self) -> bool:
        """Whether its documents are records, items or separated parts, rather than whole files."""
        in_parts = any(file.format in ("lines", "jsonl", "csv") for file in self._files)
        return in_parts or bool(self.settings.separator)

    def conversations(self) -> Iterator[Conversation]:
        """The conversations, from the start."""
        for file in self._files:
            if file.layout:
                yield from read_conversations(read_whole_records(file.source, file.format))

    def documents(self) -> Iterator[str]:
        """Each document whole. For documents that may be large, use `chunks`."""
        return filter(None, map("".join, self._documents()))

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
        separator = self.settings.document_separator
        for file in self._files:
            for blocks in _read(file):
                yield from separate(blocks, separator) if separator else [blocks]

    @property
    def _name(self) -> str:
        names = ["standard input" if path == "-" else path for path in self.paths]
        return ", ".join(names[:3]) + ", ..." * (len(names) > 3)

    def _open(self, path: Path | str) -> _File:
        source = Source(path, self.settings, self._notify)
        start = next(source.blocks())
        is_guess = not (self.settings.encoding or source.encoding.startswith(("utf-", "cp1252")))
        if self._legacy and is_guess:
            source.notify(
                f"tfm 0.1, which trained this run, refused {source.name} or misread it as "
                "Windows-1252. For the score that it gave, add --encoding cp1252."
            )
        detect = not (self._legacy or self.settings.input_format)
        format = (detect and find_document_format(source, start)) or find_format(source)
        file = _File(source, format, is_list=format == "lines")
        whole_records = format in ("jsonl", "csv") and not self.settings.field
        if whole_records and not (self._legacy and _has_text_field(file)):
            file.layout = conversation_layout(source, format)
        if file.format != "text":
            next(_read(file), None)
        elif "<|endoftext|>" in start and not self.settings.separator:
            source.notify(
                f"{source.name} spells <|endoftext|>, which stays ordinary text. "
                "To end a document there, give --separator '<|endoftext|>'."
            )
        return file

    def _open_folder(self, folder: Path) -> list[_File]:
        files, skipped = [], []
        for path in _walk(folder):
            if path.name.startswith(".") or not path.is_file():
                skipped.append(path)
                continue
            try:
                files.append(self._open(path))
            except NotTextError:
                skipped.append(path)
        if skipped:
            names = ", ".join(str(path.relative_to(folder)) for path in skipped[:3])
            self._notify(
                f"{folder}: skipped {len(skipped):,} that "
                f"{'are' if len(skipped) > 1 else 'is'} hidden, a run or not text "
                f"({names}{', ...' * (len(skipped) > 3)})."
            )
        if not files:
            raise TfmError(f"{folder} has no text files. Give a folder or a file with text in it.")
        return files

    def _find_lists(self, always: bool) -> None:
        """Files are lists only if all of them are: one list among books is just text."""
        if not (always or all(map(_looks_like_a_list, self._files))):
            return
        for file in self._files:
            file.is_list = True
            file.format = "lines" if file.format == "text" else file.format
        if not always:
            format = self._files[0].format
            where, flag = (
                ("on each line", "text") if format == "lines" else ("in each record", format)
            )
            self._notify(
                f"Reading {self._name} as a list, with one item {where}. "
                f"For running text, give --input-format {flag}."
            )

    def _announce_documents(self) -> None:
        """One line for each format, since a folder may hold hundreds of such files."""
        for format, what in _DOCUMENTS.items():
            if names := [file.source.name for file in self._files if file.format == format]:
                more = f" and {len(names) - 1:,} more" * (len(names) > 1)
                self._notify(
                    f"{names[0]}{more}: reading {what}. For all of the file, give "
                    "--input-format text."
                )

    def _find_kind(self) -> Kind:
        chats = [file for file in self._files if file.layout]
        others = [file for file in self._files if not file.layout]
        if not chats:
            return "lines" if all(file.is_list for file in others) else "text"
        if others:
            self._notify(
                f"{chats[0].source.name} holds conversations but {others[0].source.name} does "
                "not, so all is read as plain text. To teach chatting, give only conversations."
            )
            return "text"
        layouts = ", ".join(dict.fromkeys(str(file.layout) for file in chats))
        self._notify(
            f"Reading {self._name} as conversations ({layouts}). "
            "For one field, give --field; for the file as it stands, --input-format text."
        )
        return "conversations"


def _looks_like_a_list(file: _File) -> bool:
    if file.format == "text" and not CODE_SUFFIXES.fullmatch(file.source.suffix):
        return are_items(next(file.source.blocks()).split("\n")[:JUDGED_LINES])
    if file.format in ("jsonl", "csv") and not file.layout:
        return are_items(["".join(text)[:1000] for text in itertools.islice(_read(file), 1000)])
    return False


def _read(file: _File) -> Iterator[Iterable[str]]:
    """A file's documents, each as blocks of text."""
    if file.layout:
        records = read_whole_records(file.source, file.format)
        return ([conversation.text] for conversation in read_conversations(records))
    if file.format == "text":
        return iter([file.source.blocks()])
    if file.format in ("subtitles", "notebook"):
        read = read_notebook if file.format == "notebook" else read_subtitles
        return iter([[read(file.source)]])
    if file.format == "lines":
        return ([item] for line in file.source.lines() if (item := line.strip()))
    return ([text.strip() if file.is_list else text] for text in _record_texts(file))


def _has_text_field(file: _File) -> bool:
    try:
        return next(read_fields(file.source, file.format), None) is not None
    except TfmError:
        return False


def _walk(folder: Path) -> Iterator[Path]:
    """Everything below, in an order that is the same on any system. Links are not entered."""
    for path in sorted(folder.iterdir(), key=lambda path: os.fsencode(path.name)):
        ordinary = path.is_dir() and not path.is_symlink() and not path.name.startswith(".")
        if ordinary and not any((path / name).exists() for name in _MODEL_SIGNS):
            yield from _walk(path)
        else:
            yield path


def _record_texts(file: _File) -> Iterator[str]:
    source, blank = file.source, 0
    for (text,) in read_fields(source, file.format):
        if text.strip():
            yield text
        else:
            blank += 1
    if blank:
        source.notify(f"{source.name}: skipped {blank:,} record{'s' * (blank > 1)} with no text.")
