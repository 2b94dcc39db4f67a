"""Encoding a corpus of any size in bounded memory, with the ids of encoding it in one piece.

Where a text may be cut depends on the tokenizer, so each cut is tried on it first. The next
piece then starts a little before the cut, and the ids of that overlap are skipped: this also
suits tokenizers that treat the start of a text specially.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from tfm.tokenizer.chunks import CHUNK_SIZE, Chunk, last_gap
from tfm.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np

_LOOKAHEAD = 1024  # characters past a cut that could still change the tokens before it
_OVERLAP = 32  # characters before a cut that the next piece repeats
_BATCH_SIZE = 1 << 21  # characters: enough to keep many cores busy
_BATCH_PIECES = 8192  # for short documents, whose cost is not in their characters
_MEASURED = 4_000_000  # bytes: about a second's work


class _Piece(NamedTuple):
    """A part of the result: the ids of `text` without the first `skip`, and then `ids`."""

    text: str
    skip: int
    ids: list[int]


def encode_chunks(tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> Iterator["np.ndarray"]:
    """The ids as int32 arrays, with the end-of-text id between documents."""
    import numpy as np

    for ids in stream_ids(tokenizer, chunks):
        yield np.array(ids, dtype=np.int32)


def stream_ids(
    tokenizer: Tokenizer, chunks: Iterable[Chunk], piece_size: int = CHUNK_SIZE
) -> Iterator[list[int]]:
    """`encode_chunks` as plain lists. It does not matter where the chunks were cut."""
    for batch in _batches(_pieces(tokenizer, chunks, piece_size)):
        ids: list[int] = []
        for piece, encoded in zip(
            batch, tokenizer.encode_batch(p.text for p in batch), strict=True
        ):
            ids += encoded[piece.skip :]
            ids += piece.ids
        yield ids


def measure_compression(tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> tuple[int, int, bool]:
    """The bytes and the tokens in the first 4 MB of a corpus, and whether that is all of it."""
    chunks = iter(chunks)
    measured, size = [], 0
    while size < _MEASURED and (chunk := next(chunks, None)):
        measured.append(chunk)
        size += len(chunk.text.encode())
    ends = sum(chunk.ends_document for chunk in measured)
    count = sum(map(len, stream_ids(tokenizer, measured))) - ends
    return size, count, next(chunks, None) is None


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + len(piece.ids)
        if size >= _BATCH_SIZE or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(tokenizer: Tokenizer, chunks: Iterable[Chunk], size: int) -> Iterator[_Piece]:
    end_of_text = [] if tokenizer.specials.eos is None else [tokenizer.specials.eos]
    text, skip = "", 0
    for chunk in chunks:
        text, start = text + chunk.text, 0
        while len(text) - start > size + _LOOKAHEAD:
            window = text[start : start + size + _LOOKAHEAD]
            piece, advance, skip = _cut_at_gap(tokenizer, window, skip) or _cut_at_token(
                tokenizer, window, skip
            )
            yield piece
            start += advance
        text = text[start:]
        if chunk.ends_document:
            yield _Piece(text, skip, end_of_text)
            text, skip = "", 0
    if text:
        yield _Piece(text, skip, [])


# Each cutter returns the piece, where the next one starts, and how many ids that one skips.


def _cut_at_gap(tokenizer: Tokenizer, window: str, skip: int) -> tuple[_Piece, int, int] | None:
    """The quick way: between two words."""
    size = len(window) - _LOOKAHEAD
    if (cut := last_gap(window, size // 2, size)) is None:
        return None
    start = cut - _OVERLAP
    before = tokenizer.encode(window[start:cut])
    if tokenizer.encode(window[start : cut + 4 * _OVERLAP])[: len(before)] != before:
        return None
    return _Piece(window[:cut], skip, []), start, len(before)


def _cut_at_token(tokenizer: Tokenizer, window: str, skip: int) -> tuple[_Piece, int, int]:
    """Within a very long word: encode the window, and keep the tokens that are far from its end."""
    size = len(window) - _LOOKAHEAD
    encoding = tokenizer.locate(window)
    ids = encoding.ids

    def place(token: int) -> int:
        return (encoding.token_to_chars(token) or (0, 0))[0]

    last = bisect.bisect_left(range(len(ids)), size, key=place) - 1
    for token, overlap in itertools.product(range(last, max(last - 16, skip + 4), -1), (2, 3, 4)):
        start, cut = place(token - overlap), place(token)
        if start > size // 4:
            before = tokenizer.encode(window[start:cut])
            if tokenizer.encode(window[start:]) == before + ids[token:]:
                return _Piece("", 0, ids[skip:token]), start, len(before)
    # No cut is exact: WordPiece, for one, makes a single [UNK] of a word of any length.
    return _Piece(window[:size], skip, []), size, 0
