"""Names for tokens that people can read, even where a token is only part of a character."""

import itertools
import unicodedata
from collections.abc import Sequence


def label_pieces(pieces: Sequence[bytes]) -> list[str]:
    r"""For each piece, every character that it holds a byte of.

    >>> label_pieces([b"caf", b"\xc3", b"\xa9!"])
    ['caf', 'é', 'é!']
    """
    try:
        return [piece.decode() for piece in pieces]
    except UnicodeDecodeError:
        text, spans = _spans(pieces)
        return [text[start:end] for start, end in spans]


def group_words(pieces: Sequence[bytes], alone: Sequence[bool]) -> list[list[int]]:
    """The positions of the pieces, grouped into words. Those marked `alone` join no word.

    >>> group_words([b"un", b"fair", b" play", b"!"], [False] * 4)
    [[0, 1], [2], [3]]
    """
    text, spans = _spans(pieces)
    words: list[list[int]] = []
    for position, (start, end) in enumerate(spans):
        joins = False
        if position > 0 and not (alone[position] or alone[position - 1]) and 0 < start < end:
            shares_a_character = start < spans[position - 1][1]
            after_bare_space = pieces[position - 1] == b" " and not text[start].isspace()
            in_word = _spells_words(text[start - 1]) and _spells_words(text[start])
            joins = shares_a_character or after_bare_space or in_word
        if joins:
            words[-1].append(position)
        else:
            words.append([position])
    return words


def _spells_words(char: str) -> bool:
    """Chinese and Japanese do not mark their words, so each of their characters stands alone."""
    unspaced = "\u3040" <= char <= "\u9fff"
    return unicodedata.category(char)[0] in "LMN" and not unspaced


def _spans(pieces: Sequence[bytes]) -> tuple[str, list[tuple[int, int]]]:
    """The joined text, and the range of its characters that each piece touches."""
    text = b"".join(pieces).decode(errors="surrogateescape")  # one stand-in for each stray byte
    owner = [i for i, char in enumerate(text) for _ in char.encode(errors="surrogateescape")]
    edges = [0, *itertools.accumulate(map(len, pieces))]
    spans = [
        (owner[a], owner[b - 1] + 1) if a < b else (0, 0) for a, b in itertools.pairwise(edges)
    ]
    return text.translate(dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")), spans
