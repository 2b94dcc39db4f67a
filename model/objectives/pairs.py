"""Pairs: read a source, and predict its target. This is translation, as in the 2017 paper."""

import math
from collections.abc import Callable
from typing import Any

from tfm.model.data.batches import spread
from tfm.model.data.pairs import TokenPairs, write_pairs
from tfm.model.data.split import Sides
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.likelihood import report_unknown
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.evaluation.translation import bleu_tokenizer_for, score_translations, with_references
from tfm.model.inference.generate import Generator, translate
from tfm.model.inference.settings import Framing, Search
from tfm.model.objectives.support.language import LanguageObjective
from tfm.model.objectives.support.preparation import (
    MOST_HELD_OUT_EXAMPLES,
    Preparation,
    Prepared,
    power_of_two,
)
from tfm.model.storage.record import DataSummary, Recipe
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import SPLITS, Split
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.pairs import Pair, read_pairs
from tfm.tokenizer.readers.known_layouts import PAIRS
from tfm.tokenizer.tokenizer import Tokenizer

LONGEST_SENTENCE = 256  # tokens, unless --context or a pretrained model says otherwise
_MOST_TRANSLATED = 2048  # about the size of a usual test set
_TRANSLATED_AT_ONCE = 128  # between two looks at the clock


class Pairs(LanguageObjective):
    name = "pairs"
    learns_from = "pairs (--pairs, or --source and --target)"
    description = "an encoder-decoder that turns a source into a target"
    layouts = PAIRS
    flags = ("beam", "length_penalty", "prefix", "bleu_tokenizer")
    architectures = ("encoder-decoder",)
    unseen = "a target, given its source"
    valid: TokenPairs

    @classmethod
    def prepare(cls, job: Preparation) -> Prepared:
        sides = job.splitter.without_copies(_split(job), "\n".join)
        pairs = {split: list(side) for split, side in sides.both()}
        job.check_spelling((target for _, target in pairs["train"]), "targets")
        job.check_spelling((source for source, _ in pairs["train"]), "sources", is_written=False)
        sentences = [sentence for pair in pairs["train"] for sentence in pair]
        tokenizer = job.tokenizer_for(sentences, sum(map(len, sentences)))
        if None in (tokenizer.specials.bos, tokenizer.specials.eos):
            raise TfmError(f"{tokenizer.name} has no end-of-text token. Use one that has.")
        kept = {split: _write(job, split, tokenizer, pairs[split]) for split in SPLITS}
        sizes = {split: sum(len(target.encode()) for _, target in kept[split]) for split in SPLITS}
        train, valid = (TokenPairs.read(job.folder, split, tokenizer) for split in SPLITS)
        longest = int(max(train.lengths.max(), valid.lengths.max()))
        summary = DataSummary(
            train_tokens=len(train.tokens),
            train_bytes=sizes["train"],
            valid_tokens=len(valid.tokens),
            valid_bytes=sizes["valid"],
            format="pairs",
            noun="pair",
            documents=len(train),
            valid_documents=len(valid),
            longest=longest,
            context=max(128, power_of_two(longest)),  # room for longer sentences than these
        )
        return Prepared(tokenizer, summary)

    @classmethod
    def defaults(cls, usual: Recipe, data: DataSummary) -> dict[str, Any]:
        return {"label_smoothing": 0.1}  # the 2017 paper's

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        """Translate each source, and compare the result with its targets."""
        model, options = job.model, job.options
        if options.context:
            raise UsageError("--context is for text. Leave it out with pairs.")
        sources, references = zip(*with_references(read_pairs(job.corpus)), strict=True)
        targets = [target for group in references for target in group]
        for what, texts in (("sources", sources), ("targets", targets)):
            report_unknown(job, texts, what, "the score says little about them")
        if options.bleu_tokenizer is None and (chosen := bleu_tokenizer_for(targets)) != "13a":
            job.notify(
                "The targets' script has no spaces between words, so BLEU counts characters "
                f"(tok:{chosen}). To count otherwise, give --bleu-tokenizer."
            )
        has_task = model.training or options.prefix or all(":" in source for source in sources)
        if model.family == "t5" and not has_task:
            job.notify('T5 must be told its task, as in --prefix "translate English to German:".')
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            job.progress(done := done + count, len(sources))

        search = Search(options.beam, options.length_penalty)
        framing = Framing(prefix=options.prefix)
        generator = Generator(model, search=search, framing=framing, notify=job.notify)
        outputs = [output.text for output in generator.run(sources, progress=advance)]
        return score_translations(outputs, references, options.bleu_tokenizer)

    def open(self, split: Split) -> TokenPairs:
        return TokenPairs.read(self.folder, split, self.tokenizer)

    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        """The same few sentences each time, so that one can watch them improve."""
        # These are shorter than most, so they are quick, but the very shortest would be too easy.
        typical = self.valid.lengths[:, 0].argsort(kind="stable")[len(self.valid) // 4 :][:3]
        pairs = [self._held_out_pair(number) for number in typical]
        outputs = translate(model(), [source for source, _ in pairs], beam=1)
        return [Sample(s, o.text, t) for (s, t), o in zip(pairs, outputs, strict=True)]

    def report(self, model: Model, share: float, spare: Callable[[], float]) -> Scores:
        cases = with_references(map(self._held_out_pair, range(len(self.valid))))
        wanted = min(_MOST_TRANSLATED, max(32, round(len(cases) * share)))
        cases = [cases[number] for number in spread(len(cases), wanted)]
        rounds = math.ceil(len(cases) / _TRANSLATED_AT_ONCE)
        outputs: list[str] = []
        references: list[list[str]] = []
        for first in range(rounds):
            before = spare()
            sources, targets = zip(*cases[first::rounds], strict=True)
            outputs += [translation.text for translation in translate(model, sources)]
            references += targets
            if 2 * spare() < before:  # another round would take more than is left
                break
        return score_translations(outputs, references)

    def closing_seconds(self, parameters: int, validation_seconds: float) -> float:
        """Up to 3% of the budget goes on BLEU."""
        return min(10 * validation_seconds, 0.03 * (self.recipe.seconds or 0)) + 0.3

    def _held_out_pair(self, number: int) -> Pair:
        source, target = map(self.tokenizer.decode, self.valid.pair(number))
        return source, target


def _split(job: Preparation) -> Sides[Pair]:
    pairs = read_pairs(job.corpus)
    if job.valid:
        train, valid = pairs, read_pairs(job.valid)
    else:  # by source, so that no validation sentence is also trained on
        if len({source for source, _ in pairs}) < 2:
            raise TfmError("There is only 1 source, and validation needs another. Give more pairs.")
        wanted = max(1, min(MOST_HELD_OUT_EXAMPLES, len(pairs) // 20))
        held_out = job.splitter.hold_out(((source, 1) for source, _ in pairs), wanted, "sources")
        train, valid = [], []
        for number, pair in enumerate(pairs):
            (valid if held_out.holds(number, pair[0]) else train).append(pair)
    return Sides(lambda: iter(train), valid, sum(len("\n".join(pair)) for pair in train))


def _write(job: Preparation, split: Split, tokenizer: Tokenizer, pairs: list[Pair]) -> list[Pair]:
    """Store the pairs that fit into the context, and return them."""
    context = job.context or (job.base.config.context if job.base else LONGEST_SENTENCE)
    kept = write_pairs(job.folder, split, tokenizer, pairs, context)
    dropped = len(pairs) - len(kept)
    problem = f"{dropped:,} of {len(pairs):,} pairs have a side of {context} tokens or more"
    remedy = "Shorten them" if job.base else "Raise --context"
    if not kept:
        raise TfmError(f"{problem}. {remedy}.")
    if dropped:
        job.notify_of(split)(f"{problem}, and were dropped. {remedy} to keep them.")
    return kept
