"""Texts with labels: reading them, tidying the labels, and holding a fair part out."""

import collections
import hashlib
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tfm.model.data.batches import spread
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, Tally, counted
from tfm.tokenizer.corpus import Corpus

_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(\.0*)?")
_MOST_HELD_OUT = 2_000  # texts; these give the accuracy to within 2 points


class Labelled(NamedTuple):
    text: str
    pair: str | None  # a second text, such as the hypothesis beside a premise
    label: str
    where: str  # the file and the record

    def whole_text(self) -> str:
        return self.text if self.pair is None else f"{self.text}\n{self.pair}"


def read_labelled(corpus: Corpus, notify: Notify) -> list[Labelled]:
    """The rows that have both a text and a label."""
    has_pairs = corpus.match is not None and "text_pair" in corpus.match.used
    rows = []
    no_label = Tally("row", "left out, with an empty label")
    no_text = Tally("row", "left out, with an empty text")
    for example in corpus.examples():
        pair = example.get("text_pair", "") if has_pairs else None
        row = Labelled(example["text"], pair, " ".join(example["label"].split()), example.where)
        if not row.label:
            no_label.add(row.where)
        elif not row.whole_text().strip():
            no_text.add(row.where)
        else:
            rows.append(row)
    if not rows:
        raise TfmError(f"No row of {corpus.name} has both a text and a label. Fill them in.")
    no_label.report(notify)
    no_text.report(notify)
    return rows


def label_key(label: str) -> str:
    """What all spellings of one label have in common.

    >>> label_key("Very  good"), label_key("1.0"), label_key("1.5")
    ('very good', '1', '1.5')
    """
    number = _WHOLE_NUMBER.fullmatch(label)
    if number and number[2]:  # pandas adds ".0" to a column of numbers that has a gap
        return number[1]
    return " ".join(label.casefold().split())


def find_labels(rows: Sequence[Labelled], name: str, notify: Notify) -> list[str]:
    """The classes of the training data, in order, each in its commonest spelling."""
    spellings: dict[str, list[str]] = {}
    for label, _ in collections.Counter(row.label for row in rows).most_common():
        spellings.setdefault(label_key(label), []).append(label)
    sizes = collections.Counter(spellings[label_key(row.label)][0] for row in rows)
    lone = [label for label, size in sizes.items() if size == 1]
    if len(sizes) < 2:
        raise TfmError(
            f"Every row of {name} has the label {some(sizes)}, so there is nothing to tell apart. "
            "Add rows of another class, or name another column with --label."
        )
    if 2 * len(lone) > len(rows):
        raise TfmError(
            f"{name} has {len(sizes):,} different labels in {len(rows):,} rows ({some(sizes)}). "
            "A classifier needs several rows of each class. Add rows, round scores to a few "
            "classes, or name another column with --label."
        )
    if merged := [" = ".join(map(repr, same)) for same in spellings.values() if len(same) > 1]:
        more = f", and {len(merged) - 3:,} more" if len(merged) > 3 else ""
        notify(f"Labels that differ only in spelling are one class: {', '.join(merged[:3])}{more}.")
    if lone:
        notify(f"Labels with only one row, which is too few to learn from: {some(lone)}.")
    _report_conflicts(rows, notify)
    if all(map(_WHOLE_NUMBER.fullmatch, sizes)):
        return sorted(sizes, key=float)
    return sorted(sizes, key=label_key)


def with_known_labels(
    rows: list[Labelled], labels: Sequence[str], notify: Notify
) -> list[Labelled]:
    """The validation rows whose label is among those of the training data."""
    known = set(map(label_key, labels))
    unseen = [row.label for row in rows if label_key(row.label) not in known]
    if len(unseen) == len(rows):
        raise TfmError(
            f"The validation data has the labels {some(unseen)}, and the training data has "
            f"{some(labels)}. Use the same labels in both."
        )
    if unseen:
        notify(
            f"Left out of validation for a label that no training row has: "
            f"{counted(len(unseen), 'row')}, with {some(unseen)}."
        )
    return [row for row in rows if label_key(row.label) in known]


def stratified_split(rows: Sequence[Labelled]) -> tuple[list[Labelled], list[Labelled]]:
    """Training and validation rows, with each class's share the same on both sides.

    Copies of a text stay together, and each class keeps at least one text to train on.
    """
    copies = _by_text(rows)
    classes = {text: label_key(same[0].label) for text, same in copies.items()}
    # A hash shuffles each class with no seed, so runs with different seeds share their split.
    ordered = sorted(copies, key=lambda text: (classes[text], _hash(text)))
    candidates = [
        text
        for _, texts in itertools.groupby(ordered, key=classes.__getitem__)
        for text in list(texts)[1:]
        if len(copies[text]) <= max(1, len(rows) // 4)  # or it would be most of the validation data
    ]
    if not candidates:
        raise TfmError(
            "No class has two different texts: one to train on, and another to validate on. "
            "Give more rows, or give --valid."
        )
    # 5% of the texts, or up to 20% where so few would give too noisy a figure.
    wanted = min(_MOST_HELD_OUT, max(len(copies) // 20, min(200, len(copies) // 5)))
    held_out = {candidates[number] for number in spread(len(candidates), wanted)}
    train = [row for row in rows if _text_key(row) not in held_out]
    return train, [row for row in rows if _text_key(row) in held_out]


def some(labels: Iterable[str], most: int = 4) -> str:
    """For a message.

    >>> some("abacdef")
    "'a', 'b', 'c', 'd' and 2 more"
    """
    names = [repr(label[:40]) for label in dict.fromkeys(labels)]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _report_conflicts(rows: Sequence[Labelled], notify: Notify) -> None:
    groups = _by_text(rows).values()
    conflicts = [same for same in groups if len({label_key(row.label) for row in same}) > 1]
    if conflicts:
        first = conflicts[0]
        notify(
            f"{sum(map(len, conflicts)):,} rows have the same text as another row but a "
            f"different label, first {first[0].where}, with {some(row.label for row in first)}."
        )


def _by_text(rows: Iterable[Labelled]) -> dict[str, list[Labelled]]:
    copies: dict[str, list[Labelled]] = {}
    for row in rows:
        copies.setdefault(_text_key(row), []).append(row)
    return copies


def _text_key(row: Labelled) -> str:
    """Equal for texts that differ only in case, spaces or punctuation."""
    text = row.whole_text().casefold()
    return " ".join(re.sub(r"""[.,;:!?'"]""", " ", text).split()) or text


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
