"""The one way to read a user's text: unpacked, decoded, with plain line ends, a block at a time."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import lzma
import re
import shutil
import sys
import tempfile
import textwrap
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import chardet

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import EXPANSION_ALLOWANCE, MAX_EXPANSION, MAX_LINE
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.settings import DETECT, ReadSettings

_BLOCK = 1 << 20  # bytes
_SAMPLE = 4 << 20  # bytes that chardet judges; if a later one does not fit, reading stops there
_UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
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
# Data that is copied from a chatbot or a web page often keeps Markdown's ``` around it.
CODE_FENCE = re.compile(r"```\w*+ *+")
_BEYOND_ASCII = re.compile(rb"[\0\x80-\xff]|\x1b\$")  # UTF-16 has zeros, and ISO-2022 escapes
# Bytes that cannot be decoded become this lone surrogate, which no valid text contains.
_UNDECODABLE = "\udc80"
codecs.register_error("tfm.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class NotTextError(TfmError):
    """The file holds something else. In a folder, such a file is skipped."""


class Source:
    """A file, a pipe or "-" for standard input. It can be read many times."""

    def __init__(
        self, path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore
    ) -> None:
        self.name = "Standard input" if str(path) == "-" else str(path)
        self.settings = settings
        self._notify = notify
        self._said: set[str] = set()
        self.path = Path(path)
        unpacked_name = re.sub(r"\.(gz|bz2|xz)$", "", self.path.name.lower())
        self.suffix = Path(unpacked_name).suffix
        if str(path) == "-":
            if sys.stdin.isatty():
                keys = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
                notify(f"Reading from the keyboard. End with {keys} on a line of its own.")
            self._spool(sys.stdin.buffer)
        elif not self.path.exists():
            raise TfmError(f"{path} does not exist. Check the path.")
        elif self.path.is_dir():
            raise TfmError(f"{path} is a folder. Give a file here.")
        elif self.path.is_fifo():
            with self.path.open("rb") as pipe:
                self._spool(pipe)

    def notify(self, message: str) -> None:
        """Tell the user once, however often the file is read."""
        if message not in self._said:
            self._said.add(message)
            self._notify(message)

    @functools.cached_property
    def encoding(self) -> str:
        """The codec to read the file with. Raises NotTextError for other kinds of file.

        A byte-order mark, or accents in valid UTF-8, outrank --encoding: that flag serves all the
        files of a command, and usually only some of them need it.
        """
        sample = self._sample()
        # Plain ASCII, such as "1+AOk-", can pass for the two mail encodings that are left out.
        found = chardet.detect(
            sample, max_bytes=_SAMPLE, prefer_superset=True, exclude_encodings=["utf-7", "hz"]
        )
        kinds = [kind for start, kind in _OTHER_STARTS.items() if sample.startswith(start)]
        kinds += [kind for mime, kind in _OTHER_TYPES.items() if mime in (found["mime_type"] or "")]
        if kinds:
            raise NotTextError(f"{self.name} is {kinds[0]}.")
        name = found["encoding"] or ""
        detected, given = _codec(name), _codec(self.settings.encoding)
        if detected in ("utf-8-sig", "utf-16", "utf-32"):  # there is a byte-order mark
            return detected
        if given.startswith(("utf-16-", "utf-32-")):
            return given
        is_older = given and not given.startswith("utf-")
        if detected == "utf-8":
            if is_older and sample:
                self.notify(f"{self.name} is valid UTF-8, so it is read as that, not as {given}.")
            return detected
        if not detected.startswith("utf-"):
            if detected and (is_older or given.startswith("utf-8")):
                return given
            if _is_utf8(sample):
                return "utf-8"
        if not detected or (detected.startswith("utf-") and _has_controls(sample, detected)):
            raise NotTextError(
                f"{self.name} holds binary data. Give a text file, or name its --encoding."
            )
        self.notify(
            f"{self.name} is read as {name}, which gives '{_example(sample, name)}'. "
            "If that is wrong, give --encoding."
        )
        return detected

    def blocks(self) -> Iterator[str]:
        """The text, with CRLF and CR as LF."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        for block in self._decoded():
            yield newlines.decode(block)
        yield newlines.decode("", final=True)

    def text(self, limit: int, remedy: str = "Check that it is the right file") -> str:
        """The whole text, if it has at most `limit` characters."""
        blocks, size = [], 0
        for block in self.blocks():
            blocks.append(block)
            if (size := size + len(block)) > limit:
                raise TfmError(f"{self.name} is over the limit of {limit:,} characters. {remedy}.")
        return "".join(blocks)

    def lines(self) -> Iterator[str]:
        """The lines without their ends. Unlike `str.splitlines`, only LF, CRLF and CR end one."""
        return self._split(self.blocks())

    def sentences(self) -> Iterator[str]:
        """Like `lines`, but a stray CR in a file of LFs stays in its line, so that none shift."""
        start = next(self._decoded(), "")
        if len(re.findall(r"(?<!\r)\r++(?!\n)", start)) > start.count("\n"):
            return self.lines()
        return (line.rstrip("\r") for line in self._split(self._decoded()))

    def _split(self, blocks: Iterable[str]) -> Iterator[str]:
        rest, count = "", 0
        for block in blocks:
            lines = (rest + block).split("\n")
            if len(lines[0]) > MAX_LINE:  # the others fit in one block
                raise TfmError(
                    f"{self.name}, line {count + 1:,} is over the limit of {MAX_LINE:,} "
                    "characters. Split it, or check that this is the right file."
                )
            rest = lines.pop()
            count += len(lines)
            # Joining files leaves their byte-order marks at the starts of lines.
            yield from (line.removeprefix("\ufeff") for line in lines)
        if rest:
            yield rest.removeprefix("\ufeff")

    def _sample(self) -> bytes:
        """The file's start, then its part from just before the first byte that is not ASCII."""
        blocks = self._bytes()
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
        return sample.removesuffix(b"\x1a")

    def _decoded(self) -> Iterator[str]:
        """The text in blocks. Damage is refused with its line, or replaced if the user asked."""
        encoding = self.encoding
        may_replace = all(_codec(e).startswith("utf-8") for e in (encoding, self.settings.encoding))
        line, replaced, first = 1, 0, 0
        for text in codecs.iterdecode(self._bytes(), encoding, "tfm.mark"):
            if (at := text.find(_UNDECODABLE)) >= 0:
                first = first or line + text.count("\n", 0, at)
                # Damage in over 1% of a text, with few whole accents, means another encoding.
                is_much = text.count(_UNDECODABLE) > max(3, len(text) / 100)
                if not may_replace or (is_much and not _mostly_whole(text)):
                    raise TfmError(
                        f"{self.name} is damaged, cut short or not {encoding.upper()}: see line "
                        f"{first:,}. Mend it, or name its real --encoding. "
                        "With --encoding utf-8, a few damaged bytes in UTF-8 are replaced."
                    )
                replaced += text.count(_UNDECODABLE)
                text = text.replace(_UNDECODABLE, "\ufffd")
            line += text.count("\n")
            yield text.removesuffix("\x1a")  # DOS programs end a file with Ctrl-Z
        if replaced:
            self.notify(
                f"{self.name}: replaced {replaced:,} damaged character{'s' * (replaced > 1)} by "
                f"\ufffd, from line {first:,} on."
            )

    def _bytes(self, size: int = _BLOCK) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            start = file.peek(10)
            unpack = next((u for magic, u in _UNPACKERS.items() if re.match(magic, start)), None)
            if unpack is None:
                yield from iter(lambda: file.read(size), b"")
            else:
                yield from self._unpacked(unpack(file), file, size)

    def _unpacked(self, stream: BinaryIO, file: BinaryIO, size: int) -> Iterator[bytes]:
        total = 0
        try:
            while block := stream.read(size):
                total += len(block)
                if total > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * file.tell()):
                    raise TfmError(
                        f"{self.name} unpacks to over the limit of {MAX_EXPANSION} times its "
                        "size, which real text does not. If it is right, unpack it first."
                    )
                yield block
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise TfmError(
                f"{self.name} is damaged or cut short ({error}). Fetch or compress it again."
            ) from error

    def _spool(self, pipe: BinaryIO) -> None:
        """A pipe can be read only once, so keep a copy for as long as this object lives."""
        with tempfile.NamedTemporaryFile(prefix="tfm-input-", delete=False) as copy:
            self.path = Path(copy.name)
            weakref.finalize(self, _discard, self.path)
            shutil.copyfileobj(pipe, copy)


def _codec(name: str | None) -> str:
    """Python's one spelling of an encoding's name."""
    return codecs.lookup(name).name if name else ""


def _is_plain(block: bytes) -> bool:
    """`not _BEYOND_ASCII.search(block)`, but ten times as fast."""
    return block.isascii() and b"\0" not in block and b"\x1b$" not in block


def _is_utf8(sample: bytes) -> bool:
    """Whether bytes are ASCII, or UTF-8 with a little damage or with terminal codes.

    chardet takes the second for Mac Roman or the like, and the third for binary data.
    """
    few_zeros = sample.count(0) <= len(sample) / 10
    return few_zeros and b"\x1b$" not in sample and _mostly_whole(sample.decode(errors="tfm.mark"))


def _mostly_whole(text: str) -> bool:
    """Other encodings form a UTF-8 character by chance far less often than they fail to."""
    damaged = text.count(_UNDECODABLE)
    return len(text) - len(text.encode("ascii", "ignore")) - damaged >= 2 * damaged


def _has_controls(sample: bytes, encoding: str) -> bool:
    """The zeros in an array of numbers can look like UTF-16, but they decode to control codes."""
    return re.search(r"[\0-\x08\x0e-\x19]", sample.decode(encoding, "ignore")) is not None


def _example(sample: bytes, encoding: str) -> str:
    """The line that best shows whether the encoding is right: the one with most other letters."""
    lines = sample[:100_000].decode(encoding, "ignore").splitlines()
    pieces = [piece for line in lines for piece in textwrap.wrap(line, 60)]
    return max(pieces, key=lambda piece: sum(not c.isascii() for c in set(piece)), default="")


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
