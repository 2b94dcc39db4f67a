"""Attention with RoPE, forward and backward, for training. It equals `attention` for each head.

As in FlashAttention, the weights exist for only 16 queries at a time, and the backward pass works
them out again. Each lane of a vector is one query, so softmax never has to sum across lanes.
"""

from typing import NamedTuple

import numpy as np

from tfm.model.kernels.compiled.caching import compiled, inner
from tfm.model.kernels.compiled.simd import bytes_at
from tfm.model.kernels.compiled.vectors import (
    BYTES,
    LANES,
    counting_from,
    exp,
    filled,
    load,
    maximum,
    product,
    store,
    transpose,
    where_less,
)

ROPE, NO_ROPE = 1.0, 0.0  # what the sines are multiplied by, or 0 to leave the rotation out


class Heads(NamedTuple):
    """A tensor (batch, tokens, heads × head_width), which may be some columns of a wider one."""

    address: int
    tokens: int
    stride: int  # bytes from one token to the next


class Problem(NamedTuple):
    batch: int
    heads: int
    width: int  # of a head; a multiple of 32
    size: int  # bytes of one number
    scale: float
    causal: bool
    attention_mask: int  # the address of (batch, keys) booleans, or 0
    cos: int  # the address of (batch, tokens, width / 2) float32 numbers, or 0 without RoPE
    sin: int
    angles_stride: int  # bytes from one text's angles to the next's


def scratch_bytes(tokens: int, width: int) -> int:
    """Room for six float32 copies of one head, two blocks of weights, and one of queries."""
    return (tokens + LANES) * (6 * 4 * width + 2 * BYTES) + width * BYTES


@compiled
def forward(
    problem: Problem, queries: Heads, keys: Heads, values: Heads, out: Heads, scratch: int
) -> None:
    row = 4 * problem.width
    q, k, v, _, _, _, weights, _, columns = _share_out(scratch, queries, keys, row)
    for head in range(problem.batch * problem.heads):
        _read(problem, head, queries, q, problem.scale, ROPE)
        _read(problem, head, keys, k, 1.0, ROPE)
        _read(problem, head, values, v, 1.0, NO_ROPE)
        for first in range(0, queries.tokens, LANES):
            block = q + first * row
            seen = _softmax(problem, head, first, block, k, keys.tokens, columns, weights)
            _mix(weights, seen, v, row, block)
        _write(problem, head, q, out, 1.0, NO_ROPE)


@compiled
def backward(
    problem: Problem,
    queries: Heads,
    keys: Heads,
    values: Heads,
    out_grad: Heads,
    query_grad: Heads,
    key_grad: Heads,
    value_grad: Heads,
    scratch: int,
) -> None:
    row = 4 * problem.width
    q, k, v, grad, k_grad, v_grad, weights, slopes, columns = _share_out(
        scratch, queries, keys, row
    )
    for head in range(problem.batch * problem.heads):
        _read(problem, head, queries, q, problem.scale, ROPE)
        _read(problem, head, keys, k, 1.0, ROPE)
        _read(problem, head, values, v, 1.0, NO_ROPE)
        _read(problem, head, out_grad, grad, 1.0, NO_ROPE)
        for address in range(k_grad, weights, BYTES):
            store(address, 4, 0)
        for first in range(0, queries.tokens, LANES):
            block, block_grad = q + first * row, grad + first * row
            seen = _softmax(problem, head, first, block, k, keys.tokens, columns, weights)
            _dot_products(block_grad, v, seen, row, columns, slopes)
            # Through softmax: a score's gradient is its weight times its slope above the mean.
            mean = filled(0)
            for key in range(0, seen * BYTES, BYTES):
                mean += load(weights + key, 4) * load(slopes + key, 4)
            for key in range(0, seen * BYTES, BYTES):
                store(slopes + key, 4, load(weights + key, 4) * (load(slopes + key, 4) - mean))
            _spread(weights, seen, block_grad, row, v_grad)
            _spread(slopes, seen, block, row, k_grad)
            _mix(slopes, seen, k, row, block_grad)
        _write(problem, head, grad, query_grad, problem.scale, ROPE)
        _write(problem, head, k_grad, key_grad, 1.0, ROPE)
        _write(problem, head, v_grad, value_grad, 1.0, NO_ROPE)


@inner
def _softmax(
    problem: Problem, head: int, first: int, block: int, k: int, keys: int, columns: int, out: int
) -> int:
    """A vector of attention weights for each key that a block of queries sees. Returns how many."""
    seen = first + LANES if problem.causal else _whole_blocks(keys)
    _dot_products(block, k, seen, 4 * problem.width, columns, out)
    visible = bytes_at(problem.attention_mask + head // problem.heads * keys)
    highest, total = filled(-np.inf), filled(0)
    for key in range(seen):
        scores = load(out + key * BYTES, 4)
        if key >= keys or (problem.attention_mask and not visible[key]):
            scores = filled(-np.inf)
        elif problem.causal and key > first:
            scores = where_less(counting_from(first), key, -np.inf, scores)
        store(out + key * BYTES, 4, scores)
        highest = maximum(highest, scores)
    for address in range(out, out + seen * BYTES, BYTES):
        powers = exp(load(address, 4) - highest)
        store(address, 4, powers)
        total += powers
    share = 1 / total
    for address in range(out, out + seen * BYTES, BYTES):
        store(address, 4, load(address, 4) * share)
    return seen


@inner
def _dot_products(block: int, others: int, count: int, row: int, columns: int, out: int) -> None:
    """out[key][query] = others[key] · block[query]"""
    for part in range(0, row, BYTES):
        transpose(block + part, row, columns + part * LANES)
    for key in range(0, count, LANES):
        at = out + key * BYTES
        product(others + key * row, row, 4, columns, BYTES, row // 4, at, BYTES, False)


@inner
def _mix(weights: int, count: int, others: int, row: int, out: int) -> None:
    """out[query] = Σ weights[key][query] · others[key]"""
    for part in range(0, row, BYTES):
        product(weights, 4, BYTES, others + part, row, count, out + part, row, False)


@inner
def _spread(weights: int, count: int, block: int, row: int, out: int) -> None:
    """out[key] += Σ weights[key][query] · block[query]"""
    for key in range(0, count, LANES):
        for part in range(0, row, BYTES):
            at = out + key * row + part
            product(weights + key * BYTES, BYTES, 4, block + part, row, LANES, at, row, True)


@inner
def _read(problem: Problem, head: int, heads: Heads, out: int, scale: float, turn: float) -> None:
    """Copy one head to float32 rows, and fill their last block up with zeros."""
    row = 4 * problem.width
    source = (_start(problem, head, heads), heads.stride, problem.size)
    _copy(problem, head, heads.tokens, source, (out, row, 4), scale, turn)
    for address in range(out + heads.tokens * row, out + _whole_blocks(heads.tokens) * row, BYTES):
        store(address, 4, 0)


@inner
def _write(problem: Problem, head: int, rows: int, heads: Heads, scale: float, turn: float) -> None:
    """The gradient of a rotation is the same rotation backwards."""
    out = (_start(problem, head, heads), heads.stride, problem.size)
    _copy(problem, head, heads.tokens, (rows, 4 * problem.width, 4), out, scale, -turn)


@inner
def _copy(
    problem: Problem,
    head: int,
    tokens: int,
    source: tuple[int, int, int],  # address, stride, size
    out: tuple[int, int, int],
    scale: float,
    turn: float,  # RoPE's direction, or 0
) -> None:
    half, size, out_size = problem.width // 2, source[2], out[2]
    for token in range(tokens):
        angles = head // problem.heads * problem.angles_stride + 4 * half * token
        for i in range(0, half, LANES):
            at = source[0] + token * source[1] + i * size
            a, b = load(at, size) * scale, load(at + half * size, size) * scale
            if turn and problem.cos:
                cos = load(problem.cos + angles + 4 * i, 4)
                sin = load(problem.sin + angles + 4 * i, 4) * turn
                a, b = a * cos - b * sin, b * cos + a * sin
            at = out[0] + token * out[1] + i * out_size
            store(at, out_size, a)
            store(at + half * out_size, out_size, b)


@inner
def _start(problem: Problem, head: int, heads: Heads) -> int:
    """`head` counts through the heads of all the texts."""
    text, own = divmod(head, problem.heads)
    return heads.address + text * heads.tokens * heads.stride + own * problem.width * problem.size


@inner
def _share_out(scratch: int, queries: Heads, keys: Heads, row: int) -> tuple[int, ...]:
    tokens = _whole_blocks(max(queries.tokens, keys.tokens))
    at, step, weights = scratch, tokens * row, tokens * BYTES
    copies = (at, at + step, at + 2 * step, at + 3 * step, at + 4 * step, at + 5 * step)
    at += 6 * step
    return (*copies, at, at + weights, at + 2 * weights)


@inner
def _whole_blocks(tokens: int) -> int:
    return (tokens + LANES - 1) // LANES * LANES
