"""Which encoding a file has, or that it is not text. One call to chardet tells both."""

import codecs
import re
import textwrap
from collections.abc import Iterator

import chardet

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify

_SAMPLE = 4 << 20  # bytes that chardet judges; if a later one does not fit, reading stops there
_BEYOND_ASCII = re.compile(rb"[\0\x80-\xff]|\x1b\$")  # UTF-16 has zeros, and ISO-2022 escapes
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19]")

# Files that are not text, by the MIME type that chardet gives, or else by their first bytes.
_OTHER_TYPES = {
    "pdf": "a PDF, not text. Extract its text first, for example with pdftotext",
    "document": "an Office file, not text. Save it as text or CSV",
    "zip": "a ZIP archive or an e-book. Unpack it, or save it as text or CSV",
    "image/": "an image, not text. Give a text file",
    "parquet": "a Parquet table. Convert it to JSON Lines or CSV",
    "zstd": "compressed with zstd. Unpack it first, or pipe it in with zstdcat",
    "x-tar": "a tar archive. Unpack it, and give the folder",
}
_OTHER_STARTS = {
    b"\xd0\xcf\x11\xe0": _OTHER_TYPES["document"],
    b"{\\rtf": "rich text (RTF). Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch that with 'git lfs pull'",
}


class NotTextError(TfmError):
    """The file holds something else. In a folder, such a file is skipped."""


def find_encoding(name: str, blocks: Iterator[bytes], given: str | None, notify: Notify) -> str:
    """The codec for the file that is called `name`, where the user has `given` one or none.

    A byte-order mark, or accents in valid UTF-8, outrank --encoding: that flag serves all the
    files of a command, and usually only some of them need it.
    """
    sample = _sample(blocks)
    # Plain ASCII, such as "1+AOk-", can pass for the two mail encodings that are left out.
    found = chardet.detect(
        sample, max_bytes=_SAMPLE, prefer_superset=True, exclude_encodings=["utf-7", "hz"]
    )
    kinds = [kind for start, kind in _OTHER_STARTS.items() if sample.startswith(start)]
    kinds += [kind for mime, kind in _OTHER_TYPES.items() if mime in (found["mime_type"] or "")]
    if kinds:
        raise NotTextError(f"{name} is {kinds[0]}.")
    # chardet stops believing a byte-order mark at the first damaged byte.
    label = "UTF-8-SIG" if sample.startswith(codecs.BOM_UTF8) else found["encoding"] or ""
    detected, given = codec_name(label), codec_name(given)
    has_mark = detected in ("utf-8-sig", "utf-16", "utf-32")
    if given.startswith(("utf-16-", "utf-32-")) and not has_mark:
        return given
    if has_mark or detected == "utf-8":
        if sample and given and not (has_mark or given.startswith("utf-")):
            notify(f"{name} is valid UTF-8, so it is read as that, not as {given}.")
        return detected
    is_wide = detected.startswith("utf-")  # UTF-16 or UTF-32 with no mark
    if given and not (is_wide or given in ("utf-16", "utf-32")) and (label or 0 not in sample):
        return given
    # ASCII needs no notice. chardet names it by its superset, or calls its terminal codes binary.
    if _is_plain(sample) or (detected == "cp1252" and sample.isascii()):
        return "utf-8"
    # The zeros in an array of small numbers look like UTF-16, but they decode to control codes.
    if not detected or (is_wide and _CONTROL.search(sample.decode(detected, "ignore"))):
        raise NotTextError(f"{name} holds binary data. Give a text file, or name its --encoding.")
    notify(
        f"{name} is read as {label}, which gives '{_example(sample, detected)}'. If that is "
        "wrong, give --encoding; --encoding utf-8 reads UTF-8 with a few damaged bytes."
    )
    return detected


def codec_name(encoding: str | None) -> str:
    """Python's one spelling of an encoding's name.

    >>> codec_name("Windows-1252")
    'cp1252'
    """
    return codecs.lookup(encoding).name if encoding else ""


def _sample(blocks: Iterator[bytes]) -> bytes:
    """The file's start, then its part from just before the first byte that is not ASCII."""
    sample = b""
    for block in blocks:
        at = len(sample)
        sample += block
        found = None if _is_plain(block) else _BEYOND_ASCII.search(sample, at)
        # Of plain ASCII keep 1 kB, which shows the file's type, and 4 kB, its language.
        end = found.start() if found else len(sample)
        sample = sample[:1024] + sample[max(1024, end - 4096) :]
        if found:
            break
    while len(sample) <= _SAMPLE and (block := next(blocks, b"")):
        sample += block
    return sample.removesuffix(b"\x1a")  # DOS programs end a file with Ctrl-Z


def _is_plain(block: bytes) -> bool:
    """`not _BEYOND_ASCII.search(block)`, but ten times as fast."""
    return block.isascii() and b"\0" not in block and b"\x1b$" not in block


def _example(sample: bytes, encoding: str) -> str:
    """The line that best shows whether the encoding is right: the one with most other letters."""
    lines = sample[:100_000].decode(encoding, "ignore").splitlines()
    pieces = [piece for line in lines for piece in textwrap.wrap(line, 60)]
    return max(pieces, key=lambda piece: sum(not c.isascii() for c in set(piece)), default="")
