"""The innermost loops of the matrix products. `formats.py` describes the layouts that they read."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils

from tfm.model.kernels.compiled.simd import F32, I8, I16, I32, I64, Emitter, has_float16, intrinsic
from tfm.model.kernels.formats import BF16, FLOAT16, FLOAT32, GROUP, INT8, TILE, group_bytes

WORDS = ir.VectorType(I16, 2 * TILE)
ROUNDED_GROUP_BYTES = 2 * GROUP + 4  # a group of activations as int16, then its float32 scale


def _float_tile(
    emit: Emitter, format: int, weights: Any, rows: list[Any], groups: Any
) -> list[Any]:
    """Each input, times its 16 weights, is added to the 16 outputs."""
    builder = emit.builder
    # An addition takes four cycles, so several independent sums are kept going.
    chains = 4 if len(rows) == 1 else 1
    sums = [[emit.new_sum() for _ in range(chains)] for _ in rows]
    with cgutils.for_range(builder, builder.mul(groups, I64(GROUP // 4))) as loop:
        start = emit.offset(weights, loop.index, 4 * 2 * TILE)
        emit.prefetch(start, 4 * 2 * TILE)
        for step in range(4):
            address = emit.offset(start, step, 2 * TILE)
            column = emit.load_bf16(address) if format == BF16 else emit.load_float16(address)
            for row, chain in zip(rows, sums, strict=True):
                x = emit.load(emit.offset(emit.offset(row, loop.index, 16), 4 * step), F32)
                emit.add_product(chain[step % chains], column, emit.broadcast(x))
    return [functools.reduce(builder.fadd, map(builder.load, chain)) for chain in sums]


def _float32_tile(
    emit: Emitter, format: int, columns: Any, rows: list[Any], inputs: Any
) -> list[Any]:
    """torch's layout is not packed, so the roles are swapped: `rows` are rows of the weight, and
    `columns` holds the inputs of 16 tokens, one token in each lane.
    """
    sums = [emit.new_sum() for _ in rows]
    next_tile = emit.offset(rows[0], inputs, 4 * TILE)
    with emit.loop(inputs) as index:
        emit.prefetch(emit.offset(next_tile, index, 4 * len(rows)), 1, ahead=0)
        column = emit.load(emit.offset(columns, index, 4 * TILE), F32, TILE)
        for row, total in zip(rows, sums, strict=True):
            weight = emit.load(emit.offset(row, index, 4), F32)
            emit.add_product(total, column, emit.broadcast(weight))
    return [emit.builder.load(total) for total in sums]


def _integer_tile(
    emit: Emitter, format: int, weights: Any, rows: list[Any], groups: Any
) -> list[Any]:
    """A group's products are summed as integers, then scaled by the weights' and inputs' scales."""
    builder, pairs = emit.builder, I64(GROUP // 2)
    # With several rows, the unrolled loop would run out of registers. LLVM cannot unroll it if a
    # number that it does not know, though always 0, is added to its length.
    if len(rows) > 1:
        pairs = builder.add(pairs, builder.lshr(groups, I64(48)))
    sums = [emit.new_sum() for _ in rows]
    with emit.loop(groups) as group:
        start = emit.offset(weights, group, group_bytes(format))
        emit.prefetch(start, group_bytes(format))
        levels = emit.offset(start, 2 * TILE)  # after the scales
        inputs = [emit.offset(row, group, ROUNDED_GROUP_BYTES) for row in rows]
        exact = [cgutils.alloca_once_value(builder, emit.broadcast(I32(0))) for _ in rows]

        def add_pair(pair: Any) -> None:
            column = _levels(emit, format, levels, pair)
            for total, row in zip(exact, inputs, strict=True):
                two = emit.broadcast(emit.load(emit.offset(row, pair, 4), I32))
                emit.add_pair_products(total, column, builder.bitcast(two, WORDS))

        if len(rows) > 1:
            with emit.loop(pairs) as pair:
                add_pair(pair)
        else:
            for number in range(GROUP // 2):
                add_pair(I64(number))
        scales = emit.load_bf16(start)
        for total, row, value in zip(sums, inputs, exact, strict=True):
            row_scale = emit.broadcast(emit.load(emit.offset(row, 2 * GROUP), F32))
            scaled = builder.fmul(builder.sitofp(builder.load(value), scales.type), row_scale)
            emit.add_product(total, scaled, scales)
    return [builder.load(total) for total in sums]


def _levels(emit: Emitter, format: int, levels: Any, pair: Any) -> Any:
    """The weights of one pair of inputs for the 16 outputs, as int16."""
    builder = emit.builder
    if format == INT8:
        return builder.sext(emit.load(emit.offset(levels, pair, 2 * TILE), I8, 2 * TILE), WORDS)
    # Move one nibble to the top of its word, then down again with its sign.
    words = emit.load(emit.offset(levels, builder.lshr(pair, I64(2)), 4 * TILE), I16, 2 * TILE)
    up = builder.trunc(emit.offset(I64(12), builder.and_(pair, I64(3)), -4), I16)
    top = builder.shl(words, emit.broadcast(up, 2 * TILE))
    return builder.ashr(top, emit.broadcast(I16(12), 2 * TILE))


def tile_product(format: int, rows: int) -> Callable[..., None]:
    """A function that multiplies so many rows of inputs by one tile of a packed matrix."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        weights, groups, x, x_stride, out, out_stride = arguments
        emit = Emitter(builder)
        if format == FLOAT16 and not has_float16(emit.features):
            return  # nothing is packed as float16 on such a processor
        loops = {FLOAT32: _float32_tile, BF16: _float_tile, FLOAT16: _float_tile}
        loop = loops.get(format, _integer_tile)
        inputs = [emit.offset(x, row, x_stride) for row in range(rows)]
        outputs = [emit.offset(out, row, out_stride) for row in range(rows)]
        for address in outputs:  # they lie far apart, so the processor does not foresee them
            emit.prefetch(address, 1, ahead=4 * TILE - 1)
        for total, address in zip(
            loop(emit, format, weights, inputs, groups), outputs, strict=True
        ):
            emit.store(total, address)

    @intrinsic
    def product(
        typing: Any, weights: Any, groups: Any, x: Any, x_stride: Any, out: Any, out_stride: Any
    ) -> Any:
        return types.void(*[types.int64] * 6), emit_code

    return product


@intrinsic
def dot(typing: Any, weights: Any, x: Any, groups: Any) -> Any:
    """The dot product of whole groups of float32 numbers at two addresses."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit = Emitter(builder)
        total = emit.new_sum(GROUP)
        with cgutils.for_range(builder, arguments[2]) as group:
            a, b = (emit.offset(address, group.index, 4 * GROUP) for address in arguments[:2])
            emit.prefetch(a, 4 * GROUP)
            emit.add_product(total, emit.load(a, F32, GROUP), emit.load(b, F32, GROUP))
        return emit.reduce(builder.load(total), builder.fadd)

    return types.float32(*[types.int64] * 3), emit_code
