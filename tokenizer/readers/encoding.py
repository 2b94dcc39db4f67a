"""Which encoding a file has, or that it is not text. One call to chardet tells both.

source.py then decodes strictly, so a byte that does not fit is refused with its line.
"""

import codecs
import re
import textwrap
from collections.abc import Iterator

import chardet

from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.readers.not_text import NotTextError, refuse_other_types

_SAMPLE = 1 << 21  # bytes that chardet judges, at least; a later one may still be refused
_BEYOND_ASCII = re.compile(rb"[\0\x80-\xff]|\x1b\$")  # UTF-16 has zeros, and ISO-2022 escapes
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19]")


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
    refuse_other_types(name, sample, found["mime_type"] or "")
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
    """The file's first kilobyte, which shows its type, and its part from the first accent on."""
    start = b""
    for block in blocks:
        if not _is_plain(block) and (found := _BEYOND_ASCII.search(text := start + block)):
            skipped = max(
                1024, found.start() - 4096
            )  # the words before an accent show its language
            sample = text[:1024] + text[skipped:]
            while len(sample) < _SAMPLE and (more := next(blocks, b"")):
                sample += more
            return sample.removesuffix(b"\x1a")  # DOS programs end a file with Ctrl-Z
        start = (start + block)[:1024] + (start + block)[1024:][-4096:]
    return start


def _is_mostly_utf8(sample: bytes) -> bool:
    """Whether half of the accents or more are valid UTF-8, which does not happen by chance."""
    if b"\0" in sample or b"\x1b$" in sample:  # UTF-16 and ISO-2022 need no accents
        return False
    text = sample.decode(errors="replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 2 * text.count("\ufffd") <= beyond_ascii


def _is_plain(block: bytes) -> bool:
    """`not _BEYOND_ASCII.search(block)`, but ten times as fast."""
    return block.isascii() and b"\0" not in block and b"\x1b$" not in block


def _example(sample: bytes, encoding: str) -> str:
    """The line that best shows whether the encoding is right: the one with most other letters."""
    lines = sample[:100_000].decode(encoding, "ignore").splitlines()
    pieces = [piece for line in lines for piece in textwrap.wrap(line, 60)]
    return max(pieces, key=lambda piece: sum(not c.isascii() for c in set(piece)), default="")
