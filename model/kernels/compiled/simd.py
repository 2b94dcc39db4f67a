"""The innermost loops of the matrix products, written as LLVM vector code.

LLVM turns the same code into AVX2, AVX-512 or NEON. Left to vectorise plain loops by itself, it
reached a third of this speed on some processors. `packed.py` describes the layouts that are read.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from llvmlite.binding import llvm_version_info  # type: ignore[import-untyped]
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target

from tfm.model.kernels.formats import BF16, FLOAT16, GROUP, INT8, TILE, group_bytes

I8, I16, I32, I64, F32 = (
    ir.IntType(8),
    ir.IntType(16),
    ir.IntType(32),
    ir.IntType(64),
    ir.FloatType(),
)
intrinsic: Any = extending.intrinsic  # callers leave out its first argument, the typing context
WORDS = ir.VectorType(I16, 2 * TILE)
PREFETCH = 2048  # bytes ahead of the weights being read; it added 3 to 12% in a trial
ROUNDED_GROUP_BYTES = 2 * GROUP + 4  # a group of activations as int16, then its float32 scale


class Emitter:
    """Writes vector instructions. An address is a plain integer."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self.features = cpu_features()

    def offset(self, address: Any, count: Any, size: Any = 1) -> Any:
        count, size = (I64(x) if isinstance(x, int) else x for x in (count, size))
        return self.builder.add(address, self.builder.mul(count, size))

    def load(self, address: Any, kind: Any, lanes: int = 0) -> Any:
        kind = ir.VectorType(kind, lanes) if lanes else kind
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def broadcast(self, value: Any, lanes: int = TILE) -> Any:
        empty = ir.VectorType(value.type, lanes)(ir.Undefined)
        return self.pick(self.builder.insert_element(empty, value, I32(0)), [0] * lanes)

    def pick(self, vector: Any, lanes: Any, second: Any = None) -> Any:
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(vector, second or vector, order)

    def call(self, name: str, result: Any, *values: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, kind, name), values
        )

    def prefetch(self, address: Any, size: int) -> None:
        for line in range(0, size, 64):
            pointer = self.builder.inttoptr(self.offset(address, PREFETCH + line), I8.as_pointer())
            self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    @contextlib.contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range(
            self.builder, I64(count) if isinstance(count, int) else count
        ) as loop:
            yield loop.index

    def reduce(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine a vector's halves until one number is left."""
        while (half := vector.type.count // 2) >= 1:
            vector = combine(
                self.pick(vector, range(half)), self.pick(vector, range(half, 2 * half))
            )
        return self.builder.extract_element(vector, I32(0))

    def new_sum(self, lanes: int = TILE) -> Any:
        return cgutils.alloca_once_value(self.builder, ir.VectorType(F32, lanes)([0.0] * lanes))

    def add_product(self, total: Any, a: Any, b: Any) -> None:
        name = f"llvm.fmuladd.v{a.type.count}f32"
        self.builder.store(self.call(name, a.type, a, b, self.builder.load(total)), total)

    def load_bf16(self, address: Any) -> Any:
        """bf16 is the upper half of a float32."""
        words = self.builder.zext(self.load(address, I16, TILE), ir.VectorType(I32, TILE))
        return self.builder.bitcast(
            self.builder.shl(words, self.broadcast(I32(16))), ir.VectorType(F32, TILE)
        )

    def load_float16(self, address: Any) -> Any:
        halves = self.load(address, ir.HalfType(), TILE)
        return self.builder.fpext(halves, ir.VectorType(F32, TILE))

    def add_pair_products(self, total: Any, a: Any, b: Any) -> None:
        before = self.builder.load(total)
        if "+avx512vnni" in self.features:  # one instruction, whose operands LLVM 22 retyped
            if llvm_version_info < (22,):
                a, b = (self.builder.bitcast(x, before.type) for x in (a, b))
            after = self.call("llvm.x86.avx512.vpdpwssd.512", before.type, before, a, b)
        else:
            after = self.builder.add(before, self._pair_products(a, b))
        self.builder.store(after, total)

    def _pair_products(self, a: Any, b: Any) -> Any:
        """a[0]·b[0] + a[1]·b[1], a[2]·b[2] + a[3]·b[3], …: int16 in, int32 out."""
        if "+avx512bw" in self.features:
            return self.call("llvm.x86.avx512.pmaddw.d.512", ir.VectorType(I32, TILE), a, b)
        if "+avx2" in self.features:
            low, high = (
                self.call(
                    "llvm.x86.avx2.pmadd.wd",
                    ir.VectorType(I32, 8),
                    self.pick(a, half),
                    self.pick(b, half),
                )
                for half in (range(16), range(16, 32))
            )
            return self.pick(low, range(TILE), high)
        wide = ir.VectorType(I32, 2 * TILE)
        products = self.builder.mul(self.builder.sext(a, wide), self.builder.sext(b, wide))
        even, odd = (self.pick(products, range(first, 2 * TILE, 2)) for first in (0, 1))
        return self.builder.add(even, odd)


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
    totals = []
    for first, *others in sums:
        total = builder.load(first)
        for other in others:
            total = builder.fadd(total, builder.load(other))
        totals.append(total)
    return totals


def _integer_tile(
    emit: Emitter, format: int, weights: Any, rows: list[Any], groups: Any
) -> list[Any]:
    """A group's products are summed as integers, then scaled by the weights' and inputs' scales."""
    builder, steps = emit.builder, I64(GROUP // 8)
    # With several rows, the unrolled loop would run out of registers. A zero that LLVM cannot
    # foresee keeps it from unrolling.
    if len(rows) > 1:
        steps = builder.add(steps, builder.lshr(groups, I64(48)))
    sums = [emit.new_sum() for _ in rows]
    with cgutils.for_range(builder, groups) as group:
        start = emit.offset(weights, group.index, group_bytes(format))
        emit.prefetch(start, group_bytes(format))
        levels = emit.offset(start, 2 * TILE)  # after the scales
        inputs = [emit.offset(row, group.index, ROUNDED_GROUP_BYTES) for row in rows]
        exact = [cgutils.alloca_once_value(builder, emit.broadcast(I32(0))) for _ in rows]
        with cgutils.for_range(builder, steps) as step:  # eight inputs at a time
            for pair in range(4):
                column = _levels(emit, format, levels, step.index, pair)
                for total, row in zip(exact, inputs, strict=True):
                    two = emit.load(emit.offset(emit.offset(row, step.index, 16), 4 * pair), I32)
                    emit.add_pair_products(
                        total, column, builder.bitcast(emit.broadcast(two), WORDS)
                    )
        scales = emit.load_bf16(start)
        for total, row, value in zip(sums, inputs, exact, strict=True):
            scale = builder.fmul(
                scales, emit.broadcast(emit.load(emit.offset(row, 2 * GROUP), F32))
            )
            emit.add_product(total, builder.sitofp(builder.load(value), scales.type), scale)
    return [builder.load(total) for total in sums]


def _levels(emit: Emitter, format: int, levels: Any, step: Any, pair: int) -> Any:
    """The weights of one pair of inputs for the 16 outputs, as int16."""
    builder = emit.builder
    if format == INT8:
        address = emit.offset(emit.offset(levels, step, 8 * TILE), pair, 2 * TILE)
        return builder.sext(emit.load(address, I8, 2 * TILE), WORDS)
    # Move one nibble to the top of its word, then down again with its sign.
    words = emit.load(emit.offset(levels, step, 4 * TILE), I16, 2 * TILE)
    top = builder.shl(words, emit.broadcast(I16(12 - 4 * pair), 2 * TILE))
    return builder.ashr(top, emit.broadcast(I16(12), 2 * TILE))


def tile_product(format: int, rows: int) -> Callable[..., None]:
    """A function that multiplies so many rows of inputs by one tile of a packed matrix."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        weights, groups, x, x_stride, out, out_stride = arguments
        emit = Emitter(builder)
        if format == FLOAT16 and not has_float16(emit.features):
            return  # nothing is packed as float16 on such a processor
        loop = _float_tile if format in (BF16, FLOAT16) else _integer_tile
        inputs = [emit.offset(x, row, x_stride) for row in range(rows)]
        for row, total in enumerate(loop(emit, format, weights, inputs, groups)):
            emit.store(total, emit.offset(out, row, out_stride))

    @intrinsic
    def product(
        typing: Any, weights: Any, groups: Any, x: Any, x_stride: Any, out: Any, out_stride: Any
    ) -> Any:
        return types.void(*[types.int64] * 6), emit_code

    return product


def cpu_features() -> list[str]:
    return cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def rows_at_once() -> int:
    """As many running sums as the registers hold."""
    return 8 if "+avx512f" in cpu_features() else 4


def has_float16(features: list[str]) -> bool:
    return "+f16c" in features or not any("sse" in feature for feature in features)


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


def pointer_to(kind: Any) -> Callable[[Any], Any]:
    """A function from an address to a pointer that compiled code can index."""

    @intrinsic
    def pointer(typing: Any, address: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(types.int64), emit_code

    return pointer


floats_at, shorts_at = pointer_to(types.float32), pointer_to(types.int16)
bytes_at, longs_at = pointer_to(types.uint8), pointer_to(types.int64)


@intrinsic
def float_from_bits(typing: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, signature, x: builder.bitcast(
        x[0], F32
    )


@intrinsic
def bits_from_float(typing: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda context, builder, signature, x: builder.bitcast(
        x[0], I32
    )
