"""Cutting a stream of text into documents, and into pieces of bounded size between words."""

import itertools
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

CHUNK_SIZE = 1 << 16

# Each finds the last place of its kind. GPT-2's split pattern ends a word at all of them.
_GAPS = [
    re.compile(r".*\S\n(?=\w)", re.DOTALL),  # between two lines
    re.compile(r".*\S(?=[ \n\t])", re.DOTALL),  # before a space, which belongs to the next word
    re.compile(r".*[^\W_](?=[，。、；！？,.;!?])", re.DOTALL),  # before punctuation
]


class Chunk(NamedTuple):
    """A piece of a corpus. `ends_document` is true only where another document follows."""

    text: str
    ends_document: bool = False


def last_gap(text: str, start: int, end: int) -> int | None:
    """The best place to cut in `text[start:end]`, or None if it is all one word.

    >>> last_gap("to be or not", 0, 10)
    8
    """
    for gap in _GAPS:
        if match := gap.match(text, start, end):
            return match.end()
    return None


def cut(blocks: Iterable[str], size: int = CHUNK_SIZE) -> Iterator[str]:
    """The same text in pieces of at most `size` characters, however it was split before.

    >>> list(cut(["to be o", "r not to be"], size=10))
    ['to be or', ' not to be']
    """
    rest = ""
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > size:
            end = last_gap(text, start + size // 2, start + size + 1) or start + size
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


def separate(blocks: Iterable[str], separator: str) -> Iterator[Iterable[str]]:
    """The documents between separators, without those that are only a little white space.

    >>> ["".join(document) for document in separate(["one<", ">two<> "], "<>")]
    ['one', 'two']
    """
    for _, parts in itertools.groupby(_numbered_parts(blocks, separator), key=itemgetter(0)):
        texts = (text for _, text in parts if text)
        start = list(itertools.islice(texts, 3))
        if len(start) == 3 or "".join(start).strip():
            yield itertools.chain(start, texts)


def _numbered_parts(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """The text between separators, each part with the number of its document."""
    number, rest = 0, ""
    for block in blocks:
        *ended, rest = (rest + block).split(separator)
        for text in ended:
            yield number, text
            number += 1
        sure = max(len(rest) - len(separator) + 1, 0)  # what follows may begin a separator
        yield number, rest[:sure]
        rest = rest[sure:]
    yield number, rest
