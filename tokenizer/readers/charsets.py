"""Telling text from other files, and finding its encoding. Guesses are announced or refused."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify

HEAD = 8192  # bytes that show what kind of file it is
_SAMPLE = 1 << 16  # bytes that a guess rests on

_MARKS = {  # UTF-32's mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    rb"%PDF-": "a PDF, not text. Extract its text first, for example with pdftotext",
    rb"PK\x03\x04": "a ZIP archive or an Office file. Unpack it, or save it as text or CSV",
    rb"\xd0\xcf\x11\xe0": "an Office file, not text. Save it as text or CSV",
    rb"\{\\rtf": "rich text (RTF). Save it as plain text",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image, not text. Give a text file",
    rb"PAR1\x15": "a Parquet table. Convert it to JSON Lines or CSV",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first, or pipe it in with zstdcat",
    rb"(?s:.{257})ustar(\x00|  \x00)": "a tar archive. Unpack it, and give the folder",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch that with 'git lfs pull'",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of one
# What other encodings look like as Windows-1252, and Western languages do not.
_UNLIKELY = re.compile(
    r"[\ufffdƒ¤¦¨¯¸ýþðÝÞÐ]"  # unused bytes and rare signs; Turkish and Czech letters land here
    r"|(?<=[a-z])[À-ÖØ-ÞŠŒŽŸ]"  # a capital within a word
    r"|(?<=[A-Za-z])[‚„†‡ˆ‰˜¡¢£¥§©¬±³¶¹¼½¾¿÷](?=[a-z])"  # a symbol within a word
)


class NotTextError(TfmError):
    """The file holds something else. In a folder, such a file is skipped."""


@dataclass
class _Census:
    """How a whole file fares as UTF-8."""

    good: int = 0  # bytes that continue a valid character: about one per accent
    bad: int = 0
    first_bad_line: int = 0
    sample: bytes = b""  # the text around its bad bytes


def find_encoding(
    name: str, head: bytes, blocks: Callable[[], Iterable[bytes]], given: str | None, notify: Notify
) -> tuple[str, str]:
    """The codec to read a file with, and its `errors` setting. `blocks` reads the whole file.

    A byte-order mark, or accents in valid UTF-8, outrank `given`: one --encoding has to serve
    all the files of a command, and usually only some of them need it.
    """
    for signature, kind in _NOT_TEXT.items():
        if re.match(signature, head):
            raise NotTextError(f"{name} is {kind}.")
    given = given and codecs.lookup(given).name
    marked = next((codec for mark, codec in _MARKS.items() if head.startswith(mark)), None)
    if marked in ("utf-16", "utf-32"):
        return marked, "strict"
    if not marked and given and given.startswith(("utf-16-", "utf-32-")):
        return given, "strict"
    if wide := _unmarked_utf16(head):
        notify(f"{name} looks like {wide.upper()}, and is read so. If not, give --encoding.")
        return wide, "strict"
    if _is_binary(head):
        raise NotTextError(f"{name} holds binary data. Give a text file, or name its --encoding.")
    census = _take_census(blocks())
    legacy = None if marked or not given or given.startswith("utf-") else given
    if legacy and (census.bad or not census.good):
        return legacy, "strict"
    if census.bad:
        return _settle_bad_utf8(name, census, bool(marked), given, notify)
    if legacy:
        notify(f"{name} is valid UTF-8, so it is read as that and not as {legacy}.")
    return "utf-8-sig", "strict"


def _settle_bad_utf8(
    name: str, census: _Census, marked: bool, given: str | None, notify: Notify
) -> tuple[str, str]:
    where = f"line {census.first_bad_line:,}"
    text = census.sample.decode("cp1252", errors="replace")
    if marked or census.good >= census.bad:  # older encodings seldom form UTF-8 by chance
        if given in ("utf-8", "utf-8-sig"):
            notify(f"{name}: replaced {census.bad:,} bytes that are not UTF-8, from {where} on.")
            return "utf-8-sig", "replace"
        cause = f"mixes UTF-8 with other bytes, first in {where}"
        remedy = "Mend it, give --encoding utf-8 to replace those bytes, or name its --encoding"
    elif given:
        cause, remedy = f"is not {given} (see {where})", "Name another --encoding, or leave it out"
    elif census.good * 4 < census.bad and _looks_western(text):
        example = re.findall(r"[!-~]{0,12}[^\x00-\x7f]\S{0,12}", text)[0]
        notify(
            f"{name} is not UTF-8, so it is read as Windows-1252, which gives '{example}'. "
            "If that is wrong, give --encoding."
        )
        return "cp1252", "strict"
    else:
        cause = f"is not UTF-8 (see {where}), and its encoding is ambiguous"
        remedy = f"Name it, as in --encoding {_suggest(census.sample)}, or save the file as UTF-8"
    raise TfmError(f"{name} {cause}. {remedy}.")


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16, every space, line end and Latin letter has a zero byte, always on one side."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) <= max(len(head) / 40, 4 * min(even, odd), 1):
        return None
    codec = "utf-16-le" if odd > even else "utf-16-be"
    text = codecs.getincrementaldecoder(codec)(errors="replace").decode(head)
    return None if _CONTROLS.search(text) or "\ufffd" in text else codec


def _is_binary(head: bytes) -> bool:
    text = codecs.getincrementaldecoder("utf-8")(errors="replace").decode(head)
    share = len(_CONTROLS.findall(text)) / max(len(text), 1)
    return share > 0.02 if "\ufffd" in text else share > 0.1 and "\0" in text


def _take_census(blocks: Iterable[bytes]) -> _Census:
    census, lines = _Census(), 1
    decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
    for block in itertools.chain(blocks, [b""]):
        text = decoder.decode(block, final=not block)
        if not text.isascii():
            valid = text.encode(errors="ignore")
            bad = len(text.encode(errors="replace")) - len(valid)
            census.good += len(valid) - (len(text) - bad)
            if bad and len(census.sample) < _SAMPLE and (first := _BAD_BYTE.search(text)):
                if not census.bad:
                    census.first_bad_line = lines + text.count("\n", 0, first.start())
                around = text[max(first.start() - 40, 0) :][:_SAMPLE]
                census.sample += around.encode(errors="surrogateescape")
            census.bad += bad
        lines += text.count("\n")
    return census


def _looks_western(text: str) -> bool:
    """Western languages have an accent here and there; other scripts fill whole words."""
    accents = len(re.findall(r"[^\x00-\x7f]", text))
    in_runs = sum(map(len, re.findall(r"[^\x00-\x7f]{3,}", text)))
    return in_runs <= accents / 2 and len(_UNLIKELY.findall(text)) <= accents / 50


def _suggest(sample: bytes) -> str:
    import charset_normalizer

    whole_lines = sample[: sample.rfind(b"\n") + 1] or sample
    best = charset_normalizer.from_bytes(whole_lines).best()
    return best.encoding if best else "cp1252"
