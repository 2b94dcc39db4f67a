"""What each head does on one text: a few statistics, and a word for its role."""

from typing import NamedTuple

import numpy as np

from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.heads import Head

Scores = dict[str, dict[Head, float]]
Cell = tuple[int, int]  # a query and a key

ROLE_SHARE = 0.35  # the share of a head's attention that makes a pattern its role
MOSTLY = 0.5  # the share on sinks that makes resting a head's role
BROAD = 0.8  # of the entropy that even attention would have
SHALLOW = 2  # layers; such a decoder has no later half to prefer
FEWEST_VERTICAL = 3  # queries; with fewer, any link would make a column


class Role(NamedTuple):
    # previous, next, self, duplicate, induction, alignment, vertical, sink, broad or mixed
    name: str
    strength: float  # for a pattern or a sink, the mean weight on it
    rows: int = 0  # how many queries could show the pattern
    hits: int = 0  # how many of those give it their largest weight, sinks aside
    outweighed: bool = False  # in some of those, a sink has more still
    cell: Cell = (0, 0)  # of the pattern's largest weight


def statistics(record: AttentionRecord) -> Scores:
    """Means over the queries: entropy in bits, distance in tokens, and the sink's share."""
    scores: Scores = {"entropy": {}, "sink": {}}
    for head, matrix in record.weights.items():
        scores["entropy"][head] = _entropy(matrix[record.free_queries])
        scores["sink"][head] = record.share(head, record.possible_sinks)
    if record.kind == "cross":  # source and target positions are not on one line
        return scores | {"alignment": {head: alignment(record, head) for head in record.weights}}
    positions = np.arange(len(record.rows), dtype=np.float32)
    apart = np.abs(positions[:, None] - positions)
    scores["distance"] = {
        head: float((matrix * apart)[record.free_queries].sum(axis=1).mean())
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


def candidate_heads(record: AttentionRecord) -> list[Head]:
    """The heads to pick from when none was asked for: all, except in cross-attention.

    There a deep decoder's early layers have not chosen the token that is being written, and align
    the token before it instead.
    """
    first = record.layers // 2 if record.kind == "cross" and record.layers > SHALLOW else 0
    return [head for head in record.weights if head.layer >= first] or list(record.weights)


def best_aligned(record: AttentionRecord) -> Head:
    return max(candidate_heads(record), key=lambda head: alignment(record, head))


def pattern_shares(record: AttentionRecord) -> Scores:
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


def roles(record: AttentionRecord, window: range | None = None) -> dict[Head, Role]:
    """What each head does on this text, or in these rows of it. See also `induction_scores`.

    A pattern is a head's role only if a reader of the map would see it: it takes a good share of
    the attention, and in most of the rows that can show it, it holds the largest weight.
    """
    rows = np.arange(len(record.rows))
    in_window = np.isin(rows, window or rows)
    queries = in_window & np.isin(rows, rows[record.free_queries])
    queries = queries if queries.any() else in_window
    usable = record.allowed & ~np.isin(np.arange(len(record.columns)), record.sinks)
    if window and record.kind != "cross":  # a window shows only its own keys
        usable &= in_window
    patterns = {} if record.kind == "cross" else pattern_cells(record)
    patterns = {name: cells & usable & in_window[:, None] for name, cells in patterns.items()}
    where = {name: (cells.nonzero(), cells.any(axis=1)) for name, cells in patterns.items()}
    even = float(np.log2(record.allowed[queries].sum(axis=1)).mean())

    def role(head: Head) -> Role:
        matrix = record.weights[head]
        favourite = np.where(usable, matrix, -1).argmax(axis=1)
        below_a_sink, found = matrix.max(axis=1) > matrix[rows, favourite], []

        def add(name: str, mean: float, count: int, hits: np.ndarray, cell: Cell) -> None:
            outweighed = bool(below_a_sink[hits].any())
            found.append(Role(name, float(mean), count, int(hits.sum()), outweighed, cell))

        for name, (cells, able) in where.items():
            if count := int(able.sum()):
                query, key = (int(side[matrix[cells].argmax()]) for side in cells)
                hits, strength = patterns[name][rows, favourite], matrix[cells].sum() / count
                add(name, strength, count, hits, (query, key))
        key = int(np.bincount(favourite[queries]).argmax())
        able = usable[:, key] & in_window & ((rows != key) | (record.kind == "cross"))
        if (count := int(able.sum())) >= FEWEST_VERTICAL:
            column, hits = matrix[able, key], able & (favourite == key)
            add("vertical", column.mean(), count, hits, (int(rows[able][column.argmax()]), key))
        seen = [x for x in found if x.strength >= ROLE_SHARE and 2 * x.hits > x.rows]
        if record.kind == "cross" and (score := alignment(record, head)) >= ROLE_SHARE:
            seen.append(Role("alignment", score))
        if seen:
            return max(seen, key=lambda role: role.strength)
        if (sunk := float(matrix[queries][:, record.sinks].sum(axis=1).mean())) >= MOSTLY:
            return Role("sink", sunk)
        spread = _entropy(matrix[queries]) / even if even else 0.0
        return Role("broad", spread) if spread >= BROAD else Role("mixed", 1 - spread)

    return {head: role(head) for head in record.weights}


def differences(first: AttentionRecord, second: AttentionRecord) -> dict[Head, float]:
    """How far each head's attention moves between two records, from 0 to 1.

    Maps of one shape are compared cell by cell (the share of a row that moves, on average).
    Others can only be compared by their patterns and their sink.
    """
    shared = [head for head in first.weights if head in second.weights]
    if first.allowed.shape == second.allowed.shape:
        return {
            head: float(np.abs(first.weights[head] - second.weights[head]).sum(axis=1).mean() / 2)
            for head in shared
        }
    a, b = (
        pattern_shares(record) | {"sink": statistics(record)["sink"]} for record in (first, second)
    )
    return {head: max(abs(a[n][head] - b[n][head]) for n in a if n in b) for head in shared}


def _entropy(rows: np.ndarray) -> float:
    return abs(float((rows * np.log2(rows.clip(min=1e-30))).sum(axis=1).mean()))
