"""What a user may say about their files when tfm cannot tell by looking."""

import codecs
from dataclasses import dataclass

from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.common.flags import flag
from tfm.tokenizer.readers.fields import fold

FORMATS = ("text", "lines", "jsonl", "csv")


@dataclass(frozen=True)
class ReadSettings:
    """Reading files.

    Every setting is None unless the user gave it, and is then worked out from the file.
    """

    encoding: str | None = flag(
        None, "The files' encoding, such as cp1251 or shift_jis, if it cannot be detected.", "NAME"
    )
    input_format: str | None = flag(
        None, "Read files as text, lines (a list), jsonl or csv, whatever they look like.", "KIND"
    )
    field: str | None = flag(
        None, "The field or column that holds the text, or its path, such as lines.en.", "NAME"
    )
    label: str | None = flag(None, "The field or column that holds each text's label.", "COLUMN")
    ignore_fields: str | None = flag(None, "Fields or columns to leave out.", "A,B")
    separator: str | None = flag(
        None, "Text that ends a document, such as '<|endoftext|>'. \\n is a line break.", "TEXT"
    )
    delimiter: str | None = flag(None, "What separates a table's columns: , ; | or tab.", "CHAR")
    header: bool | None = flag(None, "Whether a table has a row that names its columns.")
    sheet: str | None = flag(None, "The sheet to read, in a workbook that has several.", "NAME")
    source_field: str | None = flag(None, "The field or column of each pair's source.", "NAME")
    target_field: str | None = flag(None, "The field or column of each pair's target.", "NAME")

    def __post_init__(self) -> None:
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.input_format not in (None, *FORMATS):
            hint = did_you_mean(str(self.input_format), FORMATS)
            raise UsageError(f"--input-format '{self.input_format}' is unknown. {hint}")
        if self.separator == "":
            raise UsageError("--separator is empty. Give the text that ends a document.")
        char = self.column_delimiter
        if char is not None and (len(char) != 1 or char in '"\r\n'):
            raise UsageError(f"--delimiter '{char}' cannot be used. Give one character, or 'tab'.")

    @property
    def ignored_fields(self) -> tuple[str, ...]:
        """The names in --ignore-fields, as `fold` spells them."""
        return tuple(filter(None, map(fold, (self.ignore_fields or "").split(","))))

    @property
    def column_delimiter(self) -> str | None:
        """The delimiter as it stands in the file; a tab is hard to type."""
        return "\t" if self.delimiter in ("tab", "\\t") else self.delimiter

    @property
    def document_separator(self) -> str | None:
        """The separator as it stands in the file."""
        return self.separator and unescape(self.separator)


DETECT = ReadSettings()


def unescape(typed: str) -> str:
    r"""A shell makes line breaks and tabs hard to type, so \n and \t stand for them."""
    return typed.replace("\\n", "\n").replace("\\t", "\t")


def _check_encoding(name: str) -> None:
    try:
        "a".encode(name)  # unlike a lookup, this also refuses codecs such as base64
        codecs.getincrementaldecoder(name)
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding '{name}' is unknown. Use a name such as utf-8, utf-16, cp1252, cp1251, "
            "shift_jis or gb18030."
        ) from None
