"""Which encoding a file has, or that it is not text. One call to chardet tells both.

source.py then decodes strictly, so a byte that does not fit is refused with its line.
"""

import codecs
import itertools
import re
import string
import textwrap
from collections.abc import Iterator

import chardet

from tfm.tokenizer.common.errors import NotTextError
from tfm.tokenizer.common.notices import Notify

_ASCII_TEXT = string.printable.encode()
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19]")
# What people give in place of a text: by the MIME type that chardet finds, or by its first bytes.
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


def find_encoding(name: str, blocks: Iterator[bytes], given: str | None, notify: Notify) -> str:
    """The codec for the file that is called `name`, where the user has `given` one or none.

    A byte-order mark, or accents in valid UTF-8, outrank --encoding: that flag serves all the
    files of a command, and usually only some of them need it.
    """
    sample, given = _sample(blocks), codec_name(given)
    # Plain ASCII, such as "1+AOk-", can pass for the two mail encodings that are left out.
    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, prefer_superset=True, exclude_encodings=["utf-7", "hz"]
    )
    for sign, kind in _OTHER_TYPES.items():
        if sample.startswith(sign) if isinstance(sign, bytes) else sign in str(found["mime_type"]):
            raise NotTextError(f"{name} is {kind}.")
    detected = "utf-8-sig" if sample.startswith(codecs.BOM_UTF8) else codec_name(found["encoding"])
    if detected in ("utf-8-sig", "utf-16", "utf-32"):  # by a byte-order mark
        return detected
    if detected == "utf-8" and not given.startswith("utf-"):
        if sample and given:
            notify(f"{name} is valid UTF-8, so it is read as that, not as {given}.")
        return detected
    is_wide = detected.startswith(("utf-16-", "utf-32-"))
    if given not in ("", "utf-16", "utf-32") and (given.startswith("utf-") or not is_wide):
        return given
    # chardet names ASCII by its superset, and takes UTF-8 with one stray byte for another encoding.
    if _is_mostly_utf8(sample):
        return "utf-8"
    # The zeros in an array of small numbers look like UTF-16, but they decode to control codes.
    if not detected or (is_wide and _CONTROL.search(sample.decode(detected, "ignore"))):
        raise NotTextError(f"{name} holds binary data. Give a text file, or name its --encoding.")
    notify(
        f"{name} is read as {found['encoding']}, which gives '{_example(sample, detected)}'. "
        "If that is wrong, give --encoding."
    )
    return detected


def codec_name(encoding: str | None) -> str:
    """Python's one spelling of an encoding's name.

    >>> codec_name("Windows-1252")
    'cp1252'
    """
    return codecs.lookup(encoding).name if encoding else ""


def _sample(blocks: Iterator[bytes]) -> bytes:
    """The file's first kilobyte, which shows its type, and up to two blocks at its first accent."""
    start = next(blocks, b"")
    accented = itertools.dropwhile(_is_plain, itertools.chain([start[1024:]], blocks))
    rest = b"".join(itertools.islice(accented, 2))
    # Many pages of ASCII would mislead chardet, but the words before an accent show its language.
    skipped = max(0, len(rest) - len(rest.lstrip(_ASCII_TEXT)) - 4096)
    return (start[:1024] + rest[skipped:]).removesuffix(b"\x1a")  # DOS ends a file with Ctrl-Z


def _is_mostly_utf8(sample: bytes) -> bool:
    """Whether half of the accents or more are valid UTF-8, which does not happen by chance."""
    if b"\0" in sample or b"\x1b$" in sample:  # UTF-16 and ISO-2022 need no accents
        return False
    text = sample.decode(errors="replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 2 * text.count("\ufffd") <= beyond_ascii


def _is_plain(block: bytes) -> bool:
    """Whether it is ASCII, without the zeros of UTF-16 or the escapes of ISO-2022."""
    return block.isascii() and b"\0" not in block and b"\x1b$" not in block


def _example(sample: bytes, encoding: str) -> str:
    """The line that best shows whether the encoding is right: the one with most other letters."""
    lines = sample[:100_000].decode(encoding, "ignore").splitlines()
    pieces = [piece for line in lines for piece in textwrap.wrap(line, 60)]
    return max(pieces, key=lambda piece: sum(not c.isascii() for c in set(piece)), default="")
