"""New tokens through all the blocks of a pre-norm decoder. Equals `Stack.forward` without its norm.

This is the only other walk through the layers. While generating, the readable modules spend much of
their time in calls and copies. `decode_step.py` decides when this may run, and checks it.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from tfm.model.kernels.compiled.cached_attention import attend
from tfm.model.kernels.compiled.products import SERIAL_ROWS, compiled, inner, multiply, parallel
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
    residual: np.ndarray,  # (texts × new tokens, width), changed in place
    layout: Layout,
    matrices: np.ndarray,  # (layers, MATRICES, 5), as `products` describes a matrix
    norms: np.ndarray,  # (layers, NORMS, 2): the addresses of the gain and the bias, or 0
    caches: np.ndarray,  # (layers, 3): the addresses of the keys and values, and their capacity
    padding: np.ndarray,  # (texts,): how many of each text's first tokens are padding
    position: int,  # in the cache, of the first new token
    cos: np.ndarray,  # (texts × new tokens, pairs)
    sin: np.ndarray,
    threads: int,
) -> None:
    (rows, width), tokens = residual.shape, len(residual) // len(padding)
    sizes = (layout.heads, layout.kv_heads, layout.head_width)
    query_width, kv_width = layout.heads * layout.head_width, layout.kv_heads * layout.head_width
    x, mixed, update = _zeros(rows, width), _zeros(rows, query_width), _zeros(rows, width)
    qkv = _zeros(rows, _padded(query_width, TILE) + 2 * _padded(kv_width, TILE))
    projections = 2 if layout.gated else 1  # up, and perhaps gate
    wide = _zeros(rows, projections * _padded(layout.ff_width, TILE))
    neurons = _zeros(rows, layout.ff_width)

    for layer in range(len(matrices)):
        weights, norm, cache = matrices[layer], norms[layer], caches[layer]
        for row in range(rows):
            _normalise(residual[row], norm[0], layout.eps, x[row])
        multiply(weights[0:3], x, qkv, threads)
        for row in range(rows):
            slot = row // tokens * layout.kv_heads * cache[2] + position + row % tokens
            _rotate_and_cache(qkv[row], layout, norm, cos[row], sin[row], cache, slot)
        attend(qkv, cache, padding, position, sizes, mixed, threads)
        multiply(weights[3:4], mixed, update, threads)

        for row in range(rows):
            if not layout.parallel_block:
                _add(residual[row], update[row])
            _normalise(residual[row], norm[3], layout.eps, x[row])
            if layout.parallel_block:
                _add(residual[row], update[row])
        multiply(weights[4 : 4 + projections], x, wide, threads)
        _activate_rows(wide, layout.activation, layout.gated, layout.ff_width, neurons)
        multiply(weights[6:7], neurons, update, threads)
        for row in range(rows):
            _add(residual[row], update[row])


@inner
def _rotate_and_cache(
    qkv: np.ndarray,
    layout: Layout,
    norm: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    cache: np.ndarray,
    slot: int,  # this token's place among the cache's vectors, for the first head
) -> None:
    width = layout.head_width
    key_start = _padded(layout.heads * width, TILE)
    value_start = key_start + _padded(layout.kv_heads * width, TILE)
    for head in range(layout.heads):
        query = qkv[head * width : (head + 1) * width]
        _normalise(query, norm[1], layout.eps, query)
        _rotate(query, cos, sin)
    for head in range(layout.kv_heads):
        key = qkv[key_start + head * width : key_start + (head + 1) * width]
        value = qkv[value_start + head * width :]
        _normalise(key, norm[2], layout.eps, key)
        _rotate(key, cos, sin)
        offset = 4 * width * (slot + head * cache[2])
        for i in range(width):
            floats_at(cache[0] + offset)[i] = key[i]
            floats_at(cache[1] + offset)[i] = value[i]


@parallel
def _activate_rows(
    wide: np.ndarray, activation: int, gated: bool, width: int, out: np.ndarray
) -> None:
    if len(wide) <= SERIAL_ROWS:
        for row in range(len(wide)):
            _activate_row(wide, activation, gated, width, out, row)
    else:
        for row in numba.prange(len(wide)):
            _activate_row(wide, activation, gated, width, out, np.int64(row))


@inner
def _activate_row(
    wide: np.ndarray, activation: int, gated: bool, width: int, out: np.ndarray, row: int
) -> None:
    """A row of `wide` holds the outputs of `up`, and then those of `gate` if there is one."""
    up, neurons = wide[row], out[row][:width]
    _activate(up[_padded(width, TILE) if gated else 0 :], activation, neurons)
    if gated:
        for i in range(width):
            neurons[i] *= up[i]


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
def _zeros(rows: int, width: int) -> np.ndarray:
    return np.zeros((rows, _padded(width, GROUP)), f32)


@inner
def _padded(count: int, step: int) -> int:
    return (count + step - 1) // step * step
