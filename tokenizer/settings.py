"""What a user may say about their files when tfm cannot tell by looking."""

import codecs
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfm.tokenizer.errors import UsageError, did_you_mean

Notify = Callable[[str], None]
FORMATS = ("text", "jsonl", "csv")


def _option(metavar: str, help: str) -> Any:
    return dataclasses.field(default=None, metadata={"help": help, "metavar": metavar})


@dataclass(frozen=True)
class ReadSettings:
    """Reading files.

    Every setting is None unless the user gave it, and is then worked out from the file.
    """

    encoding: str | None = _option(
        "NAME", "The files' encoding, such as cp1251 or shift_jis, if it cannot be detected."
    )
    input_format: str | None = _option(
        "KIND", "Read files as text, jsonl or csv, whatever they look like."
    )
    field: str | None = _option("NAME", "The JSON field or table column that holds the text.")
    separator: str | None = _option(
        "TEXT", "Text that ends a document, such as '<|endoftext|>'. \\n is a line break."
    )
    delimiter: str | None = _option("CHAR", "What separates a table's columns: , ; | or tab.")
    header: bool | None = _option("", "Whether a table has a row that names its columns.")
    source_field: str | None = _option("NAME", "The field or column of each pair's source.")
    target_field: str | None = _option("NAME", "The field or column of each pair's target.")

    def __post_init__(self) -> None:
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.input_format not in (None, *FORMATS):
            hint = did_you_mean(str(self.input_format), FORMATS)
            raise UsageError(f"--input-format '{self.input_format}' is unknown. {hint}")
        if self.separator == "":
            raise UsageError("--separator is empty. Give the text that ends a document.")
        mark = self.column_mark
        if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
            raise UsageError(f"--delimiter '{mark}' cannot be used. Give one character, or 'tab'.")

    @property
    def column_mark(self) -> str | None:
        """The delimiter as it stands in the file; a tab is hard to type."""
        return "\t" if self.delimiter in ("tab", "\\t") else self.delimiter

    @property
    def document_mark(self) -> str | None:
        """The separator as it stands in the file."""
        return self.separator and self.separator.replace("\\n", "\n").replace("\\t", "\t")


DETECT = ReadSettings()


def ignore(message: str) -> None:
    """The `Notify` of a caller that wants no notices."""


def _check_encoding(name: str) -> None:
    try:
        "a".encode(name)  # unlike a lookup, this also refuses codecs such as base64
        codecs.getincrementaldecoder(name)
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding '{name}' is unknown. Use a name such as utf-8, utf-16, cp1252, cp1251, "
            "shift_jis or gb18030."
        ) from None
