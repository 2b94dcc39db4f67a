"""Training a byte-level BPE: start from the 256 bytes, and keep joining the commonest pair.

The `tokenizers` library does the merging, which slow_bpe.py writes out. This module gives it a
sample of the corpus that fits in memory.
"""

import itertools
import random
import re
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tfm.tokenizer.chunks import CHUNK_SIZE, cut
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.limits import MAX_VOCAB_SIZE, MB
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.tokenizer import Tokenizer

END_OF_TEXT = "<|endoftext|>"  # begins, ends and pads
MASK = "[MASK]"  # takes the place of a token together with the space before it

# BLOOM's pattern for splitting text into words, which ends one only at a space or at the
# punctuation of a sentence. GPT-2's also ends one at every mark, such as a vowel sign in Hindi.
# llama.cpp and Ollama 0.24 both have this pattern built in; that Ollama lacks Qwen 3.5's.
WORDS_WITH_MARKS = r" ?[^(\s|.,!?…。，、।۔،)]+"
# A third of Hindi's characters are marks, so this share is passed by a page of it in a long book.
_MARK_SHARE = 1e-4
# Pair counts settle long before this many characters, so a larger corpus is sampled.
SAMPLE_SIZE = 64 * MB
# The trainer's memory grows with the bytes of *different* words, by about 100 times. In DNA,
# and in scripts without spaces, nearly every "word" is different.
DISTINCT_BYTES = 4 * MB
# Its time grows with the length of a word, so longer ones are counted in parts.
LONGEST_WORD = 128
_LONG_WORD = re.compile(rf"(\S{{{LONGEST_WORD}}}(?=\S)|\s{{{LONGEST_WORD}}}(?=\s))")
# The trainer reads hundreds of pieces ahead, so large ones would make the progress bar run early.
_FED_SIZE = 4096

# Called with the stage ("reading", "counting", "merging"), and characters done of a total.
Progress = Callable[[str, int, int | None], None]


def minimum_vocab_size(specials: Sequence[str] = (END_OF_TEXT,)) -> int:
    """Every byte needs a token, or some text could not be encoded."""
    return 256 + len(specials)


def check_vocab_size(vocab_size: int, specials: Sequence[str] = (END_OF_TEXT,)) -> None:
    if vocab_size < (minimum := minimum_vocab_size(specials)):
        raise UsageError(
            f"A vocabulary of {vocab_size:,} is too small. The minimum --vocab-size is {minimum}: "
            f"256 bytes and {' and '.join(specials) or 'no special token'}."
        )
    if vocab_size > MAX_VOCAB_SIZE:
        raise UsageError(
            f"A vocabulary of {vocab_size:,} is too large. "
            f"The maximum --vocab-size is {MAX_VOCAB_SIZE:,}."
        )


def train_bpe(
    texts: Iterable[str],
    vocab_size: int,
    *,
    specials: Sequence[str] = (END_OF_TEXT,),
    progress: Progress | None = None,
    notify: Notify = ignore,
) -> Tokenizer:
    """Learn a lossless tokenizer. It has fewer than `vocab_size` tokens if the pairs run out.

    >>> tokenizer = train_bpe(["low lower lowest"], vocab_size=259)
    >>> tokenizer.labels(tokenizer.encode("slow"))
    ['s', 'low']
    """
    check_vocab_size(vocab_size, specials)
    progress = progress or (lambda stage, done, total: None)
    sample, total = _sample(texts, progress)
    if all(piece.isspace() for piece in sample):
        raise TfmError("There is no text to learn from. Give a file that is not empty.")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = _word_splitter(sample)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[
            tokenizers.AddedToken(name, special=True, lstrip=name == MASK) for name in specials
        ],
        show_progress=False,
    )
    sample = _within_memory(sample)
    if (used := sum(map(len, sample))) < total:
        notify(f"Learning tokens from a random {used / total:.1%} of the text, which is plenty.")
    _interruptibly(lambda fed: backend.train_from_iterator(fed, trainer), _feed(sample, progress))
    return Tokenizer(backend)


def _word_splitter(sample: list[str]) -> pre_tokenizers.PreTokenizer:
    """What splits text into words, and words into bytes. No token ever spans two words.

    GPT-2's pattern parts letters, digits and symbols, so a word is the same token inside quotes
    or code. But it also ends a word at each vowel sign, so a text with such marks gets BLOOM's.
    """
    step = max(1, sum(map(len, sample)) // (4 * MB))  # 4 million characters show the scripts
    text = "".join(sample[::step])
    marks = "".join(
        char
        for char in set(text)
        # Variation selectors count as marks too, but only choose the look of an emoji.
        if unicodedata.category(char).startswith("M") and not "\ufe00" <= char <= "\ufe0f"
    )
    if sum(map(text.count, marks)) <= _MARK_SHARE * len(text):
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = pre_tokenizers.Split(tokenizers.Regex(WORDS_WITH_MARKS), "isolated")
    return pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def _sample(texts: Iterable[str], progress: Progress) -> tuple[list[str], int]:
    """Up to SAMPLE_SIZE characters from all over the text, shuffled, and the text's length.

    Each piece draws a random number and is kept if that is below a threshold, which drops
    whenever the sample grows too large.
    """
    draw = random.Random(0).random
    kept: list[tuple[float, str]] = []
    threshold, size, total, reported = 1.0, 0, 0, -CHUNK_SIZE
    for text in texts:
        for piece in [text] if 0 < len(text) <= CHUNK_SIZE else cut([text]):
            total += len(piece)
            if (number := draw()) < threshold:
                kept.append((number, piece))
                size += len(piece)
            if size > SAMPLE_SIZE:
                threshold *= 0.9
                kept = [entry for entry in kept if entry[0] < threshold]
                size = sum(len(piece) for _, piece in kept)
        if total >= reported + CHUNK_SIZE:
            progress("reading", reported := total, None)
    return [piece for _, piece in sorted(kept)], total


def _within_memory(sample: list[str]) -> list[str]:
    """As much of the sample as has DISTINCT_BYTES of different words."""
    if sum(len(piece.encode()) for piece in sample) <= DISTINCT_BYTES:
        return sample
    seen: set[bytes] = set()
    size = 0
    for count, piece in enumerate(sample, start=1):
        new = set(piece.encode().split()) - seen
        seen |= new
        size += sum(map(len, new))
        if size > DISTINCT_BYTES:
            return sample[:count]
    return sample


def _feed(sample: list[str], progress: Progress) -> Iterator[str]:
    done, total, reported = 0, sum(map(len, sample)), -CHUNK_SIZE
    for piece in (part for whole in sample for part in cut([whole], _FED_SIZE)):
        yield from _LONG_WORD.split(piece) if _has_long_word(piece) else [piece]
        done += len(piece)
        if done >= reported + CHUNK_SIZE:
            progress("counting", reported := done, total)
    progress("merging", 0, None)


def _interruptibly(train: Callable[[Iterator[str]], None], texts: Iterator[str]) -> None:
    """Python cannot notice Ctrl-C during a call into Rust, so it waits in another thread.

    On Ctrl-C the supply of text ends, and the trainer soon returns.
    """
    stop = threading.Event()
    with ThreadPoolExecutor(1) as worker:
        try:
            worker.submit(train, itertools.takewhile(lambda _: not stop.is_set(), texts)).result()
        finally:
            stop.set()


def _has_long_word(text: str) -> bool:
    """Check every 512th place, which cannot miss a word long enough to slow the trainer."""
    return any(_LONG_WORD.match(text, at) for at in range(0, len(text), 4 * LONGEST_WORD))
