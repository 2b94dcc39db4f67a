"""How good a classifier is. All the figures follow from its confusion matrix."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tfm.model.data.batches import Batch
from tfm.model.data.labels import Labelled, label_key, read_labelled, some
from tfm.model.data.labels_batches import LabelledExamples, encode_labelled, for_pairs
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.likelihood import BATCH_TOKENS
from tfm.model.evaluation.scores import Figure, Scores, wilson_interval
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.record import ACCURACY, Metric
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import counted

MACRO_F1 = Metric("macro_f1", "Macro F1", higher_is_better=True, is_share=True)
MAJORITY = Metric("majority_accuracy", "majority guess", higher_is_better=True, is_share=True)
_MOST_ERRORS = 100  # that are listed


def score_labels(job: Evaluation) -> Scores:
    model, config = job.model, job.model.config
    if config.label_kind != "single-label" or len(config.labels) < 2:
        raise UsageError(
            f"{model.name} gives each label a score of its own, and tfm can only evaluate a model "
            "that chooses one label. To get its scores, use tfm generate --input."
        )
    rows = read_labelled(job.corpus, job.notify)
    labels, truth = _number_labels(job, rows)
    _check_pairs(job, has_pairs=rows[0].pair is not None)
    has_segments = config.segments > 1
    encoded = encode_labelled(rows, truth, model.tokenizer, job.context, has_segments, job.notify)
    network = with_kernels(model.network, job.notify)
    predicted, confidence = np.zeros(len(rows), np.int64), np.zeros(len(rows))
    done = 0
    for batch in LabelledExamples.of(encoded).in_order(BATCH_TOKENS):
        numbers = batch.extras["number"].numpy()
        predicted[numbers], confidence[numbers] = predict(network, batch)
        job.progress(done := done + len(numbers), len(rows))

    wrong = np.flatnonzero(predicted != truth)
    errors = [
        {
            "text": rows[number].whole_text(),
            "label": labels[truth[number]],
            "predicted": labels[predicted[number]],
            "probability": float(confidence[number]),
            "where": rows[number].where,
        }
        for number in sorted(wrong, key=lambda number: -confidence[number])[:_MOST_ERRORS]
    ]
    return _scores(confusion_matrix(truth, predicted, len(labels)), labels, errors)


@torch.inference_mode()
def predict(network: Transformer, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each row's likeliest label, and its probability."""
    batch = batch.to(network.device)
    logits = network(batch.ids, batch.attention_mask, segments=batch.segments)
    probability, label = logits.float().softmax(dim=-1).cpu().max(dim=-1)
    return label.numpy(), probability.numpy()


def confusion_matrix(truth: Iterable[int], predicted: Iterable[int], classes: int) -> np.ndarray:
    """Row i, column j counts the texts of class i that the model took for class j.

    >>> confusion_matrix([0, 0, 1], [0, 1, 1], classes=2).tolist()
    [[1, 1], [0, 1]]
    """
    confusion = np.zeros((classes, classes), np.int64)
    np.add.at(confusion, (list(truth), list(predicted)), 1)
    return confusion


def macro_f1(confusion: np.ndarray) -> float:
    """The mean of each class's F1, so that a rare class counts as much as a common one.

    Precision is right ÷ predicted, recall is right ÷ true, and F1 is their harmonic mean. A class
    that is neither in the data nor ever predicted is left out, as in scikit-learn.
    """
    true_and_predicted = confusion.sum(axis=1) + confusion.sum(axis=0)
    occurs = true_and_predicted > 0
    return float((2 * confusion.diagonal()[occurs] / true_and_predicted[occurs]).mean())


def _scores(confusion: np.ndarray, labels: Sequence[str], errors: list[dict[str, Any]]) -> Scores:
    right, total, sizes = int(confusion.trace()), int(confusion.sum()), confusion.sum(axis=1)
    low, high = wilson_interval(right, total)
    commonest = int(sizes.argmax())
    always_commonest = np.zeros_like(confusion)
    always_commonest[:, commonest] = sizes
    guess_f1 = macro_f1(always_commonest)
    figures = [
        Figure(ACCURACY, right / total, f"95% interval: {low:.1%} to {high:.1%}"),
        Figure(MACRO_F1, macro_f1(confusion), "each class counts the same, however rare"),
        Figure(
            MAJORITY,
            float(sizes[commonest] / total),
            f"the accuracy of always saying {labels[commonest]!r}; its macro F1 is {guess_f1:.1%}",
        ),
    ]
    details = {
        "accuracy_interval": [low, high],
        "majority_label": labels[commonest],
        "majority_macro_f1": guess_f1,
        "labels": list(labels),
        "confusion": confusion.tolist(),
        "errors": errors,
    }
    return Scores("labels", figures, counted(total, "row"), details)


def _check_pairs(job: Evaluation, has_pairs: bool) -> None:
    """A run knows whether it learned from pairs. Of a published model, only its tokenizer tells."""
    model = job.model
    learned_pairs = model.training.get("data", {}).get("details", {}).get("pairs")
    if learned_pairs and not has_pairs:
        raise UsageError(
            f"{model.name} was trained on pairs of texts, and {job.corpus.name} has one text in a "
            "row. Call the two columns text1 and text2."
        )
    if has_pairs and (learned_pairs is False or for_pairs(model.tokenizer) is not model.tokenizer):
        raise UsageError(f"{model.name} was not trained on pairs. Name one text with --field.")


def _number_labels(job: Evaluation, rows: Sequence[Labelled]) -> tuple[list[str], np.ndarray]:
    """The model's labels and then any others in the data, and the number of each row's label."""
    name, labels = job.model.name, list(job.model.config.labels)
    numbers = {label_key(label): number for number, label in enumerate(labels)}
    in_data = {label_key(row.label) for row in rows}
    if in_data.isdisjoint(numbers):
        # Published data sets number their labels as published models do. tfm sorts its own.
        numbers = {str(number): number for number in range(len(labels))}
        if job.model.training or not in_data <= numbers.keys():
            raise TfmError(
                f"{job.corpus.name} has the labels {some(row.label for row in rows)}, but {name} "
                f"knows {some(labels)}. Rename them, or name another column with --label."
            )
        job.notify(f"Reading the labels as numbers of {name}'s, from 0: {some(labels)}.")
    if unseen := [row.label for row in rows if label_key(row.label) not in numbers]:
        job.notify(
            f"Counted as wrong for a label that {name} never learned: "
            f"{counted(len(unseen), 'row')}, with {some(unseen)}."
        )
    for label in unseen:
        if label_key(label) not in numbers:
            numbers[label_key(label)] = len(labels)
            labels.append(label)
    # Only a published model can have two labels that differ in case alone.
    exact = {label: number for number, label in enumerate(labels)}
    return labels, np.array([exact.get(row.label, numbers[label_key(row.label)]) for row in rows])
