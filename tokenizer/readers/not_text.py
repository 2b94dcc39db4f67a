"""Files that people give in place of a text, and what to tell them."""

from tfm.tokenizer.common.errors import TfmError

# By the MIME type that chardet gives, or else by their first bytes.
_OFFICE = "an Office file, not text. Save it as text, CSV or .xlsx"
_OTHER_TYPES: dict[str | bytes, str] = {
    "pdf": "a PDF, not text. Extract its text first, for example with pdftotext",
    "document": _OFFICE,
    "zip": "a ZIP archive or an e-book. Unpack it, or save it as text or CSV",
    "image/": "an image, not text. Give a text file",
    "parquet": "a Parquet table in a compressed file. Unpack it",
    "zstd": "compressed with zstd. Unpack it first, or pipe it in with zstdcat",
    "x-tar": "a tar archive. Unpack it, and give the folder",
    b"\xd0\xcf\x11\xe0": _OFFICE,
    b"{\\rtf": "rich text (RTF). Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch that with 'git lfs pull'",
}


class NotTextError(TfmError):
    """The file holds something else. In a folder, such a file is skipped."""


def refuse_other_types(name: str, start: bytes, mime_type: str) -> None:
    for sign, kind in _OTHER_TYPES.items():
        if start.startswith(sign) if isinstance(sign, bytes) else sign in mime_type:
            raise NotTextError(f"{name} is {kind}.")
