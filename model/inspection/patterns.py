"""What each head does on one text: a few statistics, and a word for its habit."""

from typing import NamedTuple

import numpy as np

from tfm.model.inspection.heads import Head
from tfm.model.inspection.record import AttentionRecord

Scores = dict[str, dict[Head, float]]

HABIT = 0.35  # the share of a head's attention that makes a pattern its role
MOSTLY = 0.5
BROAD = 0.8  # of the entropy that even attention would have


class Role(NamedTuple):
    name: str  # previous, next, self, duplicate, induction, alignment, sink, broad or mixed
    strength: float


def statistics(record: AttentionRecord) -> Scores:
    """Means over the queries: entropy in bits, distance in tokens, and the sink's share."""
    scores: Scores = {"entropy": {}, "sink": {}}
    for head, matrix in record.weights.items():
        scores["entropy"][head] = _entropy(matrix[record.choosing])
        scores["sink"][head] = record.share(head, record.resting_places)
    if record.kind == "cross":  # source and target positions are not on one line
        return scores | {"alignment": {head: alignment(record, head) for head in record.weights}}
    positions = np.arange(len(record.rows), dtype=np.float32)
    apart = np.abs(positions[:, None] - positions)
    scores["distance"] = {
        head: float((matrix * apart)[record.choosing].sum(axis=1).mean())
        for head, matrix in record.weights.items()
    }
    return scores


def alignment(record: AttentionRecord, head: Head) -> float:
    """From 0 to 1: high if each target token picks one source token, and all of those get used."""
    matrix = np.delete(record.weights[head], record.columns.markers, axis=1)
    matrix = np.delete(matrix, record.rows.markers, axis=0)
    if not matrix.size:
        return 0.0
    sharpness = matrix.max(axis=1).mean()
    coverage = matrix.sum(axis=0).clip(max=1).sum() / min(matrix.shape)
    return float(sharpness * coverage)


def best_aligned(record: AttentionRecord) -> Head:
    return max(record.weights, key=lambda head: alignment(record, head))


def habits(record: AttentionRecord) -> Scores:
    """Each head's share of attention on each pattern, over the queries that could show it."""
    if record.kind == "cross":
        return {"alignment": {head: alignment(record, head) for head in record.weights}}
    scores: Scores = {}
    for name, cells in pattern_cells(record).items():
        if queries := int(cells.any(axis=1).sum()):
            where = cells.nonzero()
            scores[name] = {h: float(m[where].sum()) / queries for h, m in record.weights.items()}
    return scores


def pattern_cells(record: AttentionRecord) -> dict[str, np.ndarray]:
    """For each pattern of self-attention, the (query, key) cells that belong to it."""
    ids = np.array(record.rows.ids)
    query, key = np.arange(len(ids))[:, None], np.arange(len(ids))
    same = ids[:, None] == ids
    patterns = {
        "previous": key == query - 1,
        "next": key == query + 1,
        "self": (key == query) & record.allowed[:, 1:2].any(axis=1, keepdims=True),
        "duplicate": same & (key != query),
        "induction": np.roll(same, 1, axis=1) & (key > 0) & (key < query - 1) & ~same,
    }
    usable = record.allowed & ~np.isin(key, record.sinks)
    return {name: cells & usable for name, cells in patterns.items()}


def roles(record: AttentionRecord) -> dict[Head, Role]:
    """A description of this text only. `induction.probe_scores` tests what a head does always."""
    scores = habits(record)
    even = float(np.log2(record.allowed[record.choosing].sum(axis=1)).mean())

    def role(head: Head) -> Role:
        found = [Role(name, shares[head]) for name, shares in scores.items()]
        habit = max(found, key=lambda role: role.strength, default=Role("mixed", 0.0))
        if habit.strength >= HABIT:
            return habit
        if (sunk := record.share(head, record.sinks)) >= MOSTLY:
            return Role("sink", sunk)
        spread = _entropy(record.weights[head][record.choosing]) / even if even else 0.0
        return Role("broad", spread) if spread >= BROAD else Role("mixed", 1 - spread)

    return {head: role(head) for head in record.weights}


def differences(first: AttentionRecord, second: AttentionRecord) -> dict[Head, float]:
    """How far each head's attention moves between two records, from 0 to 1.

    Maps of one shape are compared cell by cell (the share of a row that moves, on average).
    Others can only be compared by their habits and their sink.
    """
    shared = [head for head in first.weights if head in second.weights]
    if first.allowed.shape == second.allowed.shape:
        return {
            head: float(np.abs(first.weights[head] - second.weights[head]).sum(axis=1).mean() / 2)
            for head in shared
        }
    a, b = (habits(record) | {"sink": statistics(record)["sink"]} for record in (first, second))
    return {head: max(abs(a[n][head] - b[n][head]) for n in a if n in b) for head in shared}


def _entropy(rows: np.ndarray) -> float:
    return abs(float((rows * np.log2(rows.clip(min=1e-30))).sum(axis=1).mean()))
