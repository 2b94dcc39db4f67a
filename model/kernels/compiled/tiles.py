"""The innermost loops of the matrix products. `formats.py` describes the layouts that they read.

Each multiplies a few tiles by a few rows of inputs, and keeps every running sum in a register.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils

from tfm.model.kernels.compiled.simd import F32, I8, I16, I32, I64, Emitter, has_float16, intrinsic
from tfm.model.kernels.formats import BF16, FLOAT16, FLOAT32, GROUP, INT4, INT8, TILE, group_bytes

WORDS = ir.VectorType(I16, 2 * TILE)
PAIRS = GROUP // 2
ROUNDED_GROUP_BYTES = 2 * GROUP + 4  # a group of inputs as int16, then its float32 scale
# From one group of inputs to the next, for each format
GROUP_BYTES = (4 * GROUP, *(group_bytes(format) for format in (BF16, FLOAT16, INT8, INT4)))
CHAINS = 4  # an addition takes four cycles, so a lone sum gets so many accumulators

Addresses = list[Any]
Sums = list[list[Any]]  # for each row and each tile, a vector of 16 outputs


def _16_bit_tiles(
    emit: Emitter, format: int, tiles: Addresses, rows: Addresses, groups: Any
) -> Sums:
    """Each input, times its 16 weights, is added to the 16 outputs."""
    builder = emit.builder
    chains = [_new_sums(emit, F32, tiles, rows) for _ in range(CHAINS if len(rows) == 1 else 1)]
    with emit.loop(builder.mul(groups, I64(GROUP // CHAINS))) as index:
        _prefetch(emit, tiles, index, CHAINS * 2 * TILE)
        for pair in range(CHAINS // 2):
            number = emit.offset(I64(pair), index, CHAINS // 2)
            pairs = [weight_pair(emit, format, tile, number) for tile in tiles]
            for step, columns in enumerate(zip(*pairs, strict=True), start=2 * pair):
                at = emit.offset(I64(step), index, CHAINS)
                _add_products(emit, chains[step % len(chains)], list(columns), rows, at)
    return _total(builder, chains, builder.fadd)


def _float32_tiles(
    emit: Emitter, format: int, tiles: Addresses, rows: Addresses, inputs: Any
) -> Sums:
    """torch's layout is not packed, so the roles are swapped: `rows` are rows of the weight, and
    a tile holds the inputs of 16 tokens, one token in each lane.
    """
    sums = _new_sums(emit, F32, tiles, rows)
    later_rows = emit.offset(rows[0], inputs, 4 * TILE)
    with emit.loop(inputs) as index:
        emit.prefetch(emit.offset(later_rows, index, 4 * len(rows)), 1, ahead=0)
        columns = [emit.load(emit.offset(tile, index, 4 * TILE), F32, TILE) for tile in tiles]
        _add_products(emit, sums, columns, rows, index)
    return _total(emit.builder, [sums], emit.builder.fadd)


def _integer_tiles(
    emit: Emitter, format: int, tiles: Addresses, rows: Addresses, groups: Any
) -> Sums:
    """A group's products are summed as integers, then scaled by the weights' and inputs' scales."""
    builder = emit.builder
    sums = _new_sums(emit, F32, tiles, rows)
    with emit.loop(groups) as group:
        _prefetch(emit, tiles, group, group_bytes(format))
        starts = [emit.offset(tile, group, group_bytes(format)) for tile in tiles]
        inputs = [emit.offset(row, group, ROUNDED_GROUP_BYTES) for row in rows]
        chains = [_new_sums(emit, I32, tiles, rows) for _ in range(CHAINS if len(rows) == 1 else 1)]

        def add_pair(exact: Sums, pair: Any) -> None:
            columns = [_levels(emit, format, start, pair) for start in starts]
            for totals, row in zip(exact, inputs, strict=True):
                two = emit.broadcast(emit.load(emit.offset(row, pair, 4), I32))
                for total, column in zip(totals, columns, strict=True):
                    emit.add_pair_products(total, column, builder.bitcast(two, WORDS))

        if len(rows) == 1:
            for pair in range(PAIRS):
                add_pair(chains[pair % len(chains)], I64(pair))
        else:
            # The unrolled loop would run out of registers. LLVM cannot unroll it if a number that
            # it does not know, though always 0, is added to its length.
            with emit.loop(builder.add(I64(PAIRS), builder.lshr(groups, I64(48)))) as pair:
                add_pair(chains[0], pair)
        scales = [emit.load_bf16(start) for start in starts]
        products = _total(builder, chains, builder.add)
        for totals, exact, row in zip(sums, products, inputs, strict=True):
            row_scale = emit.broadcast(emit.load(emit.offset(row, 2 * GROUP), F32))
            for total, value, scale in zip(totals, exact, scales, strict=True):
                scaled = builder.fmul(builder.sitofp(value, scale.type), row_scale)
                emit.add_product(total, scaled, scale)
    return _total(builder, [sums], builder.fadd)


def weight_pair(emit: Emitter, format: int, group: Any, pair: Any) -> list[Any]:
    """The weights of two inputs for the 16 outputs, in float32. FLOAT32 comes transposed."""
    builder, floats = emit.builder, ir.VectorType(F32, TILE)
    if format == FLOAT32:
        at = emit.offset(group, pair, 8 * TILE)
        return [emit.load(emit.offset(at, second, 4 * TILE), F32, TILE) for second in (0, 1)]
    at = emit.offset(group, pair, 4 * TILE)
    if format == FLOAT16:
        return [emit.load_float16(emit.offset(at, second, 2 * TILE)) for second in (0, 1)]
    if format == BF16:
        return [builder.bitcast(x, floats) for x in emit.halves(emit.load(at, I16, 2 * TILE))]
    scales = builder.fmul(emit.load_bf16(group), emit.broadcast(F32(2.0**-16)))
    levels = emit.halves(_levels(emit, format, group, pair))
    return [builder.fmul(builder.sitofp(level, floats), scales) for level in levels]


def _levels(emit: Emitter, format: int, group: Any, pair: Any) -> Any:
    """The weights of one pair of inputs for the 16 outputs, as int16."""
    builder, levels = emit.builder, emit.offset(group, 2 * TILE)  # after the scales
    if format == INT8:
        return builder.sext(emit.load(emit.offset(levels, pair, 2 * TILE), I8, 2 * TILE), WORDS)
    # Move one nibble to the top of its word, then down again with its sign.
    words = emit.load(emit.offset(levels, builder.lshr(pair, I64(2)), 4 * TILE), I16, 2 * TILE)
    up = builder.trunc(emit.offset(I64(12), builder.and_(pair, I64(3)), -4), I16)
    top = builder.shl(words, emit.broadcast(up, 2 * TILE))
    return builder.ashr(top, emit.broadcast(I16(12), 2 * TILE))


def _new_sums(emit: Emitter, kind: Any, tiles: Addresses, rows: Addresses) -> Sums:
    zeros = emit.broadcast(kind(0))
    return [[cgutils.alloca_once_value(emit.builder, zeros) for _ in tiles] for _ in rows]


def _add_products(emit: Emitter, sums: Sums, columns: list[Any], rows: Addresses, at: Any) -> None:
    for totals, row in zip(sums, rows, strict=True):
        x = emit.broadcast(emit.load(emit.offset(row, at, 4), F32))
        for total, column in zip(totals, columns, strict=True):
            emit.add_product(total, column, x)


def _total(builder: Any, chains: list[Sums], add: Any) -> Sums:
    return [
        [functools.reduce(add, map(builder.load, parts)) for parts in zip(*row, strict=True)]
        for row in zip(*chains, strict=True)
    ]


def _prefetch(emit: Emitter, tiles: Addresses, index: Any, size: int) -> None:
    """For a loop that reads `size` bytes of each tile in a step. Memory is fastest as one stream,
    so several tiles fetch the tiles after them, in order.
    """
    if len(tiles) == 1:
        emit.prefetch(emit.offset(tiles[0], index, size), size)
    else:
        end = emit.offset(tiles[-1], emit.builder.sub(tiles[1], tiles[0]))
        emit.prefetch(emit.offset(end, index, size * len(tiles)), size * len(tiles), ahead=0)


def tile_product(format: int, tiles: int, rows: int) -> Callable[..., None]:
    """A function that multiplies so many tiles by so many rows of inputs.

    It takes the weights, the inputs and the outputs, each as an address and a stride in bytes.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit = Emitter(builder)
        if format == FLOAT16 and not has_float16(emit.features):
            return  # nothing is packed as float16 on such a processor
        places = [cgutils.unpack_tuple(builder, place) for place in arguments[:3]]
        weights, inputs, outputs = (
            [emit.offset(start, number, stride) for number in range(count)]
            for (start, stride), count in zip(places, (tiles, rows, rows), strict=True)
        )
        for address in outputs:  # they lie far apart, so the processor does not foresee them
            emit.prefetch(address, 4 * TILE * tiles, ahead=4 * TILE - 1)
        loops = {FLOAT32: _float32_tiles, BF16: _16_bit_tiles, FLOAT16: _16_bit_tiles}
        sums = loops.get(format, _integer_tiles)(emit, format, weights, inputs, arguments[3])
        for totals, address in zip(sums, outputs, strict=True):
            for tile, total in enumerate(totals):
                emit.store(total, emit.offset(address, tile, 4 * TILE))

    @intrinsic
    def product(typing: Any, weights: Any, x: Any, out: Any, length: Any) -> Any:
        place = types.UniTuple(types.int64, 2)
        return types.void(place, place, place, types.int64), emit_code

    return product
