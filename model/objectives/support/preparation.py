"""What an objective is given to prepare its data with, and what it gives back.

Most take the same steps: hold a part out, train a tokenizer on the rest, and store both sides' ids.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tfm.model.data.examples import Examples, Row, write_examples
from tfm.model.data.spelling import NOTABLE_SHARE, unknown_characters
from tfm.model.data.split import Sides, Splitter, held_out_size
from tfm.model.objectives.support.settings import ObjectiveSettings
from tfm.model.storage.record import DataSummary
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import SPLITS, Split
from tfm.tokenizer.bpe import END_OF_TEXT, train_bpe
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.tokenizer import Tokenizer

# More validation data than this would hardly steady the figure.
MOST_HELD_OUT = 1_000_000  # characters
MOST_HELD_OUT_EXAMPLES = 1_000
LONGEST_EXAMPLE = 1024  # tokens; attention's cost grows with the square of this
_TEMPLATING_COST = 10  # a conversation takes about this many times as long to encode as a text
_SPELLING_SAMPLE = 500_000  # characters; checking these takes about a second
T = TypeVar("T")


@dataclass(frozen=True)
class Prepared:
    tokenizer: Tokenizer
    data: DataSummary
    chat_template: str | None = None  # a new one

    def with_facts(self, **facts: Any) -> "Prepared":
        """With changes to `data`."""
        return dataclasses.replace(self, data=dataclasses.replace(self.data, **facts))


@dataclass
class Preparation:
    folder: Path  # the run's. Whatever holds the user's text goes under its data/
    corpus: Corpus
    valid: Corpus | None  # the user's own validation data
    options: ObjectiveSettings
    splitter: Splitter
    notify: Notify
    choose_vocab_size: Callable[[int], int]  # for a text of this many characters
    base: Model | None = None  # the model to be fine-tuned, on the CPU
    tokenizer: Tokenizer | None = None  # the base's, or that of --tokenizer
    vocab_size: int | None = None  # these two are the user's flags
    context: int | None = None

    def split(
        self,
        read: Callable[[], Iterable[T]],
        valid: Iterable[T] | None,
        text: Callable[[T], str],
        noun: str,
        question: Callable[[T], str] | None = None,
        compared: Callable[[T], str] | None = None,
    ) -> Sides[T]:
        """Hold some examples out, unless there are `valid` ones, and see that they are unseen.

        Conversations with the same `question` stay on one side. Copies are found by the `text`
        of the examples, or by the part of it that is to be `compared`.
        """
        count = total = 0
        for example in read():
            count, total = count + 1, total + len(text(example))
        if question:  # these are conversations, which are slow to encode
            cost, most = _TEMPLATING_COST, MOST_HELD_OUT // _TEMPLATING_COST
        else:
            cost, most = 1, MOST_HELD_OUT_EXAMPLES * total // count  # in characters
        wanted = held_out_size(total, most) if valid is None else valid
        sides = self.splitter.split(read, text, total, noun, wanted, question, cost)
        return self.splitter.without_copies(sides, compared or text)

    def notify_of(self, split: Split) -> Notify:
        """For notices that count the examples of only one side."""
        side = "Training" if split == "train" else "Validation"
        return lambda notice: self.notify(f"{side} data: {notice}")

    def tokenizer_for(
        self,
        texts: Iterable[str],
        size: int,
        vocab_size: int = 0,
        specials: Sequence[str] = (END_OF_TEXT,),
    ) -> Tokenizer:
        """The given tokenizer, or one that is trained on `texts`, which have `size` characters."""
        if self.tokenizer is not None:
            return self.tokenizer
        asked = self.vocab_size
        wanted = asked or vocab_size or self.choose_vocab_size(size)
        tokenizer = train_bpe(texts, wanted, specials=specials, notify=self.notify)
        if asked and tokenizer.vocab_size < asked:
            self.notify(f"The text gives only {tokenizer.vocab_size:,} tokens, not {asked:,}.")
        return tokenizer

    def check_spelling(self, texts: Iterable[str], what: str, is_written: bool = True) -> None:
        """Name the characters that a given tokenizer lacks. Refuse if the model must write them."""
        if self.tokenizer is None:
            return
        unknown = unknown_characters(self.tokenizer, _first_characters(texts, _SPELLING_SAMPLE))
        problem = (
            f"The tokenizer of {self.base.name if self.base else self.tokenizer.name} cannot "
            f"spell {unknown.share:.2%} of the characters in the {what}: {unknown.commonest}"
        )
        if is_written and unknown.share >= NOTABLE_SHARE:
            raise TfmError(
                f"{problem}\nThe model would learn to write <unk> for them. Replace them in the "
                "data, or start from a model that knows them."
            )
        if unknown.share:
            self.notify(f"{problem} (all are read as <unk>)")

    def longest_allowed(self, usual: int = LONGEST_EXAMPLE) -> int:
        """The most tokens that an example may have."""
        return self.context or min(usual, self.base.config.context if self.base else usual)

    def write_examples(
        self,
        tokenizer: Tokenizer,
        rows: Mapping[Split, Iterable[Row]],
        noun: str,
        group_size: int = 1,
        **facts: Any,
    ) -> Prepared:
        """Store each side's rows for `Examples.read`. `facts` are more fields of DataSummary."""
        for split in SPLITS:
            write_examples(self.folder, split, rows[split], tokenizer.vocab_size)
        train, valid = (Examples.read(self.folder, split) for split in SPLITS)
        longest = int(max(train.lengths.max(), valid.lengths.max())) - 1  # one is only a target
        summary = DataSummary(
            train_tokens=len(train.tokens),
            train_bytes=train.scored_bytes(tokenizer),
            valid_tokens=len(valid.tokens),
            valid_bytes=valid.scored_bytes(tokenizer),
            format=self.corpus.kind,
            noun=noun,
            documents=len(train) // group_size,
            valid_documents=len(valid) // group_size,
            longest=longest,
            context=power_of_two(longest + 1),
        )
        return Prepared(tokenizer, summary).with_facts(**facts)


def power_of_two(least: int) -> int:
    """
    >>> power_of_two(8), power_of_two(9)
    (8, 16)
    """
    return 2 ** (least - 1).bit_length()


def _first_characters(texts: Iterable[str], most: int) -> Iterator[str]:
    for text in texts:
        yield text[:most]
        if (most := most - len(text)) <= 0:
            return
