"""Which format a file has, and its records whatever that format is."""

import re
from collections.abc import Iterator, Sequence

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_COLUMNS
from tfm.tokenizer.readers.arrow import read_arrow
from tfm.tokenizer.readers.fields import find_named, fold
from tfm.tokenizer.readers.json_records import TWITTER_OPENING, is_record, read_json
from tfm.tokenizer.readers.layout import Layout
from tfm.tokenizer.readers.records import Record
from tfm.tokenizer.readers.rows import IsHeader
from tfm.tokenizer.readers.settings import ReadSettings
from tfm.tokenizer.readers.sheets import is_workbook, read_sheet
from tfm.tokenizer.readers.source import Source
from tfm.tokenizer.readers.tables import is_table_without_header, read_table, starts_as_a_table

RECORD_FORMATS = ("jsonl", "csv", "parquet", "arrow", "sheet", "fasttext")
# Source code is plain text, even if it opens like JSON or looks like a list.
CODE_SUFFIXES = re.compile(
    r"\.(?:pyi?|[chr]|[ch]pp|cc|cs|go|rs|java|kt|[jt]sx?|rb|pm|php|lua|swift|sh|bat|sql|s|asm"
    r"|css|html?|xml|ya?ml|toml|ini|tex|abc)"
)
_BY_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json", ".jsonc"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
}
_LIST_OF_RECORDS = re.compile(r'\s*\[\s*\{\s*"')
_WEB_PAGE = re.compile(r"(?i)\s*+<(?:!doctype html|html)\b")
_FASTTEXT = re.compile(r"((?:__label__\S++\s*+)*+)(.*)")  # a line's labels, and its text
_LANGUAGES = frozenset(
    """
    en de fr es it pt nl sv da fi pl cs ro hu el tr ru uk ar he fa hi zh ja ko vi th
    eng deu ger fra spa ita por nld rus zho jpn kor
    english german french spanish italian portuguese dutch swedish danish norwegian finnish polish
    czech romanian hungarian greek turkish russian ukrainian arabic hebrew persian hindi chinese
    japanese korean vietnamese thai deutsch englisch francais anglais espanol ingles
    """.split()  # noqa: SIM905 - a list would take a line for each word
)


def binary_format(source: Source) -> str | None:
    """The format of a table that is not stored as text."""
    start = source.first_bytes()
    if start.startswith(b"PAR1") and (
        source.suffix == ".parquet" or not start.isascii() or 0 in start
    ):
        return "parquet"
    if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    return "sheet" if is_workbook(source) else None


def stated_format(source: Source) -> str | None:
    """The format that the file's first bytes, the user or the file's name gives."""
    return binary_format(source) or source.settings.input_format or _BY_SUFFIX.get(source.suffix)


def find_format(
    source: Source, layouts: Sequence[Layout], known: Sequence[Layout] = (), strict: bool = False
) -> str:
    """The stated format, or else the one that the first lines show.

    If `strict`, the file will be learned or scored, so labels must not pass for running text.
    """
    if not (binary_format(source) or source.settings.input_format):
        _refuse_web_page(source)
        if TWITTER_OPENING.match(source.start()):
            return "jsonl"
        if strict and source.start().startswith("__label__"):
            return "fasttext"
    if stated := stated_format(source):
        return stated
    is_table = _needs_columns(layouts) or source.settings.delimiter or source.settings.label
    if CODE_SUFFIXES.fullmatch(source.suffix) and not is_table:
        return "text"
    # Not `lines()`: plain text may be one endless line.
    head = [line for line in source.start().split("\n", 20)[:20] if line.strip()]
    # The second record may be broken: reading it then says so.
    are_records = head and is_record(head[0]) and "".join(head[1:2]).lstrip()[:1] in "{["
    is_header = _header_test(source.settings, layouts, known)
    if are_records or _LIST_OF_RECORDS.match("".join(head[:3])):
        found = "jsonl"
    elif (
        is_table
        or starts_as_a_table(head, is_header, source.is_pipe)
        or (strict and is_table_without_header(source.start()))
    ):
        found = "csv"
    else:
        return "text"
    if not _needs_columns(layouts):
        kind = "JSON records" if found == "jsonl" else "a table"
        source.notify(f"{source.name} is read as {kind}. If it is not, give --input-format text.")
    return found


def read_records(
    source: Source, format: str, layouts: Sequence[Layout], known: Sequence[Layout] = ()
) -> Iterator[Record]:
    """The records of a file. The names of the layouts' fields show where a table's header is."""
    if format == "jsonl":
        return read_json(source)
    if format == "fasttext":
        return _read_fasttext(source)
    if format in ("parquet", "arrow"):
        return read_arrow(source, format)
    is_header = _header_test(source.settings, layouts, known)
    if format == "sheet":
        return read_sheet(source, is_header)
    keep_spaces = any(layout.keeps_spaces for layout in layouts)
    return read_table(source, is_header, 2 if _needs_columns(layouts) else 1, keep_spaces)


def _refuse_web_page(source: Source) -> None:
    """A download often saves a sign-in page or a preview under the name of the data."""
    is_named_as_data = source.suffix in (*_BY_SUFFIX, ".parquet", ".arrow", ".xlsx")
    if is_named_as_data and _WEB_PAGE.match(source.start()):
        raise TfmError(
            f"{source.name} is a web page, not the data that its name promises. Download it "
            "again, with the site's link to the raw file."
        )


def _read_fasttext(source: Source) -> Iterator[Record]:
    """fastText's lines, such as "__label__happy What a fine day"."""
    for number, line in enumerate(source.lines(), 1):
        if line.strip() and (found := _FASTTEXT.match(line)):
            labels = found[1].replace("__label__", "").split()
            label = labels[0] if len(labels) == 1 else labels
            yield Record(f"{source.name}, line {number:,}", {"text": found[2], "label": label})


def _needs_columns(layouts: Sequence[Layout]) -> bool:
    """Whether plain text could fill none of these layouts."""
    return all(len(layout.required) > 1 for layout in layouts)


def _header_test(
    settings: ReadSettings, layouts: Sequence[Layout], known: Sequence[Layout]
) -> IsHeader:
    """A header names a layout's fields. One usual word is not enough in a table of word pairs."""
    are_pairs = _needs_columns(layouts)
    candidates = layouts if are_pairs else [*layouts, *known]

    def names_roles(cells: list[str], layout: Layout) -> bool:
        needed = [role for role in layout.required if not role.guess] or layout.required
        found = []
        for role in needed:
            given = role.flag and getattr(settings, role.flag)
            found += find_named(cells, [given] if given else role.fields)[:1]
        return len(set(found)) == len(needed)

    def is_header(cells: list[str]) -> bool:
        if len(cells) > MAX_COLUMNS:
            return False
        if are_pairs and len(_LANGUAGES.intersection(map(fold, cells))) > 1:
            return True
        return any(names_roles(cells, layout) for layout in candidates)

    return is_header
