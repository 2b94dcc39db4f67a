"""Products with float32 and packed matrices, and the rounding that packs them. Equal nn.Linear.

A matrix is described by five integers: format, address, inputs, outputs, and the bias's address.
"""

from typing import Any

import numba
import numpy as np

from tfm.model.kernels.compiled.caching import cached_jit
from tfm.model.kernels.compiled.simd import (
    ROUNDED_GROUP_BYTES,
    dot,
    float_from_bits,
    floats_at,
    rows_at_once,
    shorts_at,
    tile_product,
)
from tfm.model.kernels.compiled.vectors import lane_sum, load, read_float16, store_int16
from tfm.model.kernels.formats import BF16, FLOAT16, FLOAT32, GROUP, INT4, INT8, TILE, group_bytes

# Reordering sums lets LLVM vectorise them. The other fast-math flags would hide NaN and infinity.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "nogil": True,
}
compiled = cached_jit(**OPTIONS)
parallel = cached_jit(**OPTIONS, parallel=True)
# For functions that only compiled code calls. They compile sooner, and are cached with the caller.
inner: Any = numba.njit(**OPTIONS, no_cfunc_wrapper=True, no_cpython_wrapper=True)

GROUP_BYTES = tuple(group_bytes(format) for format in (FLOAT32, BF16, FLOAT16, INT8, INT4))
ROW_BLOCK = 64  # rows of inputs that stay in the cache while the tiles pass
ROWS = rows_at_once()
_bf16, _bf16_rows = tile_product(BF16, 1), tile_product(BF16, ROWS)
_float16, _float16_rows = tile_product(FLOAT16, 1), tile_product(FLOAT16, ROWS)
_int8, _int8_rows = tile_product(INT8, 1), tile_product(INT8, ROWS)
_int4, _int4_rows = tile_product(INT4, 1), tile_product(INT4, ROWS)


@parallel
def multiply(matrices: np.ndarray, x: np.ndarray, out: np.ndarray, threads: int) -> None:
    """out = x · matrixᵀ + bias, for matrices of one input side by side, each padded to whole tiles.

    `x` is (rows, inputs padded with zeros to whole groups).
    """
    rounded = _round_activations(x, matrices)
    for thread in numba.prange(threads):
        _multiply_share(matrices, x, rounded, out, np.int64(thread), threads)


@inner
def _multiply_share(
    matrices: np.ndarray,
    x: np.ndarray,
    rounded: np.ndarray,
    out: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    """One thread's share of the outputs of each matrix."""
    column = 0
    for number in range(len(matrices)):
        format, address, inputs, outputs, bias = matrices[number]
        tiles = (outputs + TILE - 1) // TILE
        first, last = tiles * thread // threads, tiles * (thread + 1) // threads
        own = range(first * TILE, min(last * TILE, outputs))
        if format == FLOAT32:
            whole = inputs // GROUP
            for row in range(len(x)):
                vector = np.int64(x.ctypes.data) + row * x.strides[0]
                for output in own:
                    weights = address + 4 * inputs * output
                    total = dot(weights, vector, whole)
                    for i in range(whole * GROUP, inputs):
                        total += floats_at(weights)[i] * x[row, i]
                    out[row, column + output] = total
        else:
            source = np.int64(rounded.ctypes.data if format >= INT8 else x.ctypes.data)
            stride = rounded.strides[0] if format >= INT8 else x.strides[0]
            groups = (inputs + GROUP - 1) // GROUP
            for start in range(0, len(x), ROW_BLOCK):
                for tile in range(first, last):
                    _multiply_tile(
                        format,
                        address + tile * groups * GROUP_BYTES[format],
                        groups,
                        source + start * stride,
                        stride,
                        np.int64(out.ctypes.data)
                        + start * out.strides[0]
                        + 4 * (column + tile * TILE),
                        out.strides[0],
                        min(ROW_BLOCK, len(x) - start),
                    )
        if bias:
            for row in range(len(x)):
                for output in own:
                    out[row, column + output] += floats_at(bias)[output]
        column += tiles * TILE


@inner
def _multiply_tile(
    format: int,
    weights: int,
    groups: int,
    x: int,
    x_stride: int,
    out: int,
    out_stride: int,
    rows: int,
) -> None:
    """Several rows at a time, so that each weight is widened once for all of them."""
    while rows:
        step = ROWS if rows >= ROWS else 1
        at = (weights, groups, x, x_stride, out, out_stride)
        if format == BF16:
            _bf16_rows(*at) if step == ROWS else _bf16(*at)
        elif format == FLOAT16:
            _float16_rows(*at) if step == ROWS else _float16(*at)
        elif format == INT8:
            _int8_rows(*at) if step == ROWS else _int8(*at)
        else:
            _int4_rows(*at) if step == ROWS else _int4(*at)
        x, out, rows = x + step * x_stride, out + step * out_stride, rows - step


@inner
def _round_activations(x: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """The inputs as int16, if a matrix holds integers.

    Activations have a few huge values, which in 8 bits would leave the others no precision.
    """
    groups = 0
    for number in range(len(matrices)):
        if matrices[number, 0] >= INT8:
            groups = x.shape[1] // GROUP
    rounded = np.empty((len(x), groups * ROUNDED_GROUP_BYTES), np.uint8)
    for group in range(len(x) * groups):
        values = np.int64(x.ctypes.data) + group * 4 * GROUP
        address = np.int64(rounded.ctypes.data) + group * ROUNDED_GROUP_BYTES
        low, high = load(values, 4), load(values + 4 * TILE, 4)
        length = np.sqrt(lane_sum(low * low + high * high) + np.float32(1e-30))
        scale = length / np.float32(32_000)  # no value is larger than its group's length
        inverse = np.float32(1) / scale
        store_int16(address, low * inverse)
        store_int16(address + 2 * TILE, high * inverse)
        floats_at(address + 2 * GROUP)[0] = scale
    return rounded


@compiled
def look_up(format: int, tiles: np.ndarray, ids: np.ndarray, out: int) -> None:
    """The float32 rows of a token table, which is never int4. Equals nn.Embedding."""
    for id in ids:
        tile, lane = divmod(id, TILE)
        for group in range(tiles.shape[1]):
            start, row = np.int64(tiles[tile, group].ctypes.data), floats_at(out)
            for i in range(GROUP):
                if format == INT8:
                    level = np.int8(tiles[tile, group, 2 * (TILE * (1 + i // 2) + lane) + i % 2])
                    row[i] = float_from_bits(np.int32(shorts_at(start)[lane]) << 16) * level
                elif format == BF16:
                    row[i] = float_from_bits(np.int32(shorts_at(start)[TILE * i + lane]) << 16)
                else:
                    row[i] = read_float16(start + 2 * (TILE * i + lane))
            out += 4 * GROUP
