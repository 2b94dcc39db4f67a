"""Held-out means unseen: finds validation text of which the training text holds a near copy.

Texts are compared by their runs of letters and digits, so case, punctuation and line breaks do
not hide a copy. Nor do a few changed words, because the runs between them still match.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

RUN = 32  # bytes, a power of two. Seven or eight words in a row are rarely equal by chance
_SHORTEST_CUT = 4 * RUN  # a shorter match inside a text is a common phrase, and not a copy
_SHORT_TEXT = 512  # characters; about a paragraph
_MOST_COMPARED = 2_000_000  # held-out characters; this bounds the memory to about 100 MB
_CHARACTERS_AT_ONCE = 2**16  # so that the arrays stay in the processor's cache
_FILTER_BITS = 23

# Lower case for letters and digits, and 0 for the other ASCII characters.
_SIMPLIFIED = np.array([ord(chr(b).lower()) if chr(b).isalnum() else 0 for b in range(128)], "u1")
_SIMPLIFIED = np.concatenate([_SIMPLIFIED, np.arange(128, 256, dtype="u1")])


class HeldOutText:
    """The held-out texts, ready to be looked for in others."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        sizes = itertools.accumulate(map(len, texts))
        compared = [t for t, size in zip(texts, sizes, strict=True) if size <= _MOST_COMPARED]
        self._hashes_by_text = [_hashes(text)[0] for text in compared]
        self._hashes = np.unique(np.concatenate([np.zeros(0, "u8"), *self._hashes_by_text]))
        self._filter = np.zeros(2**_FILTER_BITS, bool)  # rules out most hashes without a search
        self._filter[self._hashes >> (64 - _FILTER_BITS)] = True
        self._wholes = set(map(_whole, texts))

    def shares_in(self, training: Iterable[str]) -> list[float]:
        """For each held-out text, the share of it that the training texts contain."""
        met, wholes = np.zeros(len(self._hashes), bool), set()
        for group in _in_groups(training):
            wholes |= self._wholes.intersection(map(_whole, group))
            hashes = _hashes("".join(group))[0]
            met[np.searchsorted(self._hashes, hashes[self._matches(hashes)])] = True
        shares = [_share(met[np.searchsorted(self._hashes, own)]) for own in self._hashes_by_text]
        both = itertools.zip_longest(self.texts, shares, fillvalue=0.0)
        return [1.0 if _whole(str(text)) in wholes else float(share) for text, share in both]

    def share_of(self, text: str) -> float:
        """The share of a training text that the held-out texts contain."""
        return 1.0 if _whole(text) in self._wholes else _share(self._matches(_hashes(text)[0]))

    def cut_from(self, text: str) -> str:
        """A training text without its long copies of held-out text.

        A short text is dropped whole, since its rest would be a sentence that nobody wrote.
        """
        if self.share_of(text) > 0.8:
            return ""
        hashes, places = _hashes(text)
        found = np.flatnonzero(self._matches(hashes))
        data, kept, done = text.encode(errors="replace"), [], 0
        for matches in np.split(found, np.flatnonzero(np.diff(found) > 2 * RUN) + 1):
            if not len(matches):
                continue
            is_at_an_end = matches[0] < RUN or matches[-1] >= len(hashes) - RUN  # it may go on
            if is_at_an_end or matches[-1] + RUN - matches[0] >= _SHORTEST_CUT:
                kept.append(data[done : places[matches[0]]])
                done = places[matches[-1] + RUN - 1] + 1
        if done and len(text) < _SHORT_TEXT:
            return ""
        return b"".join([*kept, data[done:]]).decode(errors="ignore") if done else text

    def _matches(self, hashes: np.ndarray) -> np.ndarray:
        matches = self._filter[hashes >> (64 - _FILTER_BITS)]
        likely = hashes[matches]
        nearest = np.searchsorted(self._hashes, likely).clip(max=len(self._hashes) - 1)
        matches[matches.copy()] = self._hashes[nearest] == likely
        return matches


def _hashes(text: str) -> tuple[np.ndarray, np.ndarray]:
    """A hash of the run that starts at each letter, and where each letter is in the UTF-8 text."""
    simplified = _SIMPLIFIED[np.frombuffer(text.encode(errors="replace"), "u1")]
    places = np.flatnonzero(simplified)
    hashes, length = simplified[places].astype("u8"), 1
    while length < RUN:  # two runs side by side make one of twice the length
        odd = np.uint64(0x9E3779B97F4A7C15 + 2 * length**7)
        hashes, length = hashes[:-length] * odd + hashes[length:], 2 * length
    return hashes * np.uint64(0x9E3779B97F4A7C15), places


def _share(matches: np.ndarray) -> float:
    """The share of a text's letters that lie in a run that matched."""
    if not matches.any():
        return 0.0
    gaps = np.diff(np.flatnonzero(matches))
    return float(RUN + gaps.clip(max=RUN).sum()) / (len(matches) + RUN - 1)


def _whole(text: str) -> str:
    """A text that is too short for a run is compared whole."""
    return " ".join(text.casefold().split()) if len(text) < 8 * RUN else text


def _in_groups(texts: Iterable[str]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for text in texts:
        group.append(text)
        if (size := size + len(text)) > _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    yield group
