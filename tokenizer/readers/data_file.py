"""One file of a corpus, in whichever format, as documents, examples or conversations."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from tfm.tokenizer.chunks import separate
from tfm.tokenizer.common.notices import Tally
from tfm.tokenizer.readers.conversations import Conversation, read_conversations
from tfm.tokenizer.readers.documents import find_document_format, read_notebook, read_subtitles
from tfm.tokenizer.readers.examples import Examples
from tfm.tokenizer.readers.fields import SplitName, texts_in
from tfm.tokenizer.readers.formats import CODE_SUFFIXES, RECORD_FORMATS, binary_format, find_format
from tfm.tokenizer.readers.known_layouts import CONVERSATIONS, KNOWN, TEXT
from tfm.tokenizer.readers.layout import Example, Layout, Match
from tfm.tokenizer.readers.lists import JUDGED_LINES, are_items
from tfm.tokenizer.readers.messages import without_end_marker
from tfm.tokenizer.readers.rows import list_items
from tfm.tokenizer.readers.source import Source

_END_OF_TEXT = "<|endoftext|>"
# The marker ends a document if it is alone on its line, or ends one with no space before it.
_ENDS_DOCUMENT = re.compile(r"(?m)(?:^[ \t]*|(?<=\S))<\|endoftext\|>(?=[ \t]*$)")
_BOUNDARY = "\udc81"  # a lone surrogate, which no text contains


class DataFile:
    """Without `layouts`, nothing will be learned from its records, and only their text matters.

    With `keeps_lines`, the caller wants each line of a plain file whole, even if it has cells.
    """

    def __init__(self, source: Source, layouts: Sequence[Layout] | None, keeps_lines: bool) -> None:
        self.source = source
        self.table: Examples | None = None
        self.split: SplitName | None = None  # to read, if its records are of several
        offered = layouts or (*CONVERSATIONS, *TEXT)
        format = binary_format(source)
        start = "" if format else source.start()
        if not (format or source.settings.input_format):
            format = find_document_format(source, start)
        strict = bool(layouts) and not (keeps_lines or source.settings.separator)
        self.format = format or find_format(source, offered, KNOWN, strict)
        self.is_list = self.format == "lines"
        self._has_markers = bool(_END_OF_TEXT in start and _ENDS_DOCUMENT.search(start))
        if self.format in RECORD_FORMATS:
            self.table = Examples(source, self.format, offered, strict=bool(layouts))
        if self.format != "text":
            next(self._parts(), None)
        elif _END_OF_TEXT in start and not source.settings.separator:
            source.notify(
                f"{source.name}: a line that ends in {_END_OF_TEXT} ends a document."
                if self._has_markers
                else f"{source.name} spells {_END_OF_TEXT} inside its lines, where it stays "
                f"ordinary text. To end a document there, give --separator '{_END_OF_TEXT}'."
            )

    @property
    def match(self) -> Match | None:
        return self.table.match if self.table else None

    @property
    def kind(self) -> str | None:
        """The name of its layout, "text" for a plain file, or None for a table with no rows."""
        if self.table is None:
            return "text"
        return self.table.layout.name if self.table.layout else None

    @property
    def splits(self) -> set[SplitName]:
        return self.table.splits if self.table else set()

    @property
    def has_documents(self) -> bool:
        is_separated = self._has_markers or self.source.settings.separator
        return bool(self.is_list or self.table or is_separated)

    def looks_like_a_list(self) -> bool:
        if self.table:
            texts = itertools.islice(self._parts(), 1000)
            return self.kind == "text" and are_items(["".join(text)[:1000] for text in texts])
        if (
            self.format != "text"
            or self._has_markers
            or CODE_SUFFIXES.fullmatch(self.source.suffix)
        ):
            return False
        return are_items(self.source.start().split("\n")[:JUDGED_LINES])

    def examples(self) -> Iterator[Example]:
        if self.table is None:
            return iter([])
        table = self.table
        return (e for e in table if table.split_of(e) == self.split) if self.split else iter(table)

    def conversations(self) -> Iterator[Conversation]:
        ignored = self.source.settings.ignored_fields
        return read_conversations(self.examples(), self.source.notify, ignored)

    def documents(self) -> Iterator[Iterable[str]]:
        """Each document, as blocks of text."""
        separator = self.source.settings.document_separator
        for blocks in self._parts():
            if separator:
                yield from separate(blocks, separator)
            elif self.format == "text" and not self.is_list:
                yield from separate(_with_boundaries(blocks), _BOUNDARY)
            else:
                yield blocks

    def _parts(self) -> Iterator[Iterable[str]]:
        if self.kind == "conversations":
            return ([conversation.text] for conversation in self.conversations())
        if self.table:
            return ([text.strip() if self.is_list else text] for text in self._record_texts())
        if self.format in ("subtitles", "notebook"):
            read = read_notebook if self.format == "notebook" else read_subtitles
            return iter([[read(self.source)]])
        if self.is_list:
            items = (item.removesuffix(_END_OF_TEXT) for item in list_items(self.source))
            return ([item] for item in items if item)
        return iter([self.source.blocks()])

    def _record_texts(self) -> Iterator[str]:
        blank = Tally("record", "skipped, with no text")
        for example in self.examples():
            text = example.get("text") or "\n".join(texts_in(example.values))
            text = without_end_marker(text)
            if text.strip():
                yield text
            else:
                blank.add(example.where)
        blank.report(self.source.notify)


def _with_boundaries(blocks: Iterable[str]) -> Iterator[str]:
    """The text, with `_BOUNDARY` for each marker that ends a document."""
    held = ""
    for block in blocks:
        text = held + block
        # Only the next block shows how the last line ends. Keep enough of it for a marker.
        cut = max(text.rfind("\n") + 1, len(text) - 100)
        if cut > 0 and text[cut - 1] != "\n":
            marker = text.find(
                _END_OF_TEXT, max(0, cut - len(_END_OF_TEXT)), cut + len(_END_OF_TEXT)
            )
            cut = cut if marker < 0 else marker + 1  # far from the line's end, so ordinary text
        text, held = text[:cut], text[cut:]
        yield _ENDS_DOCUMENT.sub(_BOUNDARY, text) if _END_OF_TEXT in text else text
    yield _ENDS_DOCUMENT.sub(_BOUNDARY, held)
