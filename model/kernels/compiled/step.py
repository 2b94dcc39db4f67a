"""One token through all the blocks of a pre-norm decoder. Equals `Stack.forward` without its norm.

This is the only other walk through the layers. For one token, the readable modules spend more time
in calls than in arithmetic. `decode_step.py` decides when this may run, and checks it.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from tfm.model.kernels.compiled.products import compiled, inner, multiply, parallel
from tfm.model.kernels.compiled.simd import float_from_bits, floats_at
from tfm.model.kernels.formats import GROUP, TILE

ACTIVATIONS = ("relu", "relu2", "gelu", "gelu-tanh", "silu")
MATRICES = ("query", "key", "value", "output", "up", "gate", "down")
NORMS = ("attention_norm", "query_norm", "key_norm", "feed_forward_norm")
f32 = np.float32


class Layout(NamedTuple):
    heads: int
    kv_heads: int
    head_width: int
    ff_width: int
    activation: int  # its place in ACTIVATIONS
    gated: bool
    parallel_block: bool
    eps: float


@compiled
def decode(
    residual: np.ndarray,  # (width,), changed in place
    layout: Layout,
    matrices: np.ndarray,  # (layers, MATRICES, 5), as `products` describes a matrix
    norms: np.ndarray,  # (layers, NORMS, 2): the addresses of the gain and the bias, or 0
    caches: np.ndarray,  # (layers, 3): the addresses of the keys and values, and their capacity
    position: int,
    cos: np.ndarray,
    sin: np.ndarray,
    threads: int,
) -> None:
    width, head_width = len(residual), layout.head_width
    query_width, kv_width = layout.heads * head_width, layout.kv_heads * head_width
    key_start = _padded(query_width, TILE)
    value_start = key_start + _padded(kv_width, TILE)
    x, mixed, hidden = _row(width), _row(query_width), _row(layout.ff_width)
    qkv, update, wide = _row(value_start + kv_width), _row(width), _row(2 * layout.ff_width + GROUP)
    scores = np.empty((layout.heads, position + 1), f32)

    for layer in range(len(matrices)):
        weights, norm, cache = matrices[layer], norms[layer], caches[layer]
        _normalise(residual, norm[0], layout.eps, x[0])
        multiply(weights[0:3], x, qkv, threads)
        for head in range(layout.heads + layout.kv_heads):
            is_key = head >= layout.heads
            start = head * head_width + is_key * (key_start - query_width)
            vector = qkv[0, start : start + head_width]
            _normalise(vector, norm[1 + is_key], layout.eps, vector)
            _rotate(vector, cos, sin)
        for head in range(layout.kv_heads):
            slot = (head * cache[2] + position) * head_width
            for i in range(head_width):
                floats_at(cache[0])[slot + i] = qkv[0, key_start + head * head_width + i]
                floats_at(cache[1])[slot + i] = qkv[0, value_start + head * head_width + i]
        _attend_heads(qkv[0], cache, layout.heads // layout.kv_heads, head_width, scores, mixed[0])
        multiply(weights[3:4], mixed, update, threads)

        if not layout.parallel_block:
            _add(residual, update[0])
        _normalise(residual, norm[3], layout.eps, x[0])
        if layout.parallel_block:
            _add(residual, update[0])
        multiply(weights[4 : 5 + layout.gated], x, wide, threads)
        inner = wide[0, layout.gated * _padded(layout.ff_width, TILE) :]
        _activate(inner, layout.activation, hidden[0, : layout.ff_width])
        if layout.gated:
            for i in range(layout.ff_width):
                hidden[0, i] *= wide[0, i]
        multiply(weights[6:7], hidden, update, threads)
        _add(residual, update[0])


@parallel
def _attend_heads(
    queries: np.ndarray,
    cache: np.ndarray,
    group_size: int,
    width: int,
    scores: np.ndarray,
    out: np.ndarray,
) -> None:
    for head in numba.prange(len(scores)):
        _attend(queries, cache, np.int64(head), group_size, width, scores, out)


@inner
def _attend(
    queries: np.ndarray,
    cache: np.ndarray,
    head: int,
    group_size: int,
    width: int,
    all_scores: np.ndarray,
    out: np.ndarray,
) -> None:
    query, mixed = (
        queries[head * width : (head + 1) * width],
        out[head * width : (head + 1) * width],
    )
    scores, start = all_scores[head], 4 * (head // group_size) * cache[2] * width
    scale, highest, total = f32(1 / math.sqrt(width)), f32(-np.inf), f32(0)
    for token in range(len(scores)):
        key, score = floats_at(cache[0] + start + 4 * token * width), f32(0)
        for i in range(len(query)):
            score += query[i] * key[i]
        scores[token] = score * scale
        highest = max(highest, scores[token])
    for token in range(len(scores)):
        scores[token] = _exp(scores[token] - highest)
        total += scores[token]
    for i in range(len(mixed)):
        mixed[i] = 0
    for token in range(len(scores)):
        value, weight = floats_at(cache[1] + start + 4 * token * width), scores[token] / total
        for i in range(len(mixed)):
            mixed[i] += weight * value[i]


@inner
def _normalise(x: np.ndarray, norm: np.ndarray, eps: float, out: np.ndarray) -> None:
    """LayerNorm if there is a bias, RMSNorm if there is only a gain, and otherwise nothing."""
    gain, bias = norm[0], norm[1]
    if not gain:
        return
    mean, squares = f32(0), f32(0)
    if bias:
        for i in range(len(x)):
            mean += x[i]
        mean /= f32(len(x))
    for i in range(len(x)):
        squares += (x[i] - mean) * (x[i] - mean)
    scale = f32(1 / math.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = (x[i] - mean) * scale * floats_at(gain)[i]
    if bias:
        for i in range(len(x)):
            out[i] += floats_at(bias)[i]


@inner
def _rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    first, second = x[: len(cos)], x[len(cos) :]
    for i in range(len(cos)):
        a, b = first[i], second[i]
        first[i], second[i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]


@inner
def _activate(x: np.ndarray, activation: int, out: np.ndarray) -> None:
    if activation <= 1:
        for i in range(len(out)):
            out[i] = max(x[i], f32(0)) * (x[i] if activation else f32(1))
    elif activation == 2:
        for i in range(len(out)):
            out[i] = f32(0.5) * x[i] * (f32(1) + math.erf(x[i] * f32(math.sqrt(0.5))))
    else:  # both are x · sigmoid(a·x + b·x³), because (1 + tanh(u)) / 2 = sigmoid(2u)
        a = f32(2 * math.sqrt(2 / math.pi) if activation == 3 else 1)
        b = f32(0.044715 * a if activation == 3 else 0)
        for i in range(len(out)):
            out[i] = x[i] / (f32(1) + _exp(-x[i] * (a + b * x[i] * x[i])))


@numba.njit(fastmath={"contract"}, forceinline=True)
def _exp(x: np.float32) -> np.float32:
    """eˣ = 2ⁿ · eʳ for a small r, by Taylor's series. Unlike libm's exp, it can be vectorised."""
    x = min(max(x, f32(-80)), f32(80))
    n = np.rint(x * f32(1 / math.log(2)))
    r = x - n * f32(0.693359375) - n * f32(math.log(2) - 0.693359375)  # ln 2 in two exact parts
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * float_from_bits(np.int32(n) + 127 << 23)


@inner
def _add(residual: np.ndarray, update: np.ndarray) -> None:
    for i in range(len(residual)):
        residual[i] += update[i]


@inner
def _row(width: int) -> np.ndarray:
    return np.zeros((1, _padded(width, GROUP)), f32)


@inner
def _padded(count: int, step: int) -> int:
    return (count + step - 1) // step * step
