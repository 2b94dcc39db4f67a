"""The validation split: parts from all over the data, with equal parts on the same side.

Each part is hashed, and those with the lowest hashes are held out. That is a random draw which
needs no seed, and which gives every copy of a part the same fate.
"""

import hashlib
import itertools
import random
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tfm.model.data.copies import HeldOutText
from tfm.model.storage.tokens import Split
from tfm.tokenizer.chunks import Chunk, cut
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.corpus import Corpus

# These two bound the memory, to about 30 MB and 150 MB.
_MOST_CANDIDATES = 100_000
_MOST_COUNTED = 16_000_000

Part = tuple[int, str]  # the number of a document, and all or some of its text
T = TypeVar("T")


class HeldOut:
    """Chooses parts whose sizes add up to about `wanted`. Parts with equal keys go together."""

    def __init__(self, keys_and_sizes: Iterable[tuple[str, int]], wanted: int) -> None:
        sizes: dict[int, int] = {}  # for each of the lowest hashes, that of all its copies
        hashes, ceiling = array("Q"), 2**64
        self.parts = self.total = 0
        for key, size in keys_and_sizes:
            self.parts, self.total, hashed = self.parts + 1, self.total + size, _hash(key)
            if self.parts <= _MOST_COUNTED:
                hashes.append(hashed)
            if hashed < ceiling:
                sizes[hashed] = sizes.get(hashed, 0) + size
            if len(sizes) > 2 * _MOST_CANDIDATES:
                ceiling = sorted(sizes)[_MOST_CANDIDATES]
                sizes = {low: size for low, size in sizes.items() if low < ceiling}
        ordered = np.frombuffer(hashes, np.uint64)
        ordered.sort()
        self.copies = int((ordered[1:] == ordered[:-1]).sum())
        self.counted_all = self.parts <= _MOST_COUNTED
        self._chosen = _lowest(sizes, wanted)
        self._every = max(2, self.total // max(1, wanted))

    @property
    def keeps_copies_apart(self) -> bool:
        """False if the data is so nearly one part repeated that some copies had to be held out."""
        return bool(self._chosen)

    def holds(self, number: int, key: str) -> bool:
        """Whether part `number`, counted from 0, is for validation."""
        return _hash(key) in self._chosen if self._chosen else number % self._every == 1


@dataclass(frozen=True)
class Sides(Generic[T]):
    train: Callable[[], Iterator[T]]  # reads the training parts from the start
    valid: list[T]
    size: int  # the characters to train on

    def both(self) -> list[tuple[Split, Iterable[T]]]:
        return [("train", self.train()), ("valid", self.valid)]


@dataclass
class Splitter:
    """Divides data into its two sides, and tells the user what makes validation less fair."""

    notify: Notify
    most_characters: float  # to train on; of any more, a random part is read
    valid_is_given: bool = False  # by the user, and not held out by tfm
    copies: int = 0  # that were found

    def split(
        self,
        parts: Callable[[], Iterable[T]],
        text: Callable[[T], str],
        total: int,
        noun: str,
        valid: int | Iterable[T],
        key: Callable[[T], str] | None = None,
        cost: int = 1,
    ) -> Sides[T]:
        """`parts` reads them from the start, and they have `total` characters.

        `valid` is the characters to hold out, or the validation parts that the user gave.
        Parts with an equal `key`, which is their `text` unless it is given, stay on one side.
        `cost` says how many times as long as plain text a part takes to encode.
        """
        key_of, held_out, rest = key or text, None, total
        if isinstance(valid, int):
            sizes = ((key_of(part), len(text(part))) for part in parts())
            held_out = self.hold_out(sizes, valid, noun)
            valid = [part for n, part in enumerate(parts()) if held_out.holds(n, key_of(part))]
            rest -= sum(len(text(part)) for part in valid)
        share = min(1.0, self.most_characters / cost / max(1, rest))
        if share < 1:
            self.notify(f"There is time to read only part of the text: a random {share:.1%} of it.")

        def train() -> Iterator[T]:
            draw, first = random.Random(0).random, True
            for number, part in enumerate(parts()):
                drawn = draw() < share or first
                if drawn and not (held_out and held_out.holds(number, key_of(part))):
                    first = False
                    yield part

        return Sides(train, list(valid), round(rest * share))

    def without_copies(
        self,
        sides: Sides[T],
        text: Callable[[T], str],
        with_text: Callable[[T, str], T] | None = None,
    ) -> Sides[T]:
        """See to it that no validation part is mostly contained in the training parts.

        A few such parts are just not scored. If they are the majority, as when a file holds a text
        twice, their copies leave the training side. `with_text` is for parts of running text, from
        which a copy can be cut out: it gives a part another text.
        """
        # Examples often share much of their wording, as two questions with the same answer do.
        most_shared = 0.5 if with_text else 0.8
        held = HeldOutText([text(part) for part in sides.valid])
        sizes = np.array([len(own) for own in held.texts])
        shares = np.array(held.shares_in(map(text, sides.train())))
        by_chance = shares[shares <= most_shared]
        if len(by_chance) and np.median(by_chance) > 0.15:  # In ordinary prose it is about 0.
            most_shared = 0.95  # This data is made of set phrases.

        def share_of_copies() -> float:
            return sizes[shares > most_shared].sum() / max(1, sizes.sum())

        def pruned() -> Iterator[T]:
            for part in sides.train():
                if with_text is None:
                    if held.share_of(text(part)) <= most_shared:
                        yield part
                elif rest := held.cut_from(text(part)):
                    yield with_text(part, rest)

        train, size = sides.train, sides.size
        if share_of_copies() > 0.5:
            train, size = pruned, sum(len(text(part)) for part in pruned())
            if self.valid_is_given and size < sides.size / 20:
                raise TfmError(
                    "The validation data holds copies of nearly all the training data, so the "
                    "score would flatter. Give other data to validate on, or none."
                )
            if not self.valid_is_given and size < sides.size / 4:
                self.notify(
                    "The data repeats itself so much that none of the validation data is new, so "
                    "its figure flatters. Give more varied data, or give --valid."
                )
                return sides
            shares = np.array(held.shares_in(map(text, pruned())))
            if share_of_copies() > 0.5:
                return sides  # It is made of a few set phrases, and so would any new text be.
            self.notify(
                f"{sides.size - size:,} characters are not trained on, because they are copies of "
                "the validation data."
            )
        if share_of_copies() >= 0.01:
            self.notify(
                f"{share_of_copies():.0%} of the validation data is not scored, because the "
                "training data holds copies or near copies of it."
            )
        return Sides(train, list(itertools.compress(sides.valid, shares <= most_shared)), size)

    def hold_out(self, sizes: Iterable[tuple[str, int]], wanted: int, noun: str) -> HeldOut:
        held_out = HeldOut(sizes, wanted)
        if held_out.parts < 2 and noun:
            raise TfmError(
                f"There are too few {noun}: one is needed to train on, and another to validate on. "
                "Give more, or give --valid."
            )
        if held_out.copies and held_out.keeps_copies_apart and noun:
            self.copies = held_out.copies
            self.notify(
                f"{'' if held_out.counted_all else 'At least '}{held_out.copies:,} of "
                f"{held_out.parts:,} {noun} are copies of others. Equal ones stay on one side of "
                "the validation split."
            )
        return held_out


def held_out_size(total: int, most: int) -> int:
    """5% of the characters, or 10% where so few would give too noisy a figure."""
    return min(most, total // (10 if total < 200_000 else 20))


def text_parts(corpus: Corpus, wanted: int) -> Iterator[Part]:
    """Short documents whole, and long ones in blocks, for holding out `wanted` characters."""
    # At least 32 blocks are a fair sample. Longer ones have fewer seams, where context is lost.
    block = max(16, min(256, wanted // 2), min(8192, wanted // 32))
    whole = max(block, wanted if corpus.has_documents else wanted // 8)
    number, begins = 0, True
    for chunk, following in itertools.pairwise(itertools.chain(corpus.chunks(whole), [None])):
        assert chunk is not None
        ends = chunk.ends_document or following is None
        for text in [chunk.text] if begins and ends else cut([chunk.text], block):
            yield number, text
        number, begins = number + 1 if ends else number, ends


def as_chunks(parts: Iterable[Part]) -> Iterator[Chunk]:
    """One side's parts as a text of its own, in which documents still end.

    >>> [chunk.ends_document for chunk in as_chunks([(0, "a"), (0, "b"), (3, "c")])]
    [False, True, False]
    """
    for part, following in itertools.pairwise(itertools.chain(parts, [None])):
        assert part is not None
        yield Chunk(part[1], following is not None and following[0] != part[0])


def _lowest(sizes: dict[int, int], wanted: int) -> set[int]:
    """The hashes to hold out, or none if no choice would do."""
    chosen, held = set(), 0
    for hashed in sorted(sizes):
        # One much-repeated part must not become the whole validation set.
        if held < wanted and sizes[hashed] <= max(1, wanted // 2):
            chosen.add(hashed)
            held += sizes[hashed]
    if 2 * held < max(1, wanted):  # there are only a few large parts, so take the smallest
        large = [hashed for hashed in sizes if hashed not in chosen]
        if len(large) < 2:
            return set()
        chosen.add(min(large, key=sizes.__getitem__))
    return chosen


def _hash(key: str) -> int:
    """Unlike Python's own hash, it is the same in every process."""
    digest = hashlib.blake2b(key.strip().encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest)
