"""Excel and OpenDocument workbooks, read by python-calamine. A sheet is a table like any other."""

import zipfile
from collections.abc import Iterator
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_WORKBOOK, MB
from tfm.tokenizer.readers.fields import fold, show_fields
from tfm.tokenizer.readers.records import Record
from tfm.tokenizer.readers.rows import IsHeader, as_records
from tfm.tokenizer.readers.source import Source

_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ABOUT = ("readme", "notes", "info", "about", "instructions", "legend", "cover", "metadata")
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def is_workbook(source: Source) -> bool:
    """By its name, or by what its archive holds: a pipe has no name."""
    start = source.first_bytes()
    if source.suffix in _SUFFIXES:
        return start.startswith((_ZIP, _OLD_OFFICE))
    return start.startswith(_ZIP) and "xl/workbook.xml" in _members(source)


def read_sheet(source: Source, is_header: IsHeader) -> Iterator[Record]:
    """The rows of the one sheet that has data, or of the one that --sheet names."""
    import python_calamine

    if sum(_members(source).values()) > MAX_WORKBOOK:
        raise TfmError(
            f"{source.name} unpacks to over the limit of {MAX_WORKBOOK // MB:,} MB. "
            "Save it as CSV, which has no limit."
        )
    try:
        with source.path.open("rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
        visible = python_calamine.SheetVisibleEnum.Visible
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        sheets = {name: book.get_sheet_by_name(name) for name in names}
    except python_calamine.CalamineError as error:
        raise TfmError(
            f"{source.name} is damaged, too large or locked by a password ({str(error)[:120]}). "
            "Save it again, or as CSV."
        ) from error
    filled = [name for name, sheet in sheets.items() if sheet.height]
    if wanted := source.settings.sheet:
        chosen = [name for name in filled if fold(name) == fold(wanted)]
    else:
        chosen = [name for name in filled if fold(name) not in _ABOUT] or filled
    if filled and len(chosen) != 1:
        raise TfmError(
            f"{source.name} has the sheets {show_fields(filled)}. Name one of them with --sheet."
        )
    if len(filled) > 1 and not wanted:
        source.notify(f"{source.name}: reading the sheet '{chosen[0]}'. For another, give --sheet.")
    rows = sheets[chosen[0]].iter_rows() if chosen else []
    texts = enumerate((list(map(_as_text, row)) for row in rows), 1)
    return as_records(source, ((n, row) for n, row in texts if "".join(row).strip()), is_header)


def _members(source: Source) -> dict[str, int]:
    """The files in a ZIP archive, with their unpacked sizes."""
    try:
        with zipfile.ZipFile(source.path) as archive:
            return {member.filename: member.file_size for member in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return {}


def _as_text(cell: Any) -> str:
    """A cell as Excel shows it: it stores every number as a float, and shows 15 digits."""
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return str(cell).lower() if isinstance(cell, bool) else str(cell).replace("\r\n", "\n")
