"""Products with float32 and packed matrices, and the rounding that packs them. Equal nn.Linear.

A matrix is described by five integers: format, address, inputs, outputs, and the bias's address.
"""

from typing import Any

import numba
import numpy as np

from tfm.model.kernels.compiled.simd import (
    ROUNDED_GROUP_BYTES,
    dot,
    floats_at,
    shorts_at,
    tile_product,
)
from tfm.model.kernels.formats import BF16, FLOAT16, FLOAT32, GROUP, INT4, INT8, TILE, group_bytes

# Reordering sums lets LLVM vectorise them. The other fast-math flags would hide NaN and infinity.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "nogil": True,
    "cache": True,
}
compiled = numba.njit(**OPTIONS, no_cfunc_wrapper=True)
# For functions that only compiled code calls. They compile sooner, and are cached with the caller.
inner = numba.njit(**OPTIONS | {"cache": False}, no_cfunc_wrapper=True, no_cpython_wrapper=True)
parallel = numba.njit(**OPTIONS, parallel=True)

GROUP_BYTES = tuple(group_bytes(format) for format in (FLOAT32, BF16, FLOAT16, INT8, INT4))
ROW_BLOCK = 64  # rows of inputs that stay in the cache while the tiles pass
_bf16, _bf16_by_4 = tile_product(BF16, 1), tile_product(BF16, 4)
_float16, _float16_by_4 = tile_product(FLOAT16, 1), tile_product(FLOAT16, 4)
_int8, _int8_by_4 = tile_product(INT8, 1), tile_product(INT8, 4)
_int4, _int4_by_4 = tile_product(INT4, 1), tile_product(INT4, 4)


@parallel
def multiply(matrices: np.ndarray, x: np.ndarray, out: np.ndarray, threads: int) -> None:
    """out = x · matrixᵀ + bias, for matrices of one input side by side, each padded to whole tiles.

    `x` is (rows, inputs padded with zeros to whole groups).
    """
    rounded = _round_activations(x, matrices)
    for thread in numba.prange(threads):
        _multiply_share(matrices, x, rounded, out, np.int64(thread), threads)


@compiled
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


@compiled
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
    """Four rows at a time, so that each weight is widened once for all four."""
    while rows:
        step = 4 if rows >= 4 else 1
        at = (weights, groups, x, x_stride, out, out_stride)
        if format == BF16:
            _bf16_by_4(*at) if step == 4 else _bf16(*at)
        elif format == FLOAT16:
            _float16_by_4(*at) if step == 4 else _float16(*at)
        elif format == INT8:
            _int8_by_4(*at) if step == 4 else _int8(*at)
        else:
            _int4_by_4(*at) if step == 4 else _int4(*at)
        x, out, rows = x + step * x_stride, out + step * out_stride, rows - step


@compiled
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
        values = floats_at(np.int64(x.ctypes.data) + group * 4 * GROUP)
        address = np.int64(rounded.ctypes.data) + group * ROUNDED_GROUP_BYTES
        squares = np.float32(1e-30)
        for i in range(GROUP):
            squares += values[i] * values[i]
        scale = np.sqrt(squares) / np.float32(32_000)  # no value is larger than the group's length
        inverse = np.float32(1) / scale
        for i in range(GROUP):
            shorts_at(address)[i] = np.int32(np.rint(values[i] * inverse))
        floats_at(address + 2 * GROUP)[0] = scale
    return rounded
