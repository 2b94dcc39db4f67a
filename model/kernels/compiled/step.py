"""New tokens through all the blocks of a pre-norm decoder. It equals `Stack.forward`.

This is the only other walk through the layers. While generating, the readable modules spend much of
their time in calls and copies. `decode_step.py` decides when this may run, and checks it.
"""

import itertools
import math
from typing import Any, NamedTuple

import numba
import numpy as np

from tfm.model.kernels.compiled.cached_attention import attend
from tfm.model.kernels.compiled.caching import inner, parallel
from tfm.model.kernels.compiled.products import (
    SCRATCH_BYTES,
    multiply,
    padded,
    place_of,
    spare_memory,
)
from tfm.model.kernels.compiled.simd import Place, floats_at
from tfm.model.kernels.compiled.team import aligned, join, new_team, share
from tfm.model.kernels.compiled.vectors import BYTES, exp, load, maximum, store, where_less
from tfm.model.kernels.formats import GROUP, LINE, TILE, round_up

ACTIVATIONS = ("relu", "relu2", "gelu", "gelu-tanh", "silu")
MATRICES = ("query", "key", "value", "output", "up", "gate", "down")
NORMS = ("attention_norm", "query_norm", "key_norm", "feed_forward_norm")
f32 = np.float32


class Layout(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_width: int
    ff_width: int
    activation: int  # its place in ACTIVATIONS
    gated: bool
    parallel_block: bool
    eps: float


class Decoder:
    """The weights of a decoder, by their addresses."""

    def __init__(self, layout: Layout, matrices: Any, norms: Any, last_norm: Any) -> None:
        self.layout = layout
        # (layers, MATRICES, 5), as `products` describes a matrix
        self.matrices = np.array(matrices, np.int64)
        # (layers, NORMS, 2) and (2,): the addresses of the gain and the bias, or 0
        self.norms = np.array(norms, np.int64), np.array(last_norm, np.int64)
        width, ff_width = layout.width, layout.ff_width
        queries, keys = layout.heads * layout.head_width, layout.kv_heads * layout.head_width
        qkv = round_up(queries, TILE) + 2 * round_up(keys, TILE)
        wide = (2 if layout.gated else 1) * round_up(ff_width, TILE)
        # Each token has one row of memory, with the values that `_decode` names, in this order.
        sizes = [4 * round_up(size, GROUP) for size in (width, qkv, queries, width, wide, ff_width)]
        *starts, end = itertools.accumulate(sizes, initial=0)
        self.starts = np.array(starts, np.int64)
        self.row_bytes = end + LINE  # an odd number of lines, or the rows would evict each other
        self.widest = max(width, queries, ff_width)

    def run(
        self,
        residual: np.ndarray,  # (texts × new tokens, width); its first rows become the result
        caches: np.ndarray,  # (layers, 3): the addresses of the keys and values, and their capacity
        padding: np.ndarray,  # (texts,): how many of each text's first tokens are padding
        position: int,  # in the cache, of the first new token
        last: int,  # the result has the hidden states of so many of each text's last tokens
        cos: np.ndarray,  # (texts × new tokens, pairs), or one text's rows for all of them
        sin: np.ndarray,
        threads: int,
    ) -> None:
        rows = len(residual)
        scores = BYTES * (position + rows // len(padding) + 1 + self.layout.head_width)
        team = new_team(threads, max(scores, SCRATCH_BYTES))
        values = np.zeros((rows + 1, self.row_bytes), np.uint8)  # one more, for room to align them
        memory = (values, self.starts, spare_memory(rows, self.widest))
        arguments = (
            residual,
            self.matrices,
            *self.norms,
            caches,
            padding,
            position,
            last,
            cos,
            sin,
        )
        _decode_together(team, self.layout, (*arguments, *memory))


@parallel
def _decode_together(team: np.ndarray, layout: Layout, arguments: Any) -> None:
    for thread in numba.prange(len(team) - 1):
        _decode(join(team, np.int64(thread)), layout, *arguments)


@inner
def _decode(
    worker: int,
    layout: Layout,
    residual: np.ndarray,
    matrices: np.ndarray,
    norms: np.ndarray,
    last_norm: np.ndarray,
    caches: np.ndarray,
    padding: np.ndarray,
    position: int,
    last: int,
    cos: np.ndarray,
    sin: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    spare: np.ndarray,
) -> None:
    rows, tokens = len(residual), len(residual) // len(padding)
    start, stride = aligned(values[0]), values.shape[1]
    x, qkv = (start + starts[0], stride), (start + starts[1], stride)
    mixed, update = (start + starts[2], stride), (start + starts[3], stride)
    wide, neurons = (start + starts[4], stride), (start + starts[5], stride)
    sizes = (layout.heads, layout.kv_heads, layout.head_width)

    for layer in range(len(matrices)):
        weights, norm, cache = matrices[layer], norms[layer], caches[layer]
        # `update` holds the last block's feed-forward output, or zeros.
        _add_and_normalise(residual, update, norm[0], layout.eps, np.bool_(False), x, worker)
        multiply(weights[0:3], x, rows, qkv, spare, worker)
        for row in share(worker, rows):
            slot = row // tokens * layout.kv_heads * cache[2] + position + row % tokens
            own, angle = qkv[0] + row * stride, row % len(cos)
            _rotate_and_cache(own, layout, norm, cos[angle], sin[angle], cache, slot)
        if layer == len(matrices) - 1 and last < tokens:  # of the others, only the cache is wanted
            for _ in share(worker, 1):
                _keep_last(place_of(residual), len(padding), tokens, last)
                _keep_last(qkv, len(padding), tokens, last)
            position, rows, tokens = position + tokens - last, len(padding) * last, last
            residual = residual[:rows]
        attend(qkv, tokens, cache, padding, position, sizes, mixed, worker)
        multiply(weights[3:4], mixed, rows, update, spare, worker)

        is_parallel = layout.parallel_block
        _add_and_normalise(residual, update, norm[3], layout.eps, is_parallel, x, worker)
        multiply(weights[4 : 6 if layout.gated else 5], x, rows, wide, spare, worker)
        for row in share(worker, rows):
            _activate_row(wide[0] + row * stride, layout, neurons[0] + row * stride)
        multiply(weights[6:7], neurons, rows, update, spare, worker)
    out = place_of(residual)
    _add_and_normalise(residual, update, last_norm, layout.eps, np.bool_(False), out, worker)


@inner
def _keep_last(rows: Place, texts: int, tokens: int, last: int) -> None:
    """Move the last rows of each text to the front."""
    for row in range(texts * last):
        source = rows[0] + (row + (row // last + 1) * (tokens - last)) * rows[1]
        for i in range(rows[1] // 4):
            floats_at(rows[0] + row * rows[1])[i] = floats_at(source)[i]


@inner
def _add_and_normalise(
    residual: np.ndarray,
    update: Place,
    norm: np.ndarray,
    eps: float,
    norm_first: bool,  # a parallel block's feed-forward network does not see what attention added
    out: Place,
    worker: int,
) -> None:
    for row in share(worker, len(residual)):
        own, added = residual[row], update[0] + row * update[1]
        if not norm_first:
            _add(own, added)
        _normalise(np.int64(own.ctypes.data), len(own), norm, eps, out[0] + row * out[1])
        if norm_first:
            _add(own, added)


@inner
def _rotate_and_cache(
    qkv: int,
    layout: Layout,
    norm: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    cache: np.ndarray,
    slot: int,  # this token's place among the cache's vectors, for the first head
) -> None:
    width = layout.head_width
    keys = qkv + 4 * padded(layout.heads * width, TILE)
    values = keys + 4 * padded(layout.kv_heads * width, TILE)
    for query in range(qkv, qkv + 4 * width * layout.heads, 4 * width):
        _normalise(query, width, norm[1], layout.eps, query)
        _rotate(query, cos, sin)
    for head in range(layout.kv_heads):
        key, value = keys + 4 * width * head, values + 4 * width * head
        _normalise(key, width, norm[2], layout.eps, key)
        _rotate(key, cos, sin)
        offset = 4 * width * (slot + head * cache[2])
        for i in range(width):
            floats_at(cache[0] + offset)[i] = floats_at(key)[i]
            floats_at(cache[1] + offset)[i] = floats_at(value)[i]


@inner
def _normalise(source: int, width: int, norm: np.ndarray, eps: float, target: int) -> None:
    """LayerNorm if there is a bias, RMSNorm if there is only a gain, and otherwise nothing."""
    x, out, gain, bias = floats_at(source), floats_at(target), norm[0], norm[1]
    if not gain:
        return
    mean, squares = f32(0), f32(0)
    if bias:
        for i in range(width):
            mean += x[i]
        mean /= f32(width)
    for i in range(width):
        squares += (x[i] - mean) * (x[i] - mean)
    scale = f32(1 / math.sqrt(squares / width + eps))
    for i in range(width):
        out[i] = (x[i] - mean) * scale * floats_at(gain)[i]
    if bias:
        for i in range(width):
            out[i] += floats_at(bias)[i]


@inner
def _rotate(head: int, cos: np.ndarray, sin: np.ndarray) -> None:
    first, second = floats_at(head), floats_at(head + 4 * len(cos))
    for i in range(len(cos)):
        a, b = first[i], second[i]
        first[i], second[i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]


@inner
def _activate_row(wide: int, layout: Layout, out: int) -> None:
    """`wide` holds the outputs of `up`, and then those of `gate` if there is one."""
    size = 4 * padded(layout.ff_width, TILE)
    for at in range(0, size, BYTES):
        up = load(wide + at, 4)
        activated = _activate(load(wide + size + at, 4) if layout.gated else up, layout.activation)
        store(out + at, 4, activated * up if layout.gated else activated)
    for i in range(layout.ff_width, size // 4):  # the next product wants zeros here
        floats_at(out)[i] = 0


@numba.njit(forceinline=True)
def _activate(x: Any, activation: int) -> Any:
    """One of ACTIVATIONS, on a vector."""
    if activation == 0:
        return maximum(x, 0)
    if activation == 1:
        return maximum(x, 0) * x
    if activation == 2:  # x · Φ(x), by formula 26.2.17 of Abramowitz and Stegun: within 8e-8
        t = 1 / (1 + 0.2316419 * maximum(x, 0 - x))
        series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
        series = t * (0.319381530 + t * (-0.356563782 + t * series))
        tail = series * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return x * where_less(x, 0, tail, 1 - tail)
    # Both others are x · sigmoid(u), because (1 + tanh(u / 2)) / 2 = sigmoid(u).
    u = x * (1 + 0.044715 * x * x) * (2 * math.sqrt(2 / math.pi)) if activation == 3 else x
    return x / (1 + exp(0 - maximum(u, -80)))


@inner
def _add(residual: np.ndarray, update: int) -> None:
    for i in range(len(residual)):
        residual[i] += floats_at(update)[i]
