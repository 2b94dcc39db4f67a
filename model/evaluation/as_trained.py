"""Reading test data as a run read its training data."""

import codecs
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.flags import as_flags
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.layout import Layout
from tfm.tokenizer.readers.settings import ReadSettings


def read_as_trained(
    files: Sequence[Path],
    reading: ReadSettings,
    training: dict[str, Any],
    layouts: Sequence[Layout],
    notify: Notify,
    as_list: bool = False,
) -> Corpus:
    """Open test data with the reading settings in a run's `training`. The user's outrank them.

    With `as_list`, plain text has an item on each line, whatever the run learned from.
    """
    given, is_list = training.get("given", {}), training.get("data", {}).get("format") == "lines"
    remembered = {
        name: given[name]
        for name, value in vars(reading).items()
        if value is None and name in given
    }
    if all(map(_is_utf8, files)):  # such a file would be garbled by the training file's encoding
        remembered.pop("encoding", None)

    def opened(settings: ReadSettings) -> Corpus:
        lists: Any = "always" if is_list or as_list else "never"
        return Corpus(files, settings, notify, lists=lists, layouts=layouts, split="test")

    flags = " ".join(as_flags(ReadSettings(**remembered)))
    try:
        corpus = opened(dataclasses.replace(reading, **remembered))
        if remembered:
            notify(f"Reading {corpus.name} as in training, with {flags}")
    except TfmError:
        if not remembered or not all(file.is_file() or file.is_dir() for file in files):
            raise  # a pipe can be read only once
        corpus = opened(reading)
        notify(f"{corpus.name} is not laid out like the training data, so {flags} does not apply.")
    if not as_list and corpus.kind == "lines" and not corpus.settings.input_format:
        notify("Scoring each line as an item, as in training. Otherwise give --input-format text.")
    return corpus


def _is_utf8(path: Path) -> bool:
    """Judged by its start. UTF-16 has zero bytes, and ISO-2022 has escapes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**20)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return b"\0" not in start and b"\x1b" not in start
