"""Pairs of texts, from two aligned files or from one table. A pair is kept or dropped whole."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.limits import MAX_PAIRS_FILE, MAX_SENTENCE
from tfm.tokenizer.common.notices import Notify, counted, ignore
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.messages import without_end_marker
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
    left, right = ([line for (line,) in _bounded(f.name, zip(f.sentences()))] for f in files)
    shared = min(len(left), len(right))
    if any(line.strip() for line in left[shared:] + right[shared:]):  # editors add empty ones
        raise TfmError(
            f"{files[0].name} has {len(left):,} lines, but {files[1].name} has {len(right):,}. "
            "Each line must face its partner: find the one that is missing or split."
        )
    name = f"{files[0].name} and {files[1].name}"
    return _usable(zip(left, right, strict=False), name, "line", notify)


class AlignedFiles(Corpus):
    """Two files whose lines face each other. They have no fields and no splits."""

    def __init__(self, source: Path, target: Path, settings: ReadSettings, notify: Notify) -> None:
        self.paths, self.settings, self.notify = [str(source), str(target)], settings, notify
        self.kind, self._files, self._splits = "pairs", [], {"train": [], "valid": [], "test": []}
        self.pairs = read_aligned(source, target, settings, notify)


def read_pairs(corpus: Corpus) -> list[Pair]:
    """The pairs in aligned files, or in a corpus that was opened with the layouts `PAIRS`."""
    if isinstance(corpus, AlignedFiles):
        return corpus.pairs
    rows = ((example["source"], example["target"]) for example in corpus.examples())
    return _usable(_bounded(corpus.name, rows), corpus.name, "pair", corpus.notify)


def _bounded(name: str, rows: Iterable[Sequence[str]]) -> Iterator[Sequence[str]]:
    size = 0
    for row in rows:
        size += sum(map(len, row)) + _OVERHEAD * len(row)
        if size > MAX_PAIRS_FILE:
            raise TfmError(
                f"{name} is too large: pairs are held in memory, up to a limit of "
                f"{MAX_PAIRS_FILE:,} bytes a file. Use a part of it."
            )
        yield row


def _usable(rows: Iterable[Sequence[str]], name: str, unit: str, notify: Notify) -> list[Pair]:
    pairs: list[Pair] = []
    blank: list[int] = []
    overlong: list[int] = []
    for number, row in enumerate(rows, start=1):
        source, target = row[0].strip(), without_end_marker(row[1]).strip()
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
                f"{name}: dropped {counted(len(numbers), 'pair')} with {reason} "
                f"(first: {unit} {numbers[0]:,})."
            )
    if not pairs:
        raise TfmError(f"There are no usable pairs in {name}. Each needs text on both sides.")
    return pairs
