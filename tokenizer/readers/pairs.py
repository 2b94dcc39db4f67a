"""Pairs of texts, from two aligned files or from one table. A pair is kept or dropped whole."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.limits import MAX_PAIRS_FILE, MAX_SENTENCE
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.formats import find_format, read_fields
from tfm.tokenizer.readers.settings import DETECT, ReadSettings
from tfm.tokenizer.readers.source import Source

Pair = tuple[str, str]
_OVERHEAD = 60  # bytes that Python spends on any string


def read_aligned(
    source: Path | str, target: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore
) -> list[Pair]:
    """Line n of `source` with line n of `target`."""
    if str(source) == str(target) == "-":
        raise UsageError("Only one of source and target can be standard input. Give a file.")
    files = [Source(path, settings, notify) for path in (source, target)]
    left, right = ([line for (line,) in _bounded(f, zip(f.sentences()))] for f in files)
    shared = min(len(left), len(right))
    if any(line.strip() for line in left[shared:] + right[shared:]):  # editors add empty ones
        raise TfmError(
            f"{files[0].name} has {len(left):,} lines, but {files[1].name} has {len(right):,}. "
            "Each line must face its partner: find the one that is missing or split."
        )
    name = f"{files[0].name} and {files[1].name}"
    return _usable(zip(left, right, strict=False), name, "line", notify)


def read_pair_table(
    path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore
) -> list[Pair]:
    """The pairs in a TSV, CSV or JSON Lines file."""
    file = Source(path, settings, notify)
    if not any(block.strip() for block in file.blocks()):
        raise TfmError(f"{file.name} is empty. Give a file with a source and a target in each row.")
    rows = read_fields(file, find_format(file, pair=True), pair=True)
    return _usable(_bounded(file, rows), file.name, "pair", notify)


def _bounded(file: Source, rows: Iterable[Sequence[str]]) -> Iterator[Sequence[str]]:
    size = 0
    for row in rows:
        size += sum(len(text) + _OVERHEAD for text in row)
        if size > MAX_PAIRS_FILE:
            raise TfmError(
                f"{file.name} is too large: pairs are held in memory, up to a limit of "
                f"{MAX_PAIRS_FILE:,} bytes a file. Use a part of it."
            )
        yield row


def _usable(rows: Iterable[Sequence[str]], name: str, unit: str, notify: Notify) -> list[Pair]:
    pairs: list[Pair] = []
    blank: list[int] = []
    overlong: list[int] = []
    for number, row in enumerate(rows, start=1):
        source, target = row[0].strip(), row[1].strip()
        if not (source and target):
            blank.append(number)
        elif max(len(source), len(target)) > MAX_SENTENCE:
            overlong.append(number)
        else:
            pairs.append((source, target))
    reasons = {"a blank side": blank, f"a side of over {MAX_SENTENCE:,} characters": overlong}
    for reason, numbers in reasons.items():
        if numbers:
            notify(
                f"{name}: dropped {len(numbers):,} pair{'s' * (len(numbers) > 1)} with {reason} "
                f"(first: {unit} {numbers[0]:,})."
            )
    if not pairs:
        raise TfmError(f"There are no usable pairs in {name}. Each needs text on both sides.")
    return pairs
