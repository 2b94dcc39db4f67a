"""The tokens along one side of an attention map, and how a person points at some of them."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.tokenizer import Tokenizer

Span = list[int]  # the positions of one word's tokens


def special_ids_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text and after it, such as [CLS] and [SEP]."""
    framed = tokenizer.frame([-1])
    return framed[: framed.index(-1)], framed[framed.index(-1) + 1 :]


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    labels: list[str]  # a name for each token
    spellings: list[str]  # what each adds to the text: "" until a split character is complete
    words: list[Span]
    markers: list[int]  # the positions of special tokens, such as [CLS] and [SEP]
    blanks: list[int]  # the positions of [MASK]
    preamble: int = 0  # a conversation's tokens before the user's last message

    @classmethod
    def of(cls, tokenizer: Tokenizer, ids: Sequence[int], preamble: int = 0) -> "Tokens":
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        pieces = tokenizer.pieces(ids)
        blanks = [i for i, id in enumerate(ids) if id == tokenizer.specials.mask]
        spellings = [decoder.decode(p, final=i == len(ids) - 1) for i, p in enumerate(pieces)]
        for i in set(blanks) - {0}:  # a blank has swallowed the space before it
            spellings[i] = " " + spellings[i].lstrip(" ")
        return cls(
            ids=list(ids),
            labels=tokenizer.labels(ids),
            spellings=spellings,
            words=tokenizer.words(ids),
            markers=[
                i for i, id in enumerate(ids) if id in tokenizer.special_ids and i not in blanks
            ],
            blanks=blanks,
            preamble=preamble,
        )

    def __len__(self) -> int:
        return len(self.ids)

    def spell(self, span: Span) -> str:
        if span not in self.words:
            return "".join(self.labels[i] for i in span)
        return "".join(self.spellings[i] for i in span) or self.labels[span[0]]

    def word_at(self, position: int) -> int:
        """The number of the word that holds this token."""
        return next(i for i, word in enumerate(self.words) if position in word)

    def words_around(self, position: int, count: int) -> list[Span]:
        """At most `count` words, with this token's word as near their middle as can be."""
        start = max(0, min(self.word_at(position) - count // 2, len(self.words) - count))
        return self.words[start : start + count]

    def merged(self) -> "Tokens":
        """One entry for each word. Equal words get equal ids, which are not the tokenizer's."""
        names = [self.spell(word) for word in self.words]
        numbers = {name.strip().casefold(): i for i, name in enumerate(names)}
        return Tokens(
            ids=[numbers[name.strip().casefold()] for name in names],
            labels=names,
            spellings=["".join(self.spellings[i] for i in word) for word in self.words],
            words=[[i] for i in range(len(names))],
            markers=[i for i, word in enumerate(self.words) if word[0] in self.markers],
            blanks=[i for i, word in enumerate(self.words) if word[0] in self.blanks],
            preamble=sum(word[-1] < self.preamble for word in self.words),
        )

    def find(self, name: str) -> list[Span]:
        """Every occurrence of a word or a token. `it#2` is the second, and `#7` is position 7."""
        if found := self._occurrences(name):
            return found
        match = re.fullmatch(r"(.*)#([0-9]{1,9})", name, re.DOTALL)
        word, number = (match[1], int(match[2])) if match else (name, None)
        if number is not None and not word:
            if number >= len(self):
                raise UsageError(f"There is no token {name}. Use #0 to #{len(self) - 1}.")
            return [[number]]
        found = self._occurrences(word)
        if not found or number is None:
            known = dict.fromkeys(self.spell(span).strip()[:30] for span in self.words)
            hint = did_you_mean(word[:60], [name for name in known if name][:40] or ["#0"])
            raise UsageError(f"'{word[:60]}' is not in the text. {hint}")
        if not 1 <= number <= len(found):
            raise UsageError(f"There is no '{name}'. Use {word}#1 to {word}#{len(found)}.")
        return [found[number - 1]]

    def name(self, span: Span) -> str:
        """The shortest name by which `find` gives back just this word, or this token."""
        word = self.spell(span).strip()
        found = self._occurrences(word)
        if span not in found:
            return f"#{span[-1]}"
        return word if len(found) == 1 else f"{word}#{found.index(span) + 1}"

    def title(self, span: Span) -> str:
        """For a reader: `it#2` where "it" occurs twice, but never a bare position."""
        name = self.name(span)
        return self.spell(span) if name.startswith("#") else name

    def __contains__(self, name: str) -> bool:
        return bool(self._occurrences(name) or self._occurrences(name.rpartition("#")[0]))

    def _occurrences(self, name: str) -> list[Span]:
        wanted = name.strip().casefold()
        if not wanted:
            return []
        words = [
            word
            for word in self.words
            if "".join(self.spellings[i] for i in word).strip().casefold() == wanted
        ]
        return words or [[i] for i, t in enumerate(self.labels) if t.strip().casefold() == wanted]
