"""Rounds weights to 8 or 4 bits, in the layout of `formats.py`."""

import numba
import numpy as np

from tfm.model.kernels.compiled.caching import compiled, inner, parallel
from tfm.model.kernels.compiled.simd import bits_from_float, float_from_bits, shorts_at
from tfm.model.kernels.formats import GROUP, TILE

# The levels to try for a group's largest weight. Past the end of the range it is clipped, which
# buys the other 31 weights finer steps. With 8 bits the steps are fine enough already.
INT4_LEVELS = (-8.0, -8.8, -8.4, -7.6, -7.2, -6.8)


@parallel
def round_tiles(weights: np.ndarray, bits: int, packed: np.ndarray) -> None:
    """(whole tiles of outputs, whole groups of inputs) → (tiles, groups, bytes of a group)"""
    for tile in numba.prange(len(packed)):
        _round_tile(weights, np.int64(tile), bits, packed)


@compiled
def _round_tile(weights: np.ndarray, tile: int, bits: int, packed: np.ndarray) -> None:
    levels, top = np.empty(GROUP, np.int32), np.float32(2 ** (bits - 1))
    for group in range(packed.shape[1]):
        record = packed[tile, group]
        words = shorts_at(np.int64(record.ctypes.data))
        for output in range(TILE):
            values = weights[tile * TILE + output, group * GROUP : (group + 1) * GROUP]
            scale_bits = _best_scale(values, bits) + 0x8000 >> 16  # to the nearest bf16
            words[output] = scale_bits
            scale = float_from_bits(scale_bits << 16)
            inverse = np.float32(1) / scale if scale else np.float32(0)
            for i in range(GROUP):
                levels[i] = _level(values[i] * inverse, top)
            if bits == 8:
                for i in range(GROUP):
                    record[2 * TILE + 2 * (TILE * (i // 2) + output) + i % 2] = levels[i]
                continue
            for word in range(GROUP // 4):
                first, nibbles = 8 * (word // 2) + word % 2, 0
                for nibble in range(4):
                    nibbles |= (levels[first + 2 * nibble] & 15) << 4 * nibble
                words[TILE + 2 * (TILE * (word // 2) + output) + word % 2] = nibbles


@inner
def _best_scale(values: np.ndarray, bits: int) -> int:
    """The float32 bits of the scale that leaves the least squared error."""
    largest = np.float32(0)
    for value in values:
        largest = value if abs(value) > abs(largest) else largest
    if bits == 8 or abs(largest) < 1e-30:
        return bits_from_float(largest / np.float32(-127))
    best_fit, best_scale = np.float32(-1), np.float32(0)
    for level_of_largest in INT4_LEVELS:
        inverse = np.float32(level_of_largest) / largest
        along, squares = np.float32(0), np.float32(0)
        for i in range(len(values)):
            level = _level(values[i] * inverse, np.float32(8))
            along += level * values[i]
            squares += level * level
        if along * along / squares > best_fit:  # least squares, for these levels
            best_fit, best_scale = along * along / squares, along / squares
    return bits_from_float(best_scale)


@inner
def _level(x: np.float32, top: np.float32) -> np.float32:
    return min(max(np.rint(x), -top), top - np.float32(1))
