"""Causal attention over a KV cache, for the decode step. It equals `attention` for each head."""

import math

import numba
import numpy as np

from tfm.model.kernels.compiled.products import inner, parallel
from tfm.model.kernels.compiled.simd import floats_at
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
    product,
    store,
    transpose,
    where_less,
)

f32 = np.float32


@parallel
def attend(
    queries: np.ndarray,  # (texts × new tokens, at least heads × width)
    cache: np.ndarray,  # the addresses of the keys and of the values, and their capacity
    padding: np.ndarray,  # (texts,): how many of each text's first keys are hidden
    position: int,  # of the first new token
    sizes: tuple[int, int, int],  # heads, kv_heads and a head's width
    out: np.ndarray,  # laid out as the queries are
    threads: int,
) -> None:
    for thread in numba.prange(threads):
        _attend_share(queries, cache, padding, position, sizes, out, np.int64(thread), threads)


@inner
def _attend_share(
    queries: np.ndarray,
    cache: np.ndarray,
    padding: np.ndarray,
    position: int,
    sizes: tuple[int, int, int],
    out: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    """One thread's share of the work, which is cut into blocks of 16 queries of one head."""
    heads, kv_heads, width = sizes
    tokens = len(queries) // len(padding)
    blocks = (tokens + LANES - 1) // LANES
    scratch = np.empty((position + tokens + 1 + width, LANES), f32)
    for task in range(thread, len(padding) * heads * blocks, threads):
        text, head, first = task // blocks // heads, task // blocks % heads, task % blocks * LANES
        start = 4 * width * cache[2] * (text * kv_heads + head // (heads // kv_heads))
        keys, values, hidden = cache[0] + start, cache[1] + start, padding[text]
        row, count, last = text * tokens + first, min(LANES, tokens - first), position + first
        query = np.int64(queries.ctypes.data) + row * queries.strides[0] + 4 * head * width
        mixed = np.int64(out.ctypes.data) + row * out.strides[0] + 4 * head * width
        if count == LANES and last >= hidden and width % LANES == 0:
            skipped = 4 * width * hidden
            block, seen = (query, queries.strides[0]), (keys + skipped, values + skipped)
            _attend_block(block, seen, last - hidden, width, scratch, (mixed, out.strides[0]))
            continue
        for token in range(count):
            oldest = min(hidden, last + token)  # a token of padding looks only at itself
            seen = (keys + 4 * width * oldest, values + 4 * width * oldest)
            one, result = query + token * queries.strides[0], mixed + token * out.strides[0]
            _attend_one(one, seen, last + token + 1 - oldest, width, scratch, result)


@inner
def _attend_one(
    query: int, seen: tuple[int, int], count: int, width: int, scratch: np.ndarray, out: int
) -> None:
    """One query, and the `count` keys and values at the addresses in `seen`."""
    start, scale = np.int64(scratch.ctypes.data), f32(1 / math.sqrt(width))
    scores, mixed, end = floats_at(start), floats_at(out), start + 4 * count
    for token in range(count):
        key, score = floats_at(seen[0] + 4 * token * width), f32(0)
        for i in range(width):
            score += floats_at(query)[i] * key[i]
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
    share, whole = 1 / lane_sum(total), width // LANES * LANES
    for i in range(0, whole, LANES):
        total = filled(0)
        for token in range(count):
            total += load(seen[1] + 4 * (token * width + i), 4) * scores[token]
        store(out + 4 * i, 4, total * share)
    for i in range(whole, width):
        mixed[i] = 0
        for token in range(count):
            mixed[i] += floats_at(seen[1])[token * width + i] * scores[token] * share


@inner
def _attend_block(
    queries: tuple[int, int],  # an address, and the bytes from one token to the next
    seen: tuple[int, int],  # the addresses of the keys and of the values
    earlier: int,  # how many keys come before the first query's own
    width: int,
    scratch: np.ndarray,
    out: tuple[int, int],
) -> None:
    """16 queries, one in each lane of a vector, so that softmax never sums across lanes."""
    row, count, columns = 4 * width, earlier + LANES, np.int64(scratch.ctypes.data)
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
    share = 1 / total
    for address in range(scores, end, BYTES):
        store(address, 4, load(address, 4) * share)
    for part in range(0, row, BYTES):
        product(scores, 4, BYTES, seen[1] + part, row, count, out[0] + part, out[1], False)
