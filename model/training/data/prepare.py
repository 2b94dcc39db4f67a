"""From the user's files to a tokenizer and the run's token files.

Each kind of data takes the same steps: hold a part out (split.py), train a tokenizer on the rest,
and store both sides' ids (text.py, items.py, conversations.py, pairs.py).
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfm.model.inference.chat import ChatTemplate, simple_template, with_default_system
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import SPLITS, Split, read_tokens, source_checksum, tokens_checksum
from tfm.model.training.data.conversations import conversation_rows, first_question
from tfm.model.training.data.examples import Examples, Row, write_examples
from tfm.model.training.data.items import item_rows
from tfm.model.training.data.pairs import write_pairs
from tfm.model.training.data.split import Overlap, Splitter, as_chunks, held_out_size, text_parts
from tfm.model.training.data.text import write_text
from tfm.model.training.recipe import DataSummary
from tfm.model.training.scaling import Budget, DataSize, Format, Task, choose_vocab_size
from tfm.model.training.settings import Settings
from tfm.tokenizer.bpe import END_OF_TEXT, MASK, train_bpe
from tfm.tokenizer.chunks import Chunk
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.conversations import Conversation
from tfm.tokenizer.readers.pairs import Pair, read_aligned, read_pair_table
from tfm.tokenizer.tokenizer import Tokenizer

# More validation data than this would hardly steady the figure.
MOST_HELD_OUT = 1_000_000  # characters
MOST_HELD_OUT_EXAMPLES = 1_000  # pairs or list items
# In tokens, unless --context says otherwise. Attention's cost grows with the square of these.
LONGEST_SENTENCE = 256
LONGEST_EXAMPLE = 1024
FEWEST_TOKENS = {"train": 16, "valid": 2}
_READ_PER_SECOND = 400_000  # characters a second of the budget: a fifth of it goes on tokenizing
_TEMPLATING_COST = 10  # a conversation takes about this many times as long to encode as a text
_SPELLED_ITEM = 16  # characters; a list of items this short on average is one of single words


class Prepared(NamedTuple):
    tokenizer: Tokenizer
    size: DataSize
    summary: DataSummary
    chat_template: str | None = None  # a new one, for conversations
    held_out: Sequence[Conversation] = ()


@dataclass
class Preparation:
    """Writes the token files into `folder`. Without a `tokenizer`, it trains one."""

    folder: Path
    task: Task
    settings: Settings
    budget: Budget
    base: Model | None  # the model to be fine-tuned
    tokenizer: Tokenizer | None
    notify: Notify

    def __post_init__(self) -> None:
        most = math.inf
        if self.budget.seconds is not None:
            # Twice what a small model could train on, at 4 characters a token, if there is time.
            usable = 8 * self.budget.small_model_tokens()
            most = max(4e6, min(usable, _READ_PER_SECOND * self.budget.seconds))
        self._splitter = Splitter(self.notify, most)

    def prepare(self, files: Sequence[Path]) -> Prepared:
        prepared = self._from_corpus(files) if files else self._pairs()
        named = [path for path in vars(self.settings.data).values() if isinstance(path, Path)]
        sources = {
            str(path.resolve()): source_checksum(path, self.folder.parent)
            for path in [*files, *named]
            if path.is_file() or path.is_dir()  # a pipe can be read only once
        }
        summary = dataclasses.replace(
            prepared.summary,
            sources=sources,
            checksum=tokens_checksum(self.folder),
            copies=self._splitter.copies,
        )
        return prepared._replace(summary=summary)

    def _from_corpus(self, files: Sequence[Path]) -> Prepared:
        reading, path = self.settings.reading, self.settings.data.valid
        causal = self.task == "causal"
        has_answers = self.settings.data.answer_after is not None
        corpus = Corpus(
            files,
            reading,
            self.notify,
            lists="never" if not causal else "always" if has_answers else "detect",
        )
        kind = corpus.kind if causal else "text"
        if has_answers and kind != "lines":
            raise UsageError(
                "--answer-after is for a list, with an item on each line. Leave it out."
            )
        if self.settings.data.system is not None and kind != "conversations":
            raise UsageError("--system is for training on conversations. Leave it out.")
        if self.settings.learning.split_tokens and kind != "text":
            raise UsageError("--split-tokens is for running text. Leave it out.")
        lists, valid = kind == "lines", None
        if path:
            valid = Corpus([path], reading, self.notify, lists="always" if lists else "never")
        if kind == "conversations":
            return self._conversations(corpus, valid)
        return self._items(corpus, valid) if lists else self._text(corpus, valid)

    def _text(self, corpus: Corpus, given: Corpus | None) -> Prepared:
        total = sum(len(chunk.text) for chunk in corpus.chunks())
        wanted = held_out_size(total, MOST_HELD_OUT)
        # The blocks of a short text are so short that equal ones are not worth a word.
        noun = "documents" if corpus.has_documents else "passages" * (wanted >= 512)
        train, held, size = self._splitter.split(
            lambda: text_parts(corpus, wanted),
            lambda part: part[1],
            total,
            noun,
            None if given else wanted,
        )
        valid = given.chunks if given else lambda: as_chunks(held)
        tokenizer = self._tokenizer((chunk.text for chunk in as_chunks(train())), size)
        overlap, documents = Overlap(valid()), 1

        def training_text() -> Iterator[Chunk]:
            nonlocal documents
            for chunk in overlap.watching(as_chunks(train())):
                documents += chunk.ends_document
                yield chunk

        train_bytes = write_text(self.folder, "train", tokenizer, training_text())
        valid_bytes = write_text(self.folder, "valid", tokenizer, valid())
        counts = {split: len(read_tokens(self.folder, split)) - 1 for split in SPLITS}
        if any(counts[split] < FEWEST_TOKENS[split] for split in SPLITS):
            enough = counts["train"] >= FEWEST_TOKENS["train"]
            where = f" in {self.settings.data.valid}" if given and enough else ""
            raise TfmError(
                f"The text is too short: {counts['train']:,} tokens to train on and "
                f"{counts['valid']:,} to validate on, where at least {FEWEST_TOKENS['train']} and "
                f"{FEWEST_TOKENS['valid']} are needed. Give more text{where}."
            )
        if overlap.share > 0.25:  # ordinary prose and code repeat fewer of their long lines
            self.notify(
                f"{overlap.share:.0%} of the validation text's long lines are also trained on, so "
                "its figure flatters. Remove the repeats, or give other text with --valid."
            )
        summary = DataSummary(
            counts["train"],
            train_bytes,
            counts["valid"],
            valid_bytes,
            not given,
            documents=documents,
        )
        size_in_tokens = DataSize(self.task, tokenizer.vocab_size, counts["train"] + 1)
        return Prepared(tokenizer, size_in_tokens, summary)

    def _items(self, corpus: Corpus, given: Corpus | None) -> Prepared:
        count = total = 0
        for item in corpus.documents():
            count, total = count + 1, total + len(item)
        wanted = None if given else held_out_size(total, MOST_HELD_OUT_EXAMPLES * total // count)
        train, held, size = self._splitter.split(corpus.documents, str, total, "items", wanted)
        if total <= _SPELLED_ITEM * count and not self.settings.model.vocab_size:
            # New words are spelled letter by letter, so tokens are single characters: BPE gets
            # each on its own, and can only join its bytes. Rare ones stay bytes.
            letters = collections.Counter(itertools.chain.from_iterable(train()))
            often = [letter for letter, n in letters.most_common(4096) for _ in range(min(n, 20))]
            tokenizer = self._tokenizer(often, wanted=4096)
        else:
            tokenizer = self._tokenizer(train(), size)
        context = self._context(LONGEST_EXAMPLE)
        items = {"train": train(), "valid": given.documents() if given else held}
        marker = self.settings.data.answer_after
        rows = {s: item_rows(items[s], tokenizer, context, self.notify, marker) for s in SPLITS}
        return self._write_examples("lines", tokenizer, rows)

    def _conversations(self, corpus: Corpus, given: Corpus | None) -> Prepared:
        if given and given.kind != "conversations":
            raise TfmError(
                f"{self.settings.data.valid} holds no conversations, unlike the training data. "
                "Give conversations, or leave out --valid."
            )
        total = sum(len(conversation.text) for conversation in corpus.conversations())
        train, held, size = self._splitter.split(
            corpus.conversations,
            lambda conversation: conversation.text,
            total,
            "conversations with different first questions",
            None if given else held_out_size(total, MOST_HELD_OUT // _TEMPLATING_COST),
            key=first_question,
            cost=_TEMPLATING_COST,
        )
        held = list(given.conversations()) if given else held
        # A new tokenizer learns the simple template's words along with the messages.
        turns = (f"{m['role'].title()}:\n{m['content']}" for c in train() for m in c.messages)
        tokenizer = self._tokenizer(turns, size)
        source = self.base.chat_template if self.base else None
        if source is None:
            source = simple_template(tokenizer)
            if self.base:
                self.notify(f"{self.base.name} has no chat template, so it gets a simple one.")
        if self.settings.data.system is not None:
            source = with_default_system(source, self.settings.data.system)
        template = ChatTemplate(source, tokenizer, self.base.name if self.base else "the new model")
        context, chats = self._context(LONGEST_EXAMPLE), {"train": train(), "valid": held}
        rows = {s: conversation_rows(chats[s], template, context, self.notify) for s in SPLITS}
        prepared = self._write_examples("conversations", tokenizer, rows)
        return prepared._replace(chat_template=source, held_out=held)

    def _write_examples(
        self, format: Format, tokenizer: Tokenizer, rows: dict[Split, Iterator[Row]]
    ) -> Prepared:
        for split in SPLITS:
            write_examples(self.folder, split, rows[split], tokenizer.vocab_size)
        train, valid = (Examples.read(self.folder, split) for split in SPLITS)
        summary = DataSummary(
            train_tokens=len(train.tokens),
            train_bytes=train.scored_bytes(tokenizer),
            valid_tokens=len(valid.tokens),
            valid_bytes=valid.scored_bytes(tokenizer),
            held_out=self.settings.data.valid is None,
            format=format,
            documents=len(train),
            valid_documents=len(valid),
            system=self.settings.data.system,
            answer_after=self.settings.data.answer_after,
        )
        longest = int(max(train.lengths.max(), valid.lengths.max())) - 1
        size = DataSize(self.task, tokenizer.vocab_size, len(train.tokens), longest, format)
        return Prepared(tokenizer, size, summary)

    def _context(self, usual: int) -> int:
        """The most tokens that an example may have."""
        return self.settings.model.context or min(usual, self._base_context(usual))

    def _base_context(self, otherwise: int) -> int:
        return self.base.config.context if self.base else otherwise

    def _pairs(self) -> Prepared:
        context = self.settings.model.context or self._base_context(LONGEST_SENTENCE)
        pairs, held_out = self._split_pairs()
        sentences = [sentence for pair in pairs["train"] for sentence in pair]
        tokenizer = self._tokenizer(sentences, sum(map(len, sentences)))
        kept = {s: self._write_pairs(s, tokenizer, pairs[s], context) for s in SPLITS}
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
            format="pairs",
            documents=len(kept["train"]),
        )
        ends = np.flatnonzero(np.concatenate(list(tokens.values())) == tokenizer.specials.eos)
        longest = int(np.diff(ends, prepend=-1).max())
        size = DataSize("pairs", tokenizer.vocab_size, summary.train_tokens, longest, "pairs")
        return Prepared(tokenizer, size, summary)

    def _split_pairs(self) -> tuple[dict[Split, list[Pair]], bool]:
        data = self.settings.data
        train = self._read_pairs(data.pairs, data.source, data.target)
        if valid := self._read_pairs(data.valid, data.valid_source, data.valid_target):
            return {"train": train, "valid": valid}, False
        # By source, so that no validation sentence is also trained on.
        if len({source for source, _ in train}) < 2:
            raise TfmError("There is only 1 source, and validation needs another. Give more pairs.")
        wanted = max(1, min(MOST_HELD_OUT_EXAMPLES, len(train) // 20))
        held_out = self._splitter.hold_out(((source, 1) for source, _ in train), wanted, "sources")
        pairs: dict[Split, list[Pair]] = {"train": [], "valid": []}
        for number, pair in enumerate(train):
            pairs["valid" if held_out.holds(number, pair[0]) else "train"].append(pair)
        return pairs, True

    def _read_pairs(
        self, table: Path | None, source: Path | None, target: Path | None
    ) -> list[Pair]:
        if source and target:
            return read_aligned(source, target, self.settings.reading, self.notify)
        return read_pair_table(table, self.settings.reading, self.notify) if table else []

    def _write_pairs(
        self, split: Split, tokenizer: Tokenizer, pairs: list[Pair], context: int
    ) -> list[Pair]:
        kept = write_pairs(self.folder, split, tokenizer, pairs, context)
        dropped = len(pairs) - len(kept)
        problem = f"{dropped:,} of {len(pairs):,} pairs have a side of {context} tokens or more"
        remedy = "Shorten them" if self.base else "Raise --context"
        if not kept:
            raise TfmError(f"{problem}. {remedy}.")
        if dropped:
            self.notify(f"{problem}, and were dropped. {remedy} to keep them.")
        return kept

    def _tokenizer(self, texts: Iterable[str], size: int = 0, wanted: int = 0) -> Tokenizer:
        if self.tokenizer is not None:
            return self.tokenizer
        asked = self.settings.model.vocab_size
        specials = (END_OF_TEXT, MASK) if self.task == "masked" else (END_OF_TEXT,)
        wanted = asked or wanted or choose_vocab_size(size, self.budget)
        tokenizer = train_bpe(texts, wanted, specials=specials, notify=self.notify)
        if asked and tokenizer.vocab_size < asked:
            self.notify(f"The text gives only {tokenizer.vocab_size:,} tokens, not {asked:,}.")
        return tokenizer
