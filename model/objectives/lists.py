"""A list, such as names: write a new item, or with --answer-after, complete a given one."""

import collections
import dataclasses
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tfm.model.data.batches import Batch, spread
from tfm.model.data.examples import Examples, Row
from tfm.model.data.items import Items, item_rows
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.likelihood import BATCH_TOKENS, exact_share, score_examples
from tfm.model.evaluation.scores import Figure, Sample, Scores
from tfm.model.inference.generate import Generator, generate
from tfm.model.inference.settings import Sampling
from tfm.model.objectives.objective import Command
from tfm.model.objectives.support.language import LanguageObjective
from tfm.model.objectives.support.preparation import Preparation, Prepared
from tfm.model.storage.record import ACCURACY, BITS_PER_BYTE, Values
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import Split
from tfm.tokenizer.readers.known_layouts import TEXT

_SHORT_ITEM = 16  # characters; a list of items this short on average is one of single words
_MOST_LETTERS = 4096  # that get a token of their own; rarer ones stay bytes
_FEWEST_CHECKED = 8192  # tokens of training items whose accuracy is measured


class Lists(LanguageObjective):
    name = "lists"
    learns_from = "a list, with an item on each line"
    description = "a decoder that writes new items for a list"
    layouts = TEXT
    flags = ("answer_after", "surprise")
    unseen = "an item that it has never seen"
    valid: Items

    @classmethod
    def takes(cls, kind: str) -> bool:
        return kind == "lines"

    @classmethod
    def prepare(cls, job: Preparation) -> Prepared:
        valid = job.valid.documents() if job.valid else None
        sides = job.split(job.corpus.documents, valid, str, "items")
        job.check_spelling(sides.train(), "items")
        if statistics.fmean(map(len, job.corpus.documents())) <= _SHORT_ITEM and not job.vocab_size:
            # New words are spelled letter by letter, so tokens are single characters. BPE gets
            # each on its own, and can only join its bytes.
            letters = collections.Counter(itertools.chain.from_iterable(sides.train()))
            common = letters.most_common(_MOST_LETTERS)
            # BPE needs to see a letter a few times, and more would only take longer.
            often = [letter for letter, count in common for _ in range(min(count, 20))]
            tokenizer = job.tokenizer_for(often, len(often), _MOST_LETTERS)
        else:
            tokenizer = job.tokenizer_for(sides.train(), sides.size)
        context, marker = job.longest_allowed(), job.options.answer_after
        rows = {
            split: item_rows(items, tokenizer, context, job.notify_of(split), marker)
            for split, items in sides.both()
        }
        return job.write_examples(tokenizer, rows, "item", answer_after=marker)

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        model = job.model
        marker = model.training.get("data", {}).get("answer_after")
        rows = item_rows(job.corpus.documents(), model.tokenizer, sys.maxsize, job.notify, marker)
        examples = Examples.of(window for row in rows for window in _windows(row, job.context))
        if marker is None:
            return score_examples(job, examples, "items")
        scores = score_examples(job, examples, "answers")
        right = exact_share(model.network, examples.in_order(BATCH_TOKENS))
        accuracy = Figure(ACCURACY, right, "of the answers are wholly right")
        return dataclasses.replace(scores, figures=[accuracy, *scores.figures])

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_answers = self.data.answer_after is not None
        if self.has_answers:
            self.description = "a decoder that learns each item's answer"
            self.metrics = (BITS_PER_BYTE, ACCURACY)
            self.unseen = "an answer"

    def open(self, split: Split) -> Items:
        return Items.read(self.folder, split)

    def measure(self, model: Callable[[], Model], fixed: list[Batch]) -> Values:
        if not self.has_answers:
            return {}
        limit = max(_FEWEST_CHECKED, sum(batch.size for batch in fixed))
        seen = self.train.in_order(max(BATCH_TOKENS, self.recipe.batch_tokens), limit)
        return {
            "train_accuracy": exact_share(model().network, seen),
            "valid_accuracy": exact_share(model().network, fixed),
        }

    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        if not final:
            return []
        if self.has_answers:
            return [_answered(model(), *self.valid.row(n)) for n in spread(len(self.valid), 3)]
        recipe = self.recipe
        sampling = Sampling(temperature=1.0, seed=recipe.seed, samples=8, max_tokens=recipe.window)
        return [Sample("", item.text) for item in Generator(model(), sampling).run([""])]

    def next_commands(self, samples: Sequence[Sample]) -> list[Command]:
        if self.has_answers:
            ask = ("generate", self.folder, "--temperature", 0, "--", samples[0].prompt)
            return [ask, ("info", self.folder)]
        return [("generate", self.folder, "--samples", 20, "--new-only")]


def _answered(model: Model, ids: list[int], scored: list[bool]) -> Sample:
    """A held-out item's question, the model's answer, and the right one."""
    cut, decode = scored.index(True), model.tokenizer.decode
    sampling = Sampling(temperature=0, max_tokens=len(ids) - cut + 8, back_up=False)
    question = decode(ids[1:cut])
    return Sample(question, generate(model, question, sampling).text, decode(ids[cut:-1]))


def _windows(row: Row, context: int) -> Iterator[Row]:
    """Training skips an item that is too long. Skipping it in a test would flatter the score."""
    ids, mask = row
    for start in range(0, len(ids) - 1, context):
        window = slice(start, start + context + 1)  # the last token is only a target
        if any(mask[window][1:]):
            yield ids[window], mask[window]
