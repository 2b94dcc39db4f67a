"""A classifier: read a whole text, and choose one of its labels.

The network's head turns the text into one vector, and that into a logit for each label
(embeddings.py). The loss is the same cross-entropy as for tokens, with labels in their place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.data import labels as tables
from tfm.model.data.batches import Batch, Preview, spread
from tfm.model.data.labels import Labelled
from tfm.model.data.labels_batches import (
    NORMALIZER,
    LabelledExamples,
    drop_tokens,
    encode_labelled,
    for_a_new_classifier,
    for_pairs,
)
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.labels import BATCH_TOKENS, confusion_matrix, predict, score_labels
from tfm.model.evaluation.labels import scores_of as scores_of_confusion
from tfm.model.evaluation.loss import summed_loss
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.objectives.labels_head import start_from_class_means
from tfm.model.objectives.objective import Command, Objective, Sums, by_doublings
from tfm.model.objectives.preparation import Preparation, Prepared
from tfm.model.storage.hf.classifiers import as_classifier
from tfm.model.storage.record import ACCURACY, DataSummary, Recipe
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import Split
from tfm.model.transformer import Transformer
from tfm.tokenizer.readers.known_layouts import LABELS
from tfm.tokenizer.tokenizer import Tokenizer

LONGEST_TEXT = 512  # tokens, as in BERT; the start of a text mostly shows its class
_HEAD = ("output_head", "pooling", "prediction_layer", "head_activation", "labels", "label_kind")


class Labels(Objective):
    name = "labels"
    learns_from = "texts with labels"
    layouts = LABELS
    metrics = (ACCURACY,)
    architectures = ("encoder", "decoder")
    output_head = "classifier"
    new_weights = ("classifier.",)
    train: LabelledExamples
    valid: LabelledExamples

    @classmethod
    def prepare(cls, job: Preparation) -> Prepared:
        rows = tables.read_labelled(job.corpus, job.notify)
        labels = tables.find_labels(rows, job.corpus.name, job.notify)
        sides = _split(job, rows, labels)
        tokenizer = _tokenizer(job, sides["train"])

        config = job.base.config if job.base else ModelConfig(2, 2, 2, 1, 1, architecture="encoder")
        config = as_classifier(config, labels, job.base.family if job.base else None)
        context, has_segments = job.longest_allowed(LONGEST_TEXT), config.segments > 1
        numbers = {tables.label_key(label): number for number, label in enumerate(labels)}
        encoded = {}
        for split, side in sides.items():
            ids = [numbers[tables.label_key(row.label)] for row in side]
            encoded[split] = encode_labelled(
                side, ids, tokenizer, context, has_segments, job.notify
            )
        head = {name: getattr(config, name) for name in _HEAD}
        details = {"pairs": rows[0].pair is not None}
        noun = "pair" if details["pairs"] else "text"
        prepared = job.write_examples(tokenizer, encoded, noun, model=head, details=details)
        return prepared.with_facts(context=max(128, prepared.data.context))  # for longer new texts

    @classmethod
    def defaults(cls, usual: Recipe, data: DataSummary) -> dict[str, Any]:
        # Small data gets small batches, so that a pass over it takes several steps.
        batch = max(usual.window, min(usual.batch_tokens, 1024, data.train_tokens // 4))
        return {"batch_tokens": batch, "label_smoothing": 0.1}

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        return score_labels(job)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.labels = list(self.data.model["labels"])
        self.description = f"a classifier that chooses among {len(self.labels):,} labels"
        self.budget_tokens = self.recipe.expected_steps * self.recipe.batch_tokens
        # The more often a text is seen, the more of it is hidden, so that no one word decides.
        epochs = self.budget_tokens / self.data.train_tokens
        self.token_dropout = by_doublings(epochs, start=2, each=0.05, most=0.2)

    def open(self, split: Split) -> LabelledExamples:
        return LabelledExamples.read(self.folder, split)

    def initialise(self, network: Transformer) -> None:
        if self.recipe.start_from:  # reading this many tokens takes about 2% of the budget
            start_from_class_means(network, self.train, min(50_000, self.budget_tokens // 16))

    def batch(self, network: Transformer, step: int, progress: float) -> Batch:
        batch, seed = super().batch(network, step, progress), (self.recipe.seed, step)
        return drop_tokens(batch, self.token_dropout, self.tokenizer.special_ids, seed)

    def loss(self, network: Transformer, batch: Batch) -> tuple[Tensor, Sums]:
        hidden = network.hidden(batch.ids, batch.attention_mask, segments=batch.segments)
        texts = network.classifier.pool(hidden, batch.attention_mask)  # (rows, width)
        labels = batch.targets[:, 0]
        smoothing = self.recipe.label_smoothing if network.training else 0.0
        is_right = network.logits(texts.detach()).argmax(dim=-1) == labels
        return summed_loss(network, texts, labels, smoothing), {"accuracy": is_right.sum()}

    def preview(self) -> Preview:
        ids, _ = self.train.row(int(self.train.lengths.argsort()[len(self.train) // 2]))
        text = self.tokenizer.decode(ids[:-1])
        return [(f"{text} → ", False), (self.labels[ids[-1]], True)]

    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        if not final:
            return []
        numbers = spread(len(self.valid), 3)
        predicted, probabilities = predict(model().network, self.valid.padded(numbers))
        samples = []
        for number, label, probability in zip(numbers, predicted, probabilities, strict=True):
            *ids, truth = self.valid.row(number)[0]
            text = self.tokenizer.decode(ids, skip_special=True).strip()
            answer = f"{self.labels[label]} ({probability:.0%})"
            samples.append(Sample(text, answer, self.labels[truth]))
        return samples

    def report(self, model: Model, share: float, spare: Callable[[], float]) -> Scores:
        batches = list(self.valid.in_order(BATCH_TOKENS, round(share * len(self.valid.tokens))))
        truth = np.concatenate([batch.targets[:, 0].numpy() for batch in batches])
        predicted = np.concatenate([predict(model.network, batch)[0] for batch in batches])
        confusion = confusion_matrix(truth, predicted, len(self.labels))
        return scores_of_confusion(confusion, self.labels)

    def closing_seconds(self, parameters: int, validation_seconds: float) -> float:
        return validation_seconds

    def guessing(self) -> tuple[float, float]:
        return 1 / len(self.labels), float(np.bincount(self.valid.labels).max() / len(self.valid))

    def meaning(self, value: float) -> str:
        return (
            "It gives this share of the validation texts their label. Always saying the commonest "
            f"label gets {self.guessing()[1]:.1%}."
        )

    def next_commands(self, samples: Sequence[Sample]) -> list[Command]:
        text = " ".join(samples[0].prompt.split()[:20]).lstrip("- ")
        if self.data.details["pairs"] or not text.isprintable() or not text:
            return [("info", self.folder)]
        return [(name, self.folder, text) for name in ("generate", "explain-prediction")]


def _split(
    job: Preparation, rows: list[Labelled], labels: list[str]
) -> dict[Split, list[Labelled]]:
    if job.valid:
        given = tables.read_labelled(job.valid, job.notify)
        train, valid = rows, tables.with_known_labels(given, labels, job.notify)
    else:
        train, valid = tables.stratified_split(rows)
    size = sum(len(row.whole_text()) for row in train)
    sides = job.splitter.split(lambda: train, Labelled.whole_text, size, "texts", valid)
    sides = job.splitter.without_copies(sides, Labelled.whole_text)
    return {"train": list(sides.train()), "valid": sides.valid}


def _tokenizer(job: Preparation, rows: list[Labelled]) -> Tokenizer:
    texts = [text for row in rows for text in (row.text, row.pair) if text]
    if job.tokenizer is None:
        lower_case = map(NORMALIZER.normalize_str, texts)
        return for_a_new_classifier(job.tokenizer_for(lower_case, sum(map(len, texts))))
    job.check_spelling(texts, "texts", is_written=False)
    return job.tokenizer if rows[0].pair is None else for_pairs(job.tokenizer)
