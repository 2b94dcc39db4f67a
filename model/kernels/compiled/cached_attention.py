"""Causal attention over a KV cache, for the decode step. It equals `attention` for each head."""

import math

import numpy as np

from tfm.model.kernels.compiled.caching import inner
from tfm.model.kernels.compiled.simd import PREFETCH, Place, floats_at
from tfm.model.kernels.compiled.team import scratch_of, share
from tfm.model.kernels.compiled.vectors import (
    BYTES,
    LANES,
    counting_from,
    exp,
    filled,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    prefetch,
    product,
    store,
    transpose,
    where_less,
)

f32 = np.float32


@inner
def attend(
    queries: Place,  # a row for each new token of each text
    tokens: int,  # new ones, of each text
    cache: np.ndarray,  # the addresses of the keys and of the values, and their capacity
    padding: np.ndarray,  # (texts,): how many of each text's first keys are hidden
    position: int,  # of the first new token
    sizes: tuple[int, int, int],  # heads, kv_heads and a head's width
    out: Place,
    worker: int,
) -> None:
    """The threads share out the work in blocks of 16 queries of one head."""
    heads, kv_heads, width = sizes
    blocks, scratch = (tokens + LANES - 1) // LANES, scratch_of(worker)
    for item in share(worker, len(padding) * heads * blocks):
        text, head, first = item // blocks // heads, item // blocks % heads, item % blocks * LANES
        start = 4 * width * cache[2] * (text * kv_heads + head // (heads // kv_heads))
        keys, values, hidden = cache[0] + start, cache[1] + start, padding[text]
        row, count, last = text * tokens + first, min(LANES, tokens - first), position + first
        query = queries[0] + row * queries[1] + 4 * head * width
        mixed = out[0] + row * out[1] + 4 * head * width
        if count == LANES and last >= hidden and width % LANES == 0:
            seen = (keys + 4 * width * hidden, values + 4 * width * hidden)
            _attend_block((query, queries[1]), seen, last - hidden, width, scratch, (mixed, out[1]))
            continue
        for token in range(count):
            oldest = min(hidden, last + token)  # a token of padding looks only at itself
            seen = (keys + 4 * width * oldest, values + 4 * width * oldest)
            one, result = query + token * queries[1], mixed + token * out[1]
            _attend_one(one, seen, last + token + 1 - oldest, width, scratch, result)


@inner
def _attend_one(
    query: int, seen: tuple[int, int], count: int, width: int, start: int, out: int
) -> None:
    """One query, and the `count` keys and values at the addresses in `seen`.

    The scores are kept at `start`.
    """
    scale, whole = f32(1 / math.sqrt(width)), width // LANES * LANES
    scores, mixed, end = floats_at(start), floats_at(out), start + 4 * count
    for token in range(count):
        key, value, total = seen[0] + 4 * token * width, seen[1] + 4 * token * width, filled(0)
        for at in range(0, 4 * whole, BYTES):
            prefetch(key + at + PREFETCH // 2)
            prefetch(value + at)
            total += load(query + at, 4) * load(key + at, 4)
        score = lane_sum(total)
        for i in range(whole, width):
            score += floats_at(query)[i] * floats_at(key)[i]
        scores[token] = score * scale
    store(end, 4, -np.inf)  # so that the last vector is whole
    highest, total = filled(-np.inf), filled(0)
    for address in range(start, end, BYTES):
        highest = maximum(load(address, 4), highest)
    top = lane_maximum(highest)
    for address in range(start, end, BYTES):
        powers = exp(load(address, 4) - top)
        store(address, 4, powers)
        total += powers
    inverse = 1 / lane_sum(total)
    for i in range(0, whole, LANES):
        total = filled(0)
        for token in range(count):
            total += load(seen[1] + 4 * (token * width + i), 4) * scores[token]
        store(out + 4 * i, 4, total * inverse)
    for i in range(whole, width):
        mixed[i] = 0
        for token in range(count):
            mixed[i] += floats_at(seen[1])[token * width + i] * scores[token] * inverse


@inner
def _attend_block(
    queries: Place,
    seen: tuple[int, int],  # the addresses of the keys and of the values
    earlier: int,  # how many keys come before the first query's own
    width: int,
    scratch: int,
    out: Place,
) -> None:
    """16 queries, one in each lane of a vector, so that softmax never sums across lanes."""
    row, count, columns = 4 * width, earlier + LANES, scratch
    scores = columns + width * BYTES
    for part in range(0, row, BYTES):
        transpose(queries[0] + part, queries[1], columns + part * LANES)
    for start in range(0, count, LANES):
        key = min(start, earlier)  # the last 16 keys may overlap those before them
        at = scores + key * BYTES
        product(seen[0] + key * row, row, 4, columns, BYTES, width, at, BYTES, False)
    for key in range(1, LANES):  # the queries before a key do not see it
        at = scores + (earlier + key) * BYTES
        store(at, 4, where_less(counting_from(0), key, -np.inf, load(at, 4)))
    end, scale = scores + count * BYTES, f32(1 / math.sqrt(width))
    highest, total = filled(-np.inf), filled(0)
    for address in range(scores, end, BYTES):
        highest = maximum(load(address, 4), highest)
    for address in range(scores, end, BYTES):
        powers = exp((load(address, 4) - highest) * scale)
        store(address, 4, powers)
        total += powers
    inverse = 1 / total
    for address in range(scores, end, BYTES):
        store(address, 4, load(address, 4) * inverse)
    for part in range(0, row, BYTES):
        product(scores, 4, BYTES, seen[1] + part, row, count, out[0] + part, out[1], False)
