"""Checksums, by which a resumed run notices that its text or its tokens have changed."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from tfm.model.training.data.tokens import SPLITS, tokens_name


def source_checksum(path: Path, run: Path) -> str:
    """Of a file, or of a folder's files apart from the `run` that may lie inside it."""
    if not path.is_dir():
        return _digest([path])
    files = sorted(path.rglob("*"))
    return _digest(file for file in files if not file.resolve().is_relative_to(run.resolve()))


def tokens_checksum(folder: Path) -> str:
    return "".join(_digest([folder / tokens_name(split)]) for split in SPLITS)


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, paths):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]
