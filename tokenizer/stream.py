"""Decoding one token at a time, as a model produces them."""

import codecs

from tfm.tokenizer.tokenizer import Tokenizer


class TextStream:
    """Turns ids into text as early as it can. Joined, the parts equal `Tokenizer.decode`.

    An emoji may arrive as four tokens: the first three give "", and the last gives the emoji.
    """

    def __init__(self, tokenizer: Tokenizer, *, continues: bool = False) -> None:
        self._tokenizer = tokenizer
        self._continues = continues
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, id: int) -> str:
        """The characters that this id completes."""
        (piece,) = self._tokenizer.pieces([id], continues=self._continues)
        self._continues = True
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """What is left at the end: "\ufffd" if the last character was never finished."""
        return self._utf8.decode(b"", final=True)
