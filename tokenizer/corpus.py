"""A corpus: files, folders and standard input, read as documents, examples or conversations."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from tfm.tokenizer.batches import encode_chunks
from tfm.tokenizer.chunks import CHUNK_SIZE, Chunk, cut
from tfm.tokenizer.common.errors import NotTextError, TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.conversations import Conversation
from tfm.tokenizer.readers.data_file import DataFile
from tfm.tokenizer.readers.fields import SplitName
from tfm.tokenizer.readers.folders import (
    about_the_data,
    find_splits,
    is_within,
    label_folders,
    walk,
)
from tfm.tokenizer.readers.known_layouts import DESCRIPTIONS
from tfm.tokenizer.readers.layout import Example, Layout, Match
from tfm.tokenizer.readers.settings import DETECT, ReadSettings
from tfm.tokenizer.readers.source import Source

__all__ = ["Chunk", "Corpus", "encode_chunks"]

_DOCUMENTS = {
    "subtitles": "subtitles as their words, without time codes",
    "notebook": "a Jupyter notebook as its prose and code, without outputs",
}
# The splits that can serve each purpose, the best first.
_SERVES: dict[SplitName, tuple[SplitName, ...]] = {
    "train": ("train",),
    "valid": ("valid", "test", "train"),
    "test": ("test", "valid", "train"),
}
_Found = tuple[Path | str, Path | None]  # a file, and the folder that it was found in


class Corpus:
    """Each file, record, list item and part between separators is one document.

    Making one checks the files' kinds and encodings, so most faults show before any long work.

    `layouts` are the records that the caller can learn from. With them, a file is refused if it
    has other records, or a field that matters and would be dropped. `lists` says when plain text
    is a list, with one item on each line. `split` chooses among a data set's training,
    validation and test files; None reads them all. Files in `exclude` are never read.
    """

    def __init__(
        self,
        paths: Iterable[Path | str],
        settings: ReadSettings = DETECT,
        notify: Notify = ignore,
        *,
        lists: Literal["never", "detect", "always"] = "never",
        layouts: Sequence[Layout] | None = None,
        exclude: Iterable[Path | None] = (),
        split: SplitName | None = "train",
    ) -> None:
        self.paths = [str(path) for path in paths]
        if not self.paths:
            raise UsageError("There is no text to read. Give a file, a folder, or - for a pipe.")
        self.settings, self.notify, self._layouts = settings, notify, layouts
        self._skipped: dict[Path, list[Path]] = {}  # by folder, until they are reported
        self._splits = self._find_files([path for path in exclude if path], split)
        self._open(self._choose_split(split or "train"), lists)
        if split:
            self._choose_records(split)

    @property
    def files(self) -> list[Path]:
        """The files that are read."""
        return [file.source.path for file in self._files]

    @property
    def match(self) -> Match | None:
        """Which fields are used and which are left out, or None if there are no records."""
        return next((file.match for file in self._files if file.match), None)

    @property
    def has_documents(self) -> bool:
        """Whether its documents are records, items or separated parts, rather than whole files."""
        return any(file.has_documents for file in self._files)

    def other_split(self, split: SplitName) -> "Corpus | None":
        """The validation or test files that lie beside the training files, read the same way."""
        other = copy.copy(self)
        if not self._splits[split]:
            other._files = [copy.copy(f) for f in self._files if f.split and split in f.splits]
            for file in other._files:
                file.split = split
            return other if other._files else None
        other.paths = [str(path) for path, _ in self._splits[split]]
        other._open(self._splits[split], "always" if self.kind == "lines" else "never")
        return other

    def announce_fields(self) -> None:
        """Say which fields are read, for a caller that does not show `match` itself."""
        tables = (file.table for file in self._files if file.table)
        for examples in {str(table.match): table for table in reversed([*tables])}.values():
            examples.announce()

    def examples(self) -> Iterator[Example]:
        """The records by their roles, from the start."""
        for file in self._files:
            yield from file.examples()

    def conversations(self) -> Iterator[Conversation]:
        """The conversations, from the start."""
        for file in self._files:
            if file.kind == "conversations":
                yield from file.conversations()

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
        for file in self._files:
            yield from file.documents()

    @property
    def name(self) -> str:
        """What messages call it."""
        return _some(["standard input" if path == "-" else path for path in self.paths])

    def _find_files(
        self, exclude: list[Path], split: SplitName | None
    ) -> dict[SplitName, list[_Found]]:
        named = [Path(path) for path in self.paths]
        splits = find_splits(named, None) if split == "train" else {}
        found: dict[SplitName, list[_Found]] = {"train": [], "valid": [], "test": []}
        excluded = []
        for given, path in zip(self.paths, named, strict=True):
            folder = path if given != "-" and path.is_dir() else None
            files = self._data_in(folder) if folder else [path]
            inside = find_splits(files, folder) if folder and split else {}
            for file in files:
                if any(is_within(file, other) for other in exclude):
                    excluded.append(str(file))
                else:
                    own = splits.get(path) or inside.get(file, "train")
                    found[own].append((file if folder else given, folder))
        if excluded and not found["train"]:
            raise UsageError(
                f"{_some(excluded)} is both the training and the validation data, so the score "
                "would flatter. Leave out --valid to hold a part out, or give it other text."
            )
        if excluded:
            self.notify(f"The validation data ({_some(excluded)}) is not trained on.")
        return found

    def _data_in(self, folder: Path) -> list[Path]:
        everything = list(walk(folder))
        # Excel keeps a "~$" file beside each workbook that is open.
        files = [p for p in everything if p.is_file() and not p.name.startswith((".", "~$"))]
        self._skipped[folder] = sorted({*everything} - {*files})
        about = about_the_data(files)
        self._report_skipped(folder, about, "about the data, and no part of it")
        if not files:
            raise TfmError(f"{folder} has no text files. Give a folder or a file with text in it.")
        return [path for path in files if path not in about]

    def _choose_split(self, purpose: SplitName) -> list[_Found]:
        names = {s: _some([str(path) for path, _ in files]) for s, files in self._splits.items()}
        chosen = next((split for split in _SERVES[purpose] if self._splits[split]), None)
        if chosen is None:
            raise TfmError(
                f"{self.name} holds only validation or test data ({names['valid'] or names['test']}"
                "). To train on it all the same, give the file itself."
            )
        if chosen != "train":
            self.notify(f"Of the splits in {self.name}, reading {names[chosen]}.")
        for word, files in (("validation", names["valid"]), ("test", names["test"])):
            if purpose == "train" and files:
                self.notify(f"The {word} split ({files}) is not trained on.")
        return self._splits[chosen]

    def _choose_records(self, purpose: SplitName) -> None:
        """One file may hold several splits, with a field that says which each record is in."""
        for file in self._files:
            if len(file.splits) > 1:
                file.split = next((s for s in _SERVES[purpose] if s in file.splits), "valid")
                self.notify(f"{file.source.name}: reading the records of its {file.split} split.")

    def _open(self, found: list[_Found], lists: str) -> None:
        self._files: list[DataFile] = []
        for path, folder in found:
            try:
                source = Source(path, self.settings, self.notify)
                self._files.append(DataFile(source, self._layouts, keeps_lines=lists == "always"))
            except NotTextError:
                if folder is None or len(found) == 1:
                    raise
                self._skipped.setdefault(folder, []).append(Path(path))
        while self._skipped:
            self._report_skipped(*self._skipped.popitem(), "hidden, a run or not text")
        if not self._files:
            raise TfmError(
                f"{self.name} has no text files. Give a folder or a file with text in it."
            )
        folders = {folder for _, folder in found}
        self.kind = self._find_kind(is_one_folder=len(folders) == 1 and None not in folders)
        if self.kind == "text" and self._layouts and not self.settings.input_format:
            self._refuse_label_folders()
        if self.kind == "text" and lists != "never":
            self._find_lists(always=lists == "always")
        if self.kind == "text" and all(file.is_list for file in self._files):
            self.kind = "lines"
        self._announce_documents()
        if not self._layouts:
            self.announce_fields()
        is_text = self.kind in ("text", "lines", "conversations")
        if next(self.chunks() if is_text else self.examples(), None) is None:
            raise TfmError(
                f"There is no text in {self.name}: it is empty, or all of it was skipped. "
                "Give a file with text in it."
            )

    def _refuse_label_folders(self) -> None:
        if labels := label_folders(file.source.path for file in self._files if not file.table):
            raise TfmError(
                f"The folders {' and '.join(labels)} in {self.name} look like labels, which would "
                "be dropped. If that is right, give --input-format text. To train a classifier, "
                "save the texts as a table with the columns text and label."
            )

    def _report_skipped(self, folder: Path, paths: list[Path], reason: str) -> None:
        if paths:
            names = _some([str(path.relative_to(folder)) for path in paths])
            verb = "is" if len(paths) == 1 else "are"
            self.notify(f"{folder}: skipped {len(paths):,} that {verb} {reason} ({names}).")

    def _find_lists(self, always: bool) -> None:
        """Files are lists only if all of them are: one list among books is just text."""
        if self.settings.input_format or self.settings.separator:
            return
        if not (always or all(file.looks_like_a_list() for file in self._files)):
            return
        for file in self._files:
            file.is_list = True
        if not always:
            format = self._files[0].format
            where = "on each line" if format == "text" else "in each record"
            flag = format if format in ("text", "jsonl") else "csv"
            self.notify(
                f"Reading {self.name} as a list, with one item {where}. "
                f"For running text, give --input-format {flag}."
            )

    def _announce_documents(self) -> None:
        """One line for each format, since a folder may hold hundreds of such files."""
        for format, what in _DOCUMENTS.items():
            if names := [file.source.name for file in self._files if file.format == format]:
                more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
                self.notify(
                    f"{names[0]}{more}: reading {what}. For all of the file, give "
                    "--input-format text."
                )

    def _find_kind(self, is_one_folder: bool) -> str:
        """The name of the files' layout. Plain files are "text"."""
        kinds = {file.kind: file.source.name for file in reversed(self._files) if file.kind}
        if len(kinds) < 2:
            return next(iter(kinds), "text")
        # A user who names a book and chats means both. In a folder, one may be there by chance.
        if kinds.keys() == {"text", "conversations"} and not (is_one_folder and self._layouts):
            self.notify(
                f"{kinds['conversations']} holds conversations but {kinds['text']} does not, so "
                "all is read as plain text. To teach chatting, give only conversations."
            )
            return "text"
        held = " and ".join(f"{name} holds {DESCRIPTIONS.get(k, k)}" for k, name in kinds.items())
        raise TfmError(f"{held}. Name the files of one kind.")


def _some(names: Sequence[str]) -> str:
    return ", ".join([*names[:3], "..."] if len(names) > 3 else names)
