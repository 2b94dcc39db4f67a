"""The one way to read a user's text: unpacked, decoded, with plain line ends, a block at a time."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import itertools
import lzma
import re
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import EXPANSION_ALLOWANCE, MAX_EXPANSION, MAX_LINE
from tfm.tokenizer.common.notices import Notify, counted, ignore
from tfm.tokenizer.readers.encoding import codec_name, find_encoding
from tfm.tokenizer.readers.settings import DETECT, ReadSettings

_BLOCK = 1 << 18  # bytes
_START = 4 * _BLOCK  # bytes by which a file's encoding and its format are judged
_UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
# Data that is copied from a chatbot or a web page often keeps Markdown's ``` around it.
CODE_FENCE = re.compile(r"```\w*+ *+")
# Bytes that cannot be decoded become this lone surrogate, which no valid text contains.
_UNDECODABLE = "\udc80"
codecs.register_error("tfm.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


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
        self.is_pipe = False
        self.delimiter = ","  # between a table's columns; reading it as one finds the real one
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
        """The codec to read the file with. Raises NotTextError for other kinds of file."""
        return find_encoding(self.name, self._bytes(_START), self.settings.encoding, self.notify)

    def first_bytes(self) -> bytes:
        """Enough of the file, as it is stored, to tell its type."""
        with self.path.open("rb") as file:
            return file.read(64)

    @functools.lru_cache(maxsize=1)  # noqa: B019 - of one file only: a folder may have thousands
    def start(self) -> str:
        """The first megabyte of the text."""
        return "".join(itertools.islice(self.blocks(), _START // _BLOCK))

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
            # Joining files leaves their byte-order marks at the starts of lines.
            lines = (rest + block).removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
            if len(lines[0]) > MAX_LINE:  # the others fit in one block
                raise TfmError(
                    f"{self.name}, line {count + 1:,} is over the limit of {MAX_LINE:,} "
                    "characters. Split it, or check that this is the right file."
                )
            rest = lines.pop()
            count += len(lines)
            yield from lines
        if rest:
            yield rest

    def _decoded(self) -> Iterator[str]:
        """The text in blocks. Damage is refused with its line, or replaced if the user asked."""
        encoding = self.encoding
        given = codec_name(self.settings.encoding)
        may_replace = encoding.startswith("utf-8") and given.startswith("utf-8")
        line, replaced, first = 1, 0, 0
        for text in codecs.iterdecode(self._bytes(), encoding, "tfm.mark"):
            if (at := text.find(_UNDECODABLE)) >= 0:
                first = first or line + text.count("\n", 0, at)
                if not (may_replace and _is_slight_damage(text)):
                    before = text[:at].rpartition("\n")[2][-30:]
                    raise TfmError(
                        f"{self.name} is damaged, cut short or not {encoding.upper()}: see line "
                        f"{first:,}, after {before!r}. Retype that "
                        "character, or name the file's real --encoding. With --encoding utf-8, a "
                        "few damaged bytes in UTF-8 are replaced."
                    )
                replaced += text.count(_UNDECODABLE)
                text = text.replace(_UNDECODABLE, "\ufffd")
            line += text.count("\n")
            yield text.removesuffix("\x1a")  # DOS programs end a file with Ctrl-Z
        if replaced:
            self.notify(
                f"{self.name}: replaced {counted(replaced, 'damaged character')} by "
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
            self.path, self.is_pipe = Path(copy.name), True
            weakref.finalize(self, _discard, self.path)
            shutil.copyfileobj(pipe, copy)


def _is_slight_damage(text: str) -> bool:
    """More damage than whole accents, and in over 1% of a text, means that --encoding is wrong."""
    damaged = text.count(_UNDECODABLE)
    accents = len(text) - len(text.encode("ascii", "ignore")) - damaged
    return damaged <= max(3, len(text) / 100, accents)


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
