"""From the user's files to a tokenizer and two files of token ids. No torch."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfm.model.training.data.tokens import (
    SPLITS,
    Split,
    read_tokens,
    source_checksum,
    tokens_checksum,
    write_tokens,
)
from tfm.model.training.recipe import DataSummary
from tfm.model.training.scaling import Budget, DataSize, Task, choose_vocab_size
from tfm.model.training.settings import Settings
from tfm.tokenizer.bpe import END_OF_TEXT, MASK, train_bpe
from tfm.tokenizer.chunks import CHUNK_SIZE, Chunk
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.corpus import Corpus, encode_chunks
from tfm.tokenizer.readers.pairs import Pair, read_aligned, read_pair_table
from tfm.tokenizer.tokenizer import Tokenizer

MOST_HELD_OUT = 1_000_000  # characters
MOST_HELD_OUT_PAIRS = 1_000
LONGEST_SENTENCE = 256  # tokens, unless the context is set
FEWEST_TOKENS = {"train": 16, "valid": 2}
_READ_PER_SECOND = 400_000  # characters a second of the budget: a fifth of it goes on tokenizing

Texts = Callable[[], Iterable[Chunk]]


@dataclass
class Preparation:
    """Writes the token files into `folder`. Without a `tokenizer`, it trains one."""

    folder: Path
    task: Task
    settings: Settings
    budget: Budget
    tokenizer: Tokenizer | None
    notify: Notify

    def text(self, files: Sequence[Path]) -> tuple[Tokenizer, DataSize, DataSummary]:
        corpus = Corpus(files, self.settings.reading, self.notify)
        texts, size = self._split_text(corpus)
        tokenizer = self._tokenizer((chunk.text for chunk in texts["train"]()), size)
        sizes = {
            split: write_text(self.folder, split, tokenizer, texts[split]()) for split in SPLITS
        }
        counts = {split: len(read_tokens(self.folder, split)) - 1 for split in SPLITS}
        if any(counts[split] < FEWEST_TOKENS[split] for split in SPLITS):
            valid = self.settings.data.valid
            where = f" in {valid}" if valid and counts["train"] >= FEWEST_TOKENS["train"] else ""
            raise TfmError(
                f"The text is too short: {counts['train']:,} tokens to train on and "
                f"{counts['valid']:,} to validate on, where at least {FEWEST_TOKENS['train']} and "
                f"{FEWEST_TOKENS['valid']} are needed. Give more text{where}."
            )
        held_out = self.settings.data.valid is None
        summary = DataSummary(
            counts["train"], sizes["train"], counts["valid"], sizes["valid"], held_out
        )
        material = DataSize(self.task, tokenizer.vocab_size, counts["train"] + 1)
        return tokenizer, material, self._signed(summary, files)

    def pairs(self, context: int | None) -> tuple[Tokenizer, DataSize, DataSummary]:
        pairs, held_out = self._split_pairs()
        sentences = [sentence for pair in pairs["train"] for sentence in pair]
        tokenizer = self._tokenizer(sentences, sum(map(len, sentences)))
        kept = {
            s: self._write_pairs(s, tokenizer, pairs[s], context or LONGEST_SENTENCE)
            for s in SPLITS
        }
        tokens = {split: read_tokens(self.folder, split) for split in SPLITS}
        sizes = {split: sum(len(target.encode()) for _, target in kept[split]) for split in SPLITS}
        summary = DataSummary(
            train_tokens=len(tokens["train"]),
            train_bytes=sizes["train"],
            valid_tokens=len(tokens["valid"]),
            valid_bytes=sizes["valid"],
            held_out=held_out,
            train_pairs=len(kept["train"]),
            valid_pairs=len(kept["valid"]),
        )
        ends = np.flatnonzero(np.concatenate(list(tokens.values())) == tokenizer.specials.eos)
        longest = int(np.diff(ends, prepend=-1).max())
        material = DataSize("pairs", tokenizer.vocab_size, summary.train_tokens, longest)
        return tokenizer, material, self._signed(summary, [])

    def _split_text(self, corpus: Corpus) -> tuple[dict[Split, Texts], int]:
        """Both parts, and the characters in the training part."""
        total = sum(len(chunk.text) for chunk in corpus.chunks())
        valid: Texts
        if self.settings.data.valid is not None:
            size, end = CHUNK_SIZE, total
            valid = Corpus([self.settings.data.valid], self.settings.reading, self.notify).chunks
        else:
            held = min(MOST_HELD_OUT, total // (10 if total < 200_000 else 20))
            size, end = min(CHUNK_SIZE, max(16, held // 16)), total - held
            kept = [chunk for start, chunk in _numbered(corpus.chunks(size)) if start >= end]
            valid = lambda: kept  # noqa: E731
        share = min(1.0, self._most_characters() / max(1, end))
        if share < 1:
            self.notify(f"There is time to read only part of the text: a random {share:.1%} of it.")

        def train() -> Iterator[Chunk]:
            draw = random.Random(0).random
            chunks = _numbered(corpus.chunks(size))
            return (
                chunk for start, chunk in chunks if start < end and (draw() < share or not start)
            )

        return {"train": train, "valid": valid}, round(end * share)

    def _most_characters(self) -> float:
        if self.budget.seconds is None:
            return float("inf")
        return max(
            4e6, min(8 * self.budget.small_model_tokens(), _READ_PER_SECOND * self.budget.seconds)
        )

    def _split_pairs(self) -> tuple[dict[Split, list[Pair]], bool]:
        data = self.settings.data
        train = self._read_pairs(data.pairs, data.source, data.target)
        if valid := self._read_pairs(data.valid, data.valid_source, data.valid_target):
            return {"train": train, "valid": valid}, False
        # By source, so that no validation sentence is also trained on.
        sources = list(dict.fromkeys(source for source, _ in train))
        if len(sources) < 2:
            raise TfmError("There is only 1 source, and validation needs another. Give more pairs.")
        count = max(1, min(MOST_HELD_OUT_PAIRS, len(sources) // 20))
        held = set(random.Random(0).sample(sources, count))
        valid = [pair for pair in train if pair[0] in held]
        return {"train": [pair for pair in train if pair[0] not in held], "valid": valid}, True

    def _read_pairs(
        self, table: Path | None, source: Path | None, target: Path | None
    ) -> list[Pair]:
        if source and target:
            return read_aligned(source, target, self.settings.reading, self.notify)
        return read_pair_table(table, self.settings.reading, self.notify) if table else []

    def _write_pairs(
        self, split: Split, tokenizer: Tokenizer, pairs: list[Pair], context: int
    ) -> list[Pair]:
        kept: list[Pair] = []
        end = [tokenizer.specials.eos]

        def arrays() -> Iterator[np.ndarray]:
            for first in range(0, len(pairs), 10_000):
                group = pairs[first : first + 10_000]
                sides = (tokenizer.encode_batch(side) for side in zip(*group, strict=True))
                ids = []
                for pair, source, target in zip(group, *sides, strict=True):
                    if max(len(source), len(target)) < context:
                        kept.append(pair)
                        ids += source + end + target + end
                yield np.array(ids)

        write_tokens(self.folder, split, arrays(), tokenizer.vocab_size)
        dropped = len(pairs) - len(kept)
        problem = f"{dropped:,} of {len(pairs):,} pairs have a side of {context} tokens or more"
        remedy = "Shorten them" if self.settings.run.start_from else "Raise --context"
        if not kept:
            raise TfmError(f"{problem}. {remedy}.")
        if len(kept) < len(pairs):
            self.notify(f"{problem}, and were dropped. {remedy} to keep them.")
        return kept

    def _tokenizer(self, texts: Iterable[str], size: int) -> Tokenizer:
        if self.tokenizer is not None:
            return self.tokenizer
        asked = self.settings.model.vocab_size
        specials = (END_OF_TEXT, MASK) if self.task == "masked" else (END_OF_TEXT,)
        wanted = asked or choose_vocab_size(size, self.budget)
        tokenizer = train_bpe(texts, wanted, specials=specials, notify=self.notify)
        if asked and tokenizer.vocab_size < asked:
            self.notify(f"The text gives only {tokenizer.vocab_size:,} tokens, not {asked:,}.")
        return tokenizer

    def _signed(self, summary: DataSummary, files: Sequence[Path]) -> DataSummary:
        named = [path for path in vars(self.settings.data).values() if isinstance(path, Path)]
        sources = {
            str(path.resolve()): source_checksum(path, self.folder.parent)
            for path in [*files, *named]
            if path.is_file() or path.is_dir()  # a pipe can be read only once
        }
        return dataclasses.replace(summary, sources=sources, checksum=tokens_checksum(self.folder))


def write_text(folder: Path, split: Split, tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> int:
    """Store a text's ids, and return its size in bytes."""
    size = 0

    def counted() -> Iterator[Chunk]:
        nonlocal size
        for chunk in chunks:
            size += len(chunk.text.encode())
            yield chunk

    specials = tokenizer.specials
    # The first token needs something to follow, or it could not be predicted.
    start = next((id for id in (specials.bos, specials.eos) if id is not None), 0)
    arrays = itertools.chain([np.array([start])], encode_chunks(tokenizer, counted()))
    write_tokens(folder, split, arrays, tokenizer.vocab_size)
    return size


def _numbered(chunks: Iterable[Chunk]) -> Iterator[tuple[int, Chunk]]:
    """Each chunk with the number of characters before it."""
    start = 0
    for chunk in chunks:
        yield start, chunk
        start += len(chunk.text)
