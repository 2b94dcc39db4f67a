"""Other ways to weigh the same attention. Every row still sums to 1."""

import dataclasses

import numpy as np

from tfm.model.inspection.attention.record import AttentionRecord, raw_weights
from tfm.model.inspection.heads import WHOLE_LAYER, Head, Kind, Measure
from tfm.model.inspection.view import ViewInput
from tfm.tokenizer.common.errors import UsageError


def measured_weights(given: ViewInput, kind: Kind, measure: Measure) -> AttentionRecord:
    return given.once((kind, measure), lambda: measured(raw_weights(given, kind), measure))


def measured(record: AttentionRecord, measure: Measure) -> AttentionRecord:
    if measure == "raw":
        return record
    return norm_weighted(record) if measure == "norm" else rollout(record)


def norm_weighted(record: AttentionRecord) -> AttentionRecord:
    """a(i, j) · ‖v(j)·W_O‖ as a share of its row (Kobayashi et al. 2020).

    A large weight on a token with next to nothing to pass on, as a sink is, then counts little.
    """
    weights = {}
    for head, raw in record.weights.items():
        passed = raw * record.value_lengths[head]
        total = passed.sum(axis=1, keepdims=True)
        weights[head] = np.divide(passed, total, out=raw.copy(), where=total > 0)
    return dataclasses.replace(record, weights=weights, measure="norm")


def rollout(record: AttentionRecord) -> AttentionRecord:
    """R(l) = ½(A(l) + I) · R(l−1), with A the mean of a layer's heads (Abnar and Zuidema 2020).

    It follows attention back through the layers to the input, so it has one map for each layer.
    """
    if record.kind == "cross":
        raise UsageError("Rollout follows self-attention only. Add --kind encoder or decoder.")
    identity = np.eye(len(record.rows), dtype=np.float32)
    flow, weights = identity, {}
    for layer in range(record.layers):
        mean = sum(record.weights[Head(layer, h)] for h in range(record.heads)) / record.heads
        flow = weights[Head(layer, WHOLE_LAYER)] = (mean + identity) / 2 @ flow
    return dataclasses.replace(record, weights=weights, measure="rollout")


def merge_words(record: AttentionRecord) -> AttentionRecord:
    """Attention to a word is the sum over its tokens; from a word, the mean over them."""
    if record.merged:
        return record
    rows, columns = record.rows.words, record.columns.words
    row_starts, column_starts = [word[0] for word in rows], [word[0] for word in columns]
    sizes = np.array([len(word) for word in rows], dtype=np.float32)[:, None]
    weights = {
        head: np.add.reduceat(np.add.reduceat(matrix, column_starts, axis=1), row_starts) / sizes
        for head, matrix in record.weights.items()
    }
    return dataclasses.replace(
        record,
        rows=record.rows.merged(),
        columns=record.columns.merged(),
        weights=weights,
        value_lengths={},
        merged=True,
    )
