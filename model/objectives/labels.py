"""A classifier: read a whole text, and choose one of its labels.

The network's head turns the text into one vector, and that into a logit for each label
(embeddings.py). The loss is the same cross-entropy as for tokens, with labels in their place.

A pretrained model gets a head made from the class means (support/labels_head.py), and a new model
gets a teacher (support/labels_teacher.py).
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from tfm.model.config import ModelConfig
from tfm.model.data import labels as tables
from tfm.model.data.batches import Batch, Preview, spread
from tfm.model.data.labels import Labelled
from tfm.model.data.labels_batches import (
    NORMALIZER,
    LabelledExamples,
    encode_labelled,
    for_a_new_classifier,
    for_pairs,
    labels_of,
)
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.labels import predict, score_labels
from tfm.model.evaluation.likelihood import BATCH_TOKENS
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.objectives.objective import Command, Objective, Sums
from tfm.model.objectives.support.labels_head import start_from_class_means
from tfm.model.objectives.support.labels_teacher import Teacher, with_altered_rows
from tfm.model.objectives.support.preparation import Preparation, Prepared, power_of_two
from tfm.model.storage.hf.classifiers import as_classifier
from tfm.model.storage.record import ACCURACY, DataSummary, Recipe
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import Split
from tfm.model.transformer import Transformer
from tfm.tokenizer.readers.known_layouts import LABELS
from tfm.tokenizer.tokenizer import Tokenizer

LONGEST_TEXT = 512  # tokens, as in BERT; the start of a text mostly shows its class
_LARGEST_VOCABULARY = 32_768
_HEAD = ("output_head", "pooling", "prediction_layer", "head_activation", "labels", "label_kind")


class Labels(Objective):
    name = "labels"
    learns_from = "texts with labels"
    layouts = LABELS
    metrics = (ACCURACY,)
    architectures = ("encoder", "decoder")
    output_head = "classifier"
    new_weights = ("classifier.",)
    validation_effort = 4
    train: LabelledExamples
    valid: LabelledExamples

    @classmethod
    def prepare(cls, job: Preparation) -> Prepared:
        rows = tables.read_labelled(job.corpus, job.notify)
        labels = tables.find_labels(rows, job.corpus.name, job.notify)
        sides = _split(job, rows, labels)
        tokenizer = _tokenizer(job, sides["train"])

        # A new model has no size yet, and only its head's settings are needed here.
        config = job.base.config if job.base else ModelConfig(2, 2, 2, 1, 1, architecture="encoder")
        config = as_classifier(config, labels, job.base.family if job.base else None)
        context, has_segments = job.longest_allowed(LONGEST_TEXT), config.segments > 1
        numbers = {tables.label_key(label): number for number, label in enumerate(labels)}
        encoded = {}
        for split, side in sides.items():
            ids = [numbers[tables.label_key(row.label)] for row in side]
            encoded[split] = encode_labelled(
                side, ids, tokenizer, context, has_segments, job.notify_of(split)
            )
        changes = {name: getattr(config, name) for name in _HEAD}
        if job.base:
            changes["dropout"] = 0.1  # as in BERT's fine-tuning
        details = {"pairs": rows[0].pair is not None, "enough_epochs": _enough_epochs(job.base)}
        noun = "pair" if details["pairs"] else "text"
        prepared = job.write_examples(tokenizer, encoded, noun, model=changes, details=details)
        roomy = max(128, power_of_two(prepared.data.longest))  # for longer new texts
        return prepared.with_facts(context=min(context, roomy))

    @classmethod
    def batch_tokens(cls, usual: Recipe, data: DataSummary) -> int:
        # An epoch should take 32 steps or more. But a step needs several texts, however long.
        several_texts = data.train_tokens * min(16, data.documents) // data.documents
        return max(min(usual.batch_tokens, data.train_tokens // 32), several_texts, usual.window)

    @classmethod
    def defaults(cls, usual: Recipe, data: DataSummary) -> dict[str, Any]:
        changes: dict[str, Any] = {"label_smoothing": 0.1} if usual.start_from else {}
        if usual.seconds is not None:
            tokens = data.details["enough_epochs"] * data.train_tokens
            enough = max(100, tokens // usual.batch_tokens)
            changes |= {"most_steps": enough, "expected_steps": min(enough, usual.expected_steps)}
        return changes

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        return score_labels(job)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.labels = list(self.data.model["labels"])
        self.description = f"a classifier that chooses among {len(self.labels):,} labels"
        self.budget_tokens = self.recipe.expected_steps * self.recipe.batch_tokens
        self.teacher: Teacher | None = None
        self.teacher_accuracy = 0.0

    def open(self, split: Split) -> LabelledExamples:
        return LabelledExamples.read(self.folder, split)

    def initialise(self, network: Transformer) -> None:
        if self.recipe.start_from:  # reading this many tokens takes about 2% of the budget
            start_from_class_means(network, self.train, min(50_000, self.budget_tokens // 16))

    def begin(self, network: Transformer) -> None:
        # With fewer epochs little is learned by heart, and the teacher would take much of the time.
        epochs = self.budget_tokens / self.data.train_tokens
        if self.recipe.start_from or epochs < 2 + len(self.labels) / 20:
            return
        teacher = Teacher(self.train, len(self.labels))
        batches = self.valid.in_order(BATCH_TOKENS)
        right = sum(int((teacher(one).argmax(dim=-1) == labels_of(one)).sum()) for one in batches)
        accuracy = right / len(self.valid)
        if accuracy > self.guessing()[1] + 0.1:  # or the labels do not follow from the words
            self.teacher, self.teacher_accuracy = teacher.to(network.device), accuracy
            self.notify(
                f"A linear model of words and pairs of words validates at {accuracy:.1%}. It "
                "labels altered copies of the texts, so that there is more to learn from."
            )

    def batch(self, network: Transformer, step: int, progress: float) -> Batch:
        batch = super().batch(network, step, progress)
        if self.teacher is None:
            return batch
        random = np.random.default_rng([self.recipe.seed, step])
        return with_altered_rows(batch, self.tokenizer.vocab_size, random)

    def loss(self, network: Transformer, batch: Batch) -> tuple[Tensor, Sums]:
        logits = network(batch.ids, batch.attention_mask, segments=batch.segments).float()
        wanted = F.one_hot(labels_of(batch), len(self.labels)).float()  # (rows, labels)
        if self.teacher is not None and "is_altered" in batch.extras:
            wanted = self.teacher(batch).where(batch.extras["is_altered"], wanted)
        smoothing = self.recipe.label_smoothing if network.training else 0.0
        loss = F.cross_entropy(logits, wanted, reduction="sum", label_smoothing=smoothing)
        return loss, {"accuracy": (logits.argmax(dim=-1) == wanted.argmax(dim=-1)).sum()}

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

    def closing_seconds(self, parameters: int, validation_seconds: float) -> float:
        return validation_seconds / 2  # for loading the best weights, and three samples

    def guessing(self) -> tuple[float, float]:
        return 1 / len(self.labels), float(np.bincount(self.valid.labels).max() / len(self.valid))

    def meaning(self, value: float) -> str:
        meaning = (
            "It gives this share of the validation texts their label. Always saying the commonest "
            f"label gets {self.guessing()[1]:.1%}."
        )
        if value < self.teacher_accuracy:
            meaning += f" The linear model gets {self.teacher_accuracy:.1%}: try a longer run."
        return meaning

    def next_commands(self, samples: Sequence[Sample]) -> list[Command]:
        text = " ".join(samples[0].prompt.split()[:20]).lstrip("- ")
        if self.data.details["pairs"] or not text.isprintable() or not text:
            return [("info", self.folder)]
        return [(name, self.folder, text) for name in ("generate", "explain-prediction")]


def _enough_epochs(base: Model | None) -> int:
    """A timed run ends after this many. The more a model knows already, the fewer it needs."""
    if base is None:
        return 200
    return 40 if base.training and not base.training["recipe"]["start_from"] else 8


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
        # A classifier has no logit for each token to pay for, so most words can be one token.
        size = sum(map(len, texts))
        vocab_size = min(_LARGEST_VOCABULARY, 8 * job.choose_vocab_size(size))
        return for_a_new_classifier(job.tokenizer_for(lower_case, size, vocab_size))
    job.check_spelling(texts, "texts", is_written=False)
    return job.tokenizer if rows[0].pair is None else for_pairs(job.tokenizer)
