"""Products with float32 and packed matrices. They equal nn.Linear.

A matrix is described by five integers: format, address, inputs, outputs, and the bias's address.
"""

from typing import Any

import numba
import numpy as np

from tfm.model.kernels.compiled import amx
from tfm.model.kernels.compiled.caching import compiled, inner, parallel
from tfm.model.kernels.compiled.simd import (
    PREFETCH,
    Place,
    float_from_bits,
    floats_at,
    has_amx,
    has_avx512,
    shorts_at,
)
from tfm.model.kernels.compiled.team import aligned, join, new_team, scratch_of, share
from tfm.model.kernels.compiled.tiles import GROUP_BYTES, ROUNDED_GROUP_BYTES, tile_product
from tfm.model.kernels.compiled.vectors import (
    BYTES,
    filled,
    lane_sum,
    load,
    prefetch,
    read_float16,
    store,
    store_int16,
    transpose,
)
from tfm.model.kernels.formats import (
    BF16,
    FLOAT16,
    FLOAT32,
    GROUP,
    INT4,
    INT8,
    LINE,
    TILE,
    round_up,
)

# Register blocking: one pass multiplies as many tiles and rows as the registers hold sums for.
# An integer product needs two registers for each sum.
TILES, FLOAT_ROWS, INTEGER_ROWS, FEWER_ROWS = (2, 8, 6, 4) if has_avx512() else (1, 6, 6, 4)
STRIP = TILES * TILE  # the outputs of one pass
ROW_BLOCK = 64 if has_avx512() else 48  # rows of inputs that stay in the cache while the tiles pass
TOKENS_IN_LANES = 3  # from so many rows, a float32 product gives each token a lane of a vector
HAS_AMX = has_amx()
# From so many rows AMX is the faster, for FLOAT32, BF16, FLOAT16, INT8 and INT4.
AMX_ROWS = (32, 12, 24, 32, 32)
SCRATCH_BYTES = amx.SCRATCH_BYTES if HAS_AMX else (TILES + 1) * TILE * BYTES

padded = inner(round_up)


def _multiplier(format: int) -> Any:
    """A function that multiplies up to TILES tiles by any number of rows, in few passes."""
    most = INTEGER_ROWS if format >= INT8 else FLOAT_ROWS
    many, fewer, one = (tile_product(format, 1, rows) for rows in (most, FEWER_ROWS, 1))
    wide_many, wide_fewer = (tile_product(format, TILES, rows) for rows in (most, FEWER_ROWS))

    def multiply_tiles(
        tiles: Place, count: int, length: int, x: Place, rows: int, out: Place
    ) -> None:
        row = 0
        while row < rows:
            inputs, outputs = (x[0] + row * x[1], x[1]), (out[0] + row * out[1], out[1])
            left = rows - row
            # Eight rows go as 4 + 4, not as 6 + 1 + 1.
            is_many = left >= most and (left != 2 * FEWER_ROWS or left == most)
            if TILES > 1 and count == TILES and left >= FEWER_ROWS:
                if is_many:
                    wide_many(tiles, inputs, outputs, length)
                else:
                    wide_fewer(tiles, inputs, outputs, length)
            else:
                for number in range(count):
                    tile = (tiles[0] + number * tiles[1], tiles[1])
                    at = (tile, inputs, (outputs[0] + number * BYTES, out[1]), length)
                    if is_many:
                        many(*at)
                    elif left >= FEWER_ROWS:
                        fewer(*at)
                    else:
                        one(*at)
            row += most if is_many else FEWER_ROWS if left >= FEWER_ROWS else 1

    multiply_tiles.__qualname__ += f"_{format}"  # numba names the machine code after it
    return inner(multiply_tiles)


_float32, _bf16, _float16, _int8, _int4 = map(_multiplier, (FLOAT32, BF16, FLOAT16, INT8, INT4))


def multiply_once(matrix: tuple[int, ...], x: np.ndarray, out: np.ndarray, threads: int) -> None:
    team, spare = new_team(threads, SCRATCH_BYTES), spare_memory(*x.shape)
    _multiply_together(np.array([matrix], np.int64), x, out, spare, team)


def spare_memory(rows: int, inputs: int) -> np.ndarray:
    """Where `multiply` puts its inputs as integers or split, and as columns."""
    return np.empty((2, 4 * round_up(rows, TILE) * round_up(inputs, GROUP) + LINE), np.uint8)


@parallel
def _multiply_together(
    matrices: np.ndarray, x: np.ndarray, out: np.ndarray, spare: np.ndarray, team: np.ndarray
) -> None:
    for thread in numba.prange(len(team) - 1):
        worker = join(team, np.int64(thread))
        multiply(matrices, place_of(x), len(x), place_of(out), spare, worker)


@inner
def place_of(rows: np.ndarray) -> tuple[np.int64, int]:
    return np.int64(rows.ctypes.data), 4 * rows.shape[1]


@inner
def multiply(
    matrices: np.ndarray, x: Place, rows: int, out: Place, spare: np.ndarray, worker: int
) -> None:
    """out = x · matrixᵀ + bias, for matrices that share one input, such as Q, K and V.

    Their outputs lie side by side, each padded to whole tiles. The rows of `x` are padded with
    zeros to whole groups. Every thread of the team calls this.
    """
    inputs, strips, has_integers, has_float32 = matrices[0, 2], 0, False, False
    for number in range(len(matrices)):
        strips += (matrices[number, 3] + STRIP - 1) // STRIP
        has_integers |= matrices[number, 0] >= INT8
        has_float32 |= matrices[number, 0] == FLOAT32
    if HAS_AMX:  # noqa: SIM102 - alone, it lets numba leave the branch out
        if _suit_amx(matrices, rows):
            _multiply_by_amx(matrices, strips, x, rows, out, aligned(spare[0]), worker)
            return
    width = padded(inputs, GROUP)
    rounded = (aligned(spare[0]), width // GROUP * ROUNDED_GROUP_BYTES)
    columns = (aligned(spare[1]), width * BYTES)
    if has_integers:
        _round_rows(x, rows, width, rounded, worker)
    if has_float32 and rows >= TOKENS_IN_LANES:
        _make_columns(x, rows, width, columns, worker)

    blocks, scratch = (rows + ROW_BLOCK - 1) // ROW_BLOCK, scratch_of(worker)
    for item in share(worker, blocks * strips):
        row = item // strips * ROW_BLOCK
        number, output, column = _find_strip(matrices, item % strips)
        format, address, bias = matrices[number, 0], matrices[number, 1], matrices[number, 4]
        count, outputs = min(ROW_BLOCK, rows - row), min(STRIP, matrices[number, 3] - output)
        source = rounded if format >= INT8 else x
        source = (source[0] + row * source[1], source[1])
        target = (out[0] + 4 * column + row * out[1], out[1])
        if format != FLOAT32:
            groups, tiles = width // GROUP, (outputs + TILE - 1) // TILE
            stride = groups * GROUP_BYTES[format]
            at = ((address + output // TILE * stride, stride), tiles, groups, source, count, target)
            _multiply_packed(format, at)
        elif rows >= TOKENS_IN_LANES:
            tokens = (columns[0] + row // TILE * columns[1], columns[1])
            weights = address + 4 * inputs * output
            _multiply_columns(weights, inputs, outputs, tokens, count, target, scratch)
        else:
            _multiply_by_dots(address + 4 * inputs * output, inputs, outputs, x, rows, target)
        if bias:
            _add_bias(bias + 4 * output, outputs, count, target)


@inner
def _find_strip(matrices: np.ndarray, strip: int) -> tuple[int, int, int]:
    """A strip's matrix, and its first output: in that matrix, and among those of all."""
    number, output, before = 0, strip * STRIP, 0
    while output >= matrices[number, 3]:
        output -= padded(matrices[number, 3], STRIP)
        before += padded(matrices[number, 3], TILE)
        number += 1
    return number, output, before + output


@inner
def _suit_amx(matrices: np.ndarray, rows: int) -> bool:
    """float32 is not padded, so it must have whole tiles and groups."""
    for number in range(len(matrices)):
        format, inputs, outputs = matrices[number, 0], matrices[number, 2], matrices[number, 3]
        if rows < AMX_ROWS[format] or (format == FLOAT32 and (inputs % GROUP or outputs % TILE)):
            return False
    return True


@inner
def _multiply_by_amx(
    matrices: np.ndarray, strips: int, x: Place, rows: int, out: Place, split: int, worker: int
) -> None:
    """The inputs are taken a stretch at a time, so that they stay in the cache."""
    groups = (matrices[0, 2] + GROUP - 1) // GROUP
    amx.split_rows(x, rows, groups, split, worker)
    stretches = (groups + amx.MOST_GROUPS - 1) // amx.MOST_GROUPS
    blocks, stride = (rows + amx.ROW_BLOCK - 1) // amx.ROW_BLOCK, groups * amx.PARTS
    for stretch in range(stretches):
        first, end = stretch * groups // stretches, (stretch + 1) * groups // stretches
        for item in share(worker, blocks * strips):
            row = item // strips * amx.ROW_BLOCK
            number, output, column = _find_strip(matrices, item % strips)
            format, address, bias = matrices[number, 0], matrices[number, 1], matrices[number, 4]
            count, outputs = (
                min(amx.ROW_BLOCK, rows - row),
                min(STRIP, matrices[number, 3] - output),
            )
            size, run = GROUP_BYTES[format], output if format == FLOAT32 else output // TILE
            weights = (address + (run * groups + first) * size, groups * size)
            source = (split + row // TILE * stride + first * amx.PARTS, stride)
            target = (out[0] + 4 * column + row * out[1], out[1])
            tiles, scratch = (outputs + TILE - 1) // TILE, scratch_of(worker)
            amx.multiply_strip(
                format, weights, tiles, end - first, source, count, target, first > 0, scratch
            )
            if bias and end == groups:
                _add_bias(bias + 4 * output, outputs, count, target)


@numba.njit(inline="always")  # every level of calls compiles the loops below it once more
def _multiply_packed(format: int, at: Any) -> None:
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
    weights: int, inputs: int, outputs: int, columns: Place, rows: int, out: Place, scratch: int
) -> None:
    """A float32 matrix. The sums come with a token in each lane, and are then transposed."""
    by_output, by_token = (scratch, TILES * BYTES), scratch + TILES * TILE * BYTES
    for output in range(0, outputs, TILE):
        own, count = (weights + 4 * inputs * output, 4 * inputs), min(TILE, outputs - output)
        for start in range(0, rows, STRIP):
            tokens = (columns[0] + start // TILE * columns[1], columns[1])
            tiles = min(TILES, (rows - start + TILE - 1) // TILE)
            _float32(tokens, tiles, inputs, own, count, by_output)
            for tile in range(tiles):
                transpose(scratch + tile * BYTES, by_output[1], by_token)
                first = start + tile * TILE
                for token in range(min(TILE, rows - first)):
                    at = out[0] + (first + token) * out[1] + 4 * output
                    store(at, 4, load(by_token + token * BYTES, 4))


@inner
def _multiply_by_dots(
    weights: int, inputs: int, outputs: int, x: Place, rows: int, out: Place
) -> None:
    """A float32 matrix, for so few tokens that reading the weights takes all the time."""
    whole = inputs // GROUP * GROUP
    for output in range(outputs):
        own = weights + 4 * inputs * output
        for row in range(rows):
            values, low, high = x[0] + row * x[1], filled(0), filled(0)
            for at in range(0, 4 * whole, 2 * BYTES):
                prefetch(own + at + PREFETCH)
                prefetch(own + at + PREFETCH + BYTES)
                low += load(own + at, 4) * load(values + at, 4)
                high += load(own + at + BYTES, 4) * load(values + at + BYTES, 4)
            total = lane_sum(low + high)
            for i in range(whole, inputs):
                total += floats_at(own)[i] * floats_at(values)[i]
            floats_at(out[0] + row * out[1])[output] = total


@inner
def _add_bias(bias: int, outputs: int, rows: int, out: Place) -> None:
    whole = outputs // TILE * TILE
    for row in range(rows):
        sums = out[0] + row * out[1]
        for at in range(0, 4 * whole, BYTES):
            store(sums + at, 4, load(sums + at, 4) + load(bias + at, 4))
        for output in range(whole, outputs):
            floats_at(sums)[output] += floats_at(bias)[output]


@inner
def _round_rows(x: Place, rows: int, width: int, out: Place, worker: int) -> None:
    """Integer products get int16 inputs, since in 8 bits a few huge values would drown the rest.

    One scale for a whole row would save a multiplication, but leaves more noise in the logits.
    """
    for row in share(worker, rows):
        for group in range(width // GROUP):
            source = x[0] + row * x[1] + group * 4 * GROUP
            target = out[0] + row * out[1] + group * ROUNDED_GROUP_BYTES
            low, high = load(source, 4), load(source + BYTES, 4)
            length = np.sqrt(lane_sum(low * low + high * high) + np.float32(1e-30))
            inverse = np.float32(32_000) / length  # no value is larger than its group's length
            store_int16(target, low * inverse)
            store_int16(target + 2 * TILE, high * inverse)
            floats_at(target + 2 * GROUP)[0] = length * np.float32(1 / 32_000)


@inner
def _make_columns(x: Place, rows: int, width: int, out: Place, worker: int) -> None:
    """For every 16 tokens, a vector for each input."""
    parts = width // TILE
    for item in share(worker, (rows + TILE - 1) // TILE * parts):
        block, first = item // parts, item % parts * TILE
        source, target = x[0] + block * TILE * x[1], out[0] + block * out[1] + first * BYTES
        count = rows - block * TILE
        if count >= TILE:
            transpose(source + 4 * first, x[1], target)
            continue
        for i in range(TILE):
            store(target + i * BYTES, 4, 0)
            for token in range(count):
                floats_at(target + i * BYTES)[token] = floats_at(source + token * x[1])[first + i]


@compiled
def look_up(format: int, tiles: np.ndarray, size: int, ids: np.ndarray, out: np.ndarray) -> None:
    """The float32 rows of a token table, which is never int4. Equals nn.Embedding."""
    address = np.int64(out.ctypes.data)
    for id in ids:
        if not 0 <= id < size:
            raise IndexError("A token's id is outside the vocabulary.")
        tile, lane = divmod(id, TILE)
        for group in range(tiles.shape[1]):
            start, row = np.int64(tiles[tile, group].ctypes.data), floats_at(address)
            for i in range(GROUP):
                if format == INT8:
                    level = np.int8(tiles[tile, group, 2 * (TILE * (1 + i // 2) + lane) + i % 2])
                    row[i] = float_from_bits(np.int32(shorts_at(start)[lane]) << 16) * level
                elif format == BF16:
                    word = shorts_at(start)[2 * (TILE * (i // 2) + lane) + i % 2]
                    row[i] = float_from_bits(np.int32(word) << 16)
                else:
                    row[i] = read_float16(start + 2 * (TILE * i + lane))
            address += 4 * GROUP
