"""Text to ids and back, for any standard tokenizer.json."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from tfm.tokenizer import spelling
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import read_bytes, write_file
from tfm.tokenizer.common.limits import MAX_TOKENIZER_BYTES, MAX_VOCAB_SIZE
from tfm.tokenizer.labels import group_words, label_pieces

_DISGUISE = "\ud800"  # a lone surrogate, which no valid text contains


@dataclass(frozen=True)
class SpecialTokens:
    """The ids with a role of their own. `extra_eos` are further ids that end generation."""

    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    mask: int | None = None
    extra_eos: tuple[int, ...] = ()

    @classmethod
    def recognise(cls, ids: dict[str, int]) -> "SpecialTokens":
        """Find the roles among a tokenizer's special tokens, by their usual spellings."""

        def first(*spellings: str) -> int | None:
            return next((ids[name] for name in spellings if name in ids), None)

        return cls(
            bos=first("<|begin_of_text|>", "<s>", "<bos>", "[CLS]", "<|endoftext|>"),
            eos=first("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[SEP]"),
            pad=first("[PAD]", "<pad>", "<|endoftext|>"),
            mask=first("[MASK]", "<mask>"),
            extra_eos=tuple(ids[name] for name in ("<|im_end|>", "<|eot_id|>") if name in ids),
        )


class Tokenizer:
    """A `tokenizers.Tokenizer` that never adds, drops or reinterprets anything unasked."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        specials: SpecialTokens | None = None,
        name: str = "The tokenizer",
    ) -> None:
        # A file may ask for these, and each would change the ids without a word.
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE) and backend.model.dropout:
            backend.model.dropout = None
        backend.encode_special_tokens = True  # the file cannot store this
        added = backend.get_added_tokens_decoder()
        special = {token.content: id for id, token in added.items() if token.special}
        self.backend = backend
        self.name = name
        self.specials = specials or SpecialTokens.recognise(special)
        self.special_spellings = special
        self.special_ids = frozenset(special.values())
        self.vocab_size: int = max(backend.get_vocab().values(), default=-1) + 1
        self._bytes: dict[int, bytes] = {}

    @classmethod
    def from_file(cls, path: Path | str, specials: SpecialTokens | None = None) -> "Tokenizer":
        data = read_bytes(path, MAX_TOKENIZER_BYTES)
        with _library_errors(str(path)):
            backend = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
        tokenizer = cls(backend, specials, name=str(path))
        if not 0 < tokenizer.vocab_size <= MAX_VOCAB_SIZE:
            raise TfmError(
                f"{path} has a vocabulary of {tokenizer.vocab_size:,} ids, and tfm takes 1 to "
                f"{MAX_VOCAB_SIZE:,}. Restore it from a good copy, or train a new one."
            )
        return tokenizer

    def save(self, path: Path | str) -> None:
        write_file(path, self.backend.to_str(pretty=True))

    def encode(self, text: str, *, allow_special: bool = False) -> list[int]:
        """The ids of `text` alone. "<|endoftext|>" in it is just text, unless `allow_special`."""
        return self.encode_batch([text], allow_special=allow_special)[0]

    def encode_batch(self, texts: Iterable[str], *, allow_special: bool = False) -> list[list[int]]:
        """`encode` for many texts, on all cores."""
        batch = list(texts)
        with self._encoding(batch, allow_special):
            encodings = self.backend.encode_batch_fast(batch, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def disguise(self, text: str) -> str:
        """Break up each spelling of a special token, so that `encode_marked` keeps it as text."""
        return self._special_pattern.sub(lambda found: _DISGUISE.join(found[0]), text)

    def encode_marked(self, text: str) -> list[int]:
        """Encode what a chat template wrote: its markers are special, disguised ones are text."""
        if _DISGUISE not in text:
            return self.encode(text, allow_special=True)
        ids: list[int] = []
        for number, part in enumerate(self._special_pattern.split(text)):  # text, marker, text...
            ids += self.encode(part.replace(_DISGUISE, ""), allow_special=number % 2 == 1)
        return ids

    def locate(self, text: str, *, allow_special: bool = False) -> tokenizers.Encoding:
        """Like `encode`, but slower, and it can tell which characters each token came from."""
        with self._encoding([text], allow_special):
            return self.backend.encode(text, add_special_tokens=False)

    def frame(self, ids: Sequence[int]) -> list[int]:
        """Add what the model expects around a text, such as BERT's [CLS] and [SEP]."""
        before, after = self._frame
        return [*before, *ids, *after]

    def decode(
        self, ids: Iterable[int], *, skip_special: bool = False, continues: bool = False
    ) -> str:
        """The text of `ids`. If it `continues` other text, a leading space is always kept."""
        kept = [id for id in ids if not (skip_special and id in self.special_ids)]
        return b"".join(self.pieces(kept, continues=continues)).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """What an id adds to the text: perhaps part of a character, and nothing if it is unused."""
        if id not in self._bytes:
            self._bytes[id] = self._spell(id, first=False)
        return self._bytes[id]

    def pieces(self, ids: Sequence[int], *, continues: bool = False) -> list[bytes]:
        """The bytes that each id adds. Joined, they are the text."""
        pieces = [self.token_bytes(id) for id in ids]
        if pieces and not continues:
            pieces[0] = self._spell(ids[0], first=True)
        return pieces

    def labels(self, ids: Sequence[int], *, continues: bool = False) -> list[str]:
        """A name for each id. Tokens that share a character are each named after all of it."""
        if isinstance(self.backend.model, tokenizers.models.WordPiece):
            return [self.backend.id_to_token(id) or "" for id in ids]  # whole already: "##ing"
        return label_pieces(self.pieces(ids, continues=continues))

    def words(self, ids: Sequence[int]) -> list[list[int]]:
        """The positions in `ids`, grouped into words. Punctuation and specials stand alone."""
        return group_words(self.pieces(ids), alone=[id in self.special_ids for id in ids])

    @contextlib.contextmanager
    def _encoding(self, texts: Sequence[str], allow_special: bool) -> Iterator[None]:
        self.backend.encode_special_tokens = not allow_special
        try:
            with _library_errors(self.name, texts):
                yield
        finally:
            self.backend.encode_special_tokens = True

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_spellings, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _spell(self, id: int, first: bool) -> bytes:
        token = self.backend.id_to_token(id) if 0 <= id < self.vocab_size else None
        if token is None:
            return b""
        with _library_errors(self.name):
            return spelling.token_bytes(self.backend.decoder, token, first)

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        with _library_errors(self.name):
            framed = self.backend.encode("a", add_special_tokens=True)
        own = [i for i, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        return (framed.ids[: own[0]], framed.ids[own[-1] + 1 :]) if own else ([], [])


@contextlib.contextmanager
def _library_errors(name: str, texts: Sequence[str] = ()) -> Iterator[None]:
    """Turn the library's failures, which include Rust panics, into a message with a name."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        if any("\ud800" <= char <= "\udfff" for text in texts for char in text):
            raise UsageError(
                "The text holds bytes that are not UTF-8. Set the terminal to UTF-8, or put the "
                "text in a file."
            ) from error
        raise TfmError(
            f"{name} is damaged, or is not a tokenizer.json that this version can read "
            f"({str(error)[:200]}). Restore it from a good copy, or upgrade tfm."
        ) from error
