"""Token ids on disk, mapped into memory, so that a corpus may be larger than the memory.

A file is a 16-byte header, then the ids as little-endian unsigned integers. Text begins with the
end-of-text token, which also parts documents; pairs are source, end, target, end, and so on.
Conversations and list items stand end to end, with a mask file of the same form beside
them (see model/data/examples.py).
"""

import contextlib
import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from tfm.model.storage import layout
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import atomic_path

Split = Literal["train", "valid"]
Kind = Literal["tokens", "mask"]
SPLITS: tuple[Split, ...] = ("train", "valid")

_MAGIC = b"tfm-ids\0"
_HEADER = struct.Struct("<8sII")  # magic, format version, bytes in each id


def tokens_name(split: Split, kind: Kind = "tokens") -> str:
    return f"{layout.DATA}/{split}.{kind}"


@contextlib.contextmanager
def token_writer(
    folder: Path, split: Split, vocab_size: int, kind: Kind = "tokens"
) -> Iterator[Callable[[np.ndarray], object]]:
    """Yields a function that appends an array of ids."""
    size = 2 if vocab_size <= 2**16 else 4
    with atomic_path(folder / tokens_name(split, kind)) as temporary, temporary.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, layout.VERSION, size))
        yield lambda ids: file.write(ids.astype(f"<u{size}").tobytes())


def write_tokens(folder: Path, split: Split, arrays: Iterable[np.ndarray], vocab_size: int) -> None:
    with token_writer(folder, split, vocab_size) as write:
        for ids in arrays:
            write(ids)


def read_tokens(folder: Path, split: Split, kind: Kind = "tokens") -> np.ndarray:
    path = layout.member(folder, tokens_name(split, kind))
    if not path.is_file():
        raise TfmError(f"{path} is missing, so the run has no copy of its text. Restore it.")
    with path.open("rb") as file:
        magic, version, size = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    if magic == _MAGIC:
        layout.check_version(version, path)
    stored = path.stat().st_size - _HEADER.size
    if magic != _MAGIC or size not in (2, 4) or stored <= 0 or stored % size:
        raise TfmError(f"{path} is damaged. Restore it from a copy.")
    return np.memmap(path, dtype=f"<u{size}", mode="r", offset=_HEADER.size)


# By these checksums, a resumed run notices that its text or its tokens have changed.


def source_checksum(path: Path, run: Path) -> str:
    """Of a file, or of a folder's files apart from the `run` that may lie inside it."""
    if not path.is_dir():
        return _digest([path])
    files = sorted(path.rglob("*"))
    return _digest(file for file in files if not file.resolve().is_relative_to(run.resolve()))


def tokens_checksum(folder: Path) -> str:
    """Of the token files, and of the mask files if there are any."""
    names = ((tokens_name(split), tokens_name(split, "mask")) for split in SPLITS)
    return "".join(_digest(folder / name for name in pair) for pair in names)


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, paths):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]
