"""Products with float32 and packed matrices. They equal nn.Linear.

A matrix is described by five integers: format, address, inputs, outputs, and the bias's address.
"""

from typing import Any

import numba
import numpy as np

from tfm.model.kernels.compiled.caching import cached_jit
from tfm.model.kernels.compiled.simd import float_from_bits, floats_at, rows_at_once, shorts_at
from tfm.model.kernels.compiled.tiles import ROUNDED_GROUP_BYTES, dot, tile_product
from tfm.model.kernels.compiled.vectors import (
    BYTES,
    lane_sum,
    load,
    read_float16,
    store,
    store_int16,
    transpose,
)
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

Span = tuple[int, int]  # the first output, and one past the last
Place = tuple[int, int]  # an address, and the bytes from one row to the next

GROUP_BYTES = tuple(group_bytes(format) for format in (FLOAT32, BF16, FLOAT16, INT8, INT4))
ROW_BLOCK = 48  # rows of inputs that stay in the cache while the tiles pass
ROWS, FEWER_ROWS = rows_at_once(), 4  # the rows that one pass over a tile can serve, besides 1
TOKENS_IN_LANES = 3  # from so many rows, a float32 product gives each token a lane of a vector
SERIAL_ROWS = 8  # up to here, work on rows is done sooner than threads can be started


def _multiplier(format: int) -> Any:
    """A function that multiplies any number of rows by one tile, as many at once as it can."""
    many, fewer, one = (tile_product(format, rows) for rows in (ROWS, FEWER_ROWS, 1))

    def multiply_tile(
        tile: int, length: int, x: int, x_stride: int, out: int, out_stride: int, rows: int
    ) -> None:
        while rows:
            at = (tile, length, x, x_stride, out, out_stride)
            if rows == ROWS or (rows > ROWS and rows != 2 * FEWER_ROWS):
                many(*at)
                done = ROWS
            elif rows >= FEWER_ROWS:
                fewer(*at)
                done = FEWER_ROWS
            else:
                one(*at)
                done = 1
            x, out, rows = x + done * x_stride, out + done * out_stride, rows - done

    multiply_tile.__qualname__ += f"_{format}"  # numba names the machine code after it
    return inner(multiply_tile)


_float32, _bf16, _float16, _int8, _int4 = map(_multiplier, (FLOAT32, BF16, FLOAT16, INT8, INT4))


@parallel
def multiply(matrices: np.ndarray, x: np.ndarray, out: np.ndarray, threads: int) -> None:
    """out = x · matrixᵀ + bias, for matrices of one input side by side, each padded to whole tiles.

    `x` is (rows, inputs padded with zeros to whole groups).
    """
    rounded, columns = _room_for_inputs(matrices, x)
    if len(x) <= SERIAL_ROWS:
        _prepare_inputs(x, rounded, columns, np.int64(0), np.int64(1))
    else:
        for thread in numba.prange(threads):
            _prepare_inputs(x, rounded, columns, np.int64(thread), threads)
    for thread in numba.prange(threads):
        _multiply_share(matrices, x, rounded, columns, out, np.int64(thread), threads)


@inner
def _multiply_share(
    matrices: np.ndarray,
    x: np.ndarray,
    rounded: np.ndarray,
    columns: np.ndarray,
    out: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    """One thread's share of the outputs of each matrix."""
    start = np.int64(out.ctypes.data)  # of the present matrix's outputs, in the first row
    for number in range(len(matrices)):
        format, address, inputs, outputs, bias = matrices[number]
        tiles = (outputs + TILE - 1) // TILE
        first, last = tiles * thread // threads, tiles * (thread + 1) // threads
        own = (first * TILE, min(last * TILE, outputs))
        place = (start, out.strides[0])
        if format != FLOAT32:
            source = rounded if format >= INT8 else x.view(np.uint8)
            _multiply_packed(format, address, inputs, own, source, place)
        elif len(x) >= TOKENS_IN_LANES:
            _multiply_columns(address, inputs, own, columns, len(x), place)
        else:
            _multiply_by_dots(address, inputs, own, x, place)
        if bias:
            for row in range(len(x)):
                sums, added = floats_at(start + row * out.strides[0]), floats_at(bias)
                for output in range(*own):
                    sums[output] += added[output]
        start += tiles * BYTES


@inner
def _multiply_packed(
    format: int, address: int, inputs: int, own: Span, x: np.ndarray, out: Place
) -> None:
    groups, stride = (inputs + GROUP - 1) // GROUP, x.strides[0]
    for row in range(0, len(x), ROW_BLOCK):
        source, rows = np.int64(x.ctypes.data) + row * stride, min(ROW_BLOCK, len(x) - row)
        for output in range(own[0], own[1], TILE):
            tile = address + output // TILE * groups * GROUP_BYTES[format]
            at = (tile, groups, source, stride, out[0] + row * out[1] + 4 * output, out[1], rows)
            if format == BF16:
                _bf16(*at)
            elif format == FLOAT16:
                _float16(*at)
            elif format == INT8:
                _int8(*at)
            else:
                _int4(*at)


@inner
def _multiply_columns(
    address: int, inputs: int, own: Span, columns: np.ndarray, rows: int, out: Place
) -> None:
    """A float32 matrix, for 16 outputs of 16 tokens at a time."""
    scratch = np.zeros((2, TILE, TILE), np.float32)
    by_output, by_token = np.int64(scratch[0].ctypes.data), np.int64(scratch[1].ctypes.data)
    for block in range(0, rows, ROW_BLOCK):
        for output in range(own[0], own[1], TILE):
            weights, count = address + 4 * inputs * output, min(TILE, own[1] - output)
            for first in range(block, min(block + ROW_BLOCK, rows), TILE):
                tokens = np.int64(columns.ctypes.data) + first // TILE * columns.strides[0]
                _float32(tokens, inputs, weights, 4 * inputs, by_output, np.int64(BYTES), count)
                transpose(by_output, BYTES, by_token)
                for token in range(min(TILE, rows - first)):
                    at = out[0] + (first + token) * out[1] + 4 * output
                    store(at, 4, load(by_token + token * BYTES, 4))
    scratch[0, 0, 0] = 0  # numba would free the array after the last line that names it


@inner
def _multiply_by_dots(address: int, inputs: int, own: Span, x: np.ndarray, out: Place) -> None:
    """A float32 matrix, for so few tokens that reading the weights takes all the time."""
    groups = inputs // GROUP
    for output in range(*own):
        weights = address + 4 * inputs * output
        for row in range(len(x)):
            total = dot(weights, np.int64(x.ctypes.data) + row * x.strides[0], groups)
            for i in range(groups * GROUP, inputs):
                total += floats_at(weights)[i] * x[row, i]
            floats_at(out[0] + row * out[1])[output] = total


@inner
def _room_for_inputs(matrices: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Arrays for the inputs as integers and as columns. One that no matrix needs is empty."""
    rows, blocks = 0, 0
    for number in range(len(matrices)):
        if matrices[number, 0] >= INT8:
            rows = len(x)
        elif matrices[number, 0] == FLOAT32 and len(x) >= TOKENS_IN_LANES:
            blocks = (len(x) + TILE - 1) // TILE
    rounded = np.empty((rows, x.shape[1] // GROUP * ROUNDED_GROUP_BYTES), np.uint8)
    return rounded, np.empty((blocks, x.shape[1], TILE), np.float32)


@inner
def _prepare_inputs(
    x: np.ndarray, rounded: np.ndarray, columns: np.ndarray, thread: int, threads: int
) -> None:
    """Integer products get int16 inputs, since in 8 bits a few huge values would drown the rest."""
    groups = len(rounded) * x.shape[1] // GROUP
    for group in range(groups * thread // threads, groups * (thread + 1) // threads):
        values = np.int64(x.ctypes.data) + group * 4 * GROUP
        address = np.int64(rounded.ctypes.data) + group * ROUNDED_GROUP_BYTES
        low, high = load(values, 4), load(values + BYTES, 4)
        length = np.sqrt(lane_sum(low * low + high * high) + np.float32(1e-30))
        scale = length / np.float32(32_000)  # no value is larger than its group's length
        inverse = np.float32(1) / scale
        store_int16(address, low * inverse)
        store_int16(address + 2 * TILE, high * inverse)
        floats_at(address + 2 * GROUP)[0] = scale
    for block in range(thread, len(columns), threads):
        first, count = block * TILE, min(TILE, len(x) - block * TILE)
        if count == TILE:
            source = np.int64(x.ctypes.data) + first * x.strides[0]
            target = np.int64(columns.ctypes.data) + block * columns.strides[0]
            for i in range(0, x.shape[1], TILE):
                transpose(source + 4 * i, x.strides[0], target + i * BYTES)
        else:
            for i in range(x.shape[1]):
                store(np.int64(columns[block, i].ctypes.data), 4, 0)
                for token in range(count):
                    columns[block, i, token] = x[first + token, i]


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
