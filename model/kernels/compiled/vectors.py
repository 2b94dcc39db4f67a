"""A vector of 16 float32 numbers, on which compiled code can do arithmetic as on one number.

An address is a plain integer. `size` is the bytes of one number there: 4, or 2 for bf16.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, types
from numba.core import cgutils

from tfm.model.kernels.compiled.simd import (
    F32,
    I16,
    I32,
    I64,
    Emitter,
    has_avx512,
    has_float16,
    intrinsic,
)
from tfm.model.kernels.formats import TILE

LANES = TILE
BYTES = 4 * LANES
FLOATS, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class Vector(types.Type):
    pass


VECTOR = Vector("Vector")
extending.register_model(Vector)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, FLOATS)
)


def instructions(result: Any, *kinds: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function for compiled code from one that takes an Emitter and writes its instructions.

    A single number is accepted where `kinds` has a VECTOR, and is copied to every lane.
    """

    def decorate(write: Callable[..., Any]) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            emit, values = Emitter(builder), []
            unpacked = cgutils.unpack_tuple(builder, arguments[0], len(kinds))
            for value, given, kind in zip(unpacked, signature.args[0], kinds, strict=True):
                if kind is VECTOR and given is not VECTOR:
                    values.append(
                        emit.broadcast(context.cast(builder, value, given, types.float32))
                    )
                else:
                    values.append(context.cast(builder, value, given, kind))
            return write(emit, *values)

        @intrinsic
        def function(typing: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), emit_code

        return function

    return decorate


def _define_operator(instruction: str, *operators: Any) -> None:
    @instructions(VECTOR, VECTOR, VECTOR)
    def apply(emit: Emitter, a: Any, b: Any) -> Any:
        return getattr(emit.builder, instruction)(a, b, flags=["contract"])

    def choose(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None

    for function in operators:
        extending.overload(function, strict=False)(choose)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul)
_define_operator("fdiv", operator.truediv)


@instructions(VECTOR, VECTOR)
def filled(emit: Emitter, value: Any) -> Any:
    return value


@instructions(VECTOR, VECTOR)
def counting_from(emit: Emitter, first: Any) -> Any:
    return emit.builder.fadd(first, FLOATS([float(lane) for lane in range(LANES)]))


@instructions(VECTOR, types.int64, types.int64)
def load(emit: Emitter, address: Any, size: Any) -> Any:
    loaded = emit.new_sum()
    with emit.builder.if_else(emit.builder.icmp_signed("==", size, I64(2))) as (narrow, wide):
        with narrow:
            emit.builder.store(emit.load_bf16(address), loaded)
        with wide:
            emit.builder.store(emit.load(address, F32, LANES), loaded)
    return emit.builder.load(loaded)


@instructions(types.void, types.int64, types.int64, VECTOR)
def store(emit: Emitter, address: Any, size: Any, value: Any) -> None:
    builder = emit.builder
    with builder.if_else(builder.icmp_signed("==", size, I64(2))) as (narrow, wide):
        with narrow:  # to the nearest bf16
            bits = builder.add(builder.bitcast(value, INTEGERS), emit.broadcast(I32(0x8000)))
            upper = builder.lshr(bits, emit.broadcast(I32(16)))
            emit.store(builder.trunc(upper, ir.VectorType(I16, LANES)), address)
        with wide:
            emit.store(value, address)


@instructions(types.void, types.int64)
def prefetch(emit: Emitter, address: Any) -> None:
    emit.prefetch(address, 1, ahead=0)


@instructions(types.float32, types.int64)
def read_float16(emit: Emitter, address: Any) -> Any:
    if not has_float16(emit.features):  # then nothing is packed as float16
        return F32(0)
    return emit.builder.fpext(emit.load(address, ir.HalfType()), F32)


@instructions(types.void, types.int64, VECTOR)
def store_int16(emit: Emitter, address: Any, value: Any) -> None:
    whole = emit.builder.fptosi(emit.call(f"llvm.rint.v{LANES}f32", FLOATS, value), INTEGERS)
    emit.store(emit.builder.trunc(whole, ir.VectorType(I16, LANES)), address)


@instructions(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_less(emit: Emitter, a: Any, b: Any, if_less: Any, otherwise: Any) -> Any:
    return emit.builder.select(emit.builder.fcmp_ordered("<", a, b), if_less, otherwise)


@instructions(VECTOR, VECTOR, VECTOR)
def maximum(emit: Emitter, a: Any, b: Any) -> Any:
    """It keeps a NaN in `a`."""
    return emit.builder.select(emit.builder.fcmp_ordered("<", a, b), b, a)


@instructions(VECTOR, VECTOR)
def sqrt(emit: Emitter, x: Any) -> Any:
    return emit.call(f"llvm.sqrt.v{LANES}f32", FLOATS, x)


@instructions(types.float32, VECTOR)
def lane_sum(emit: Emitter, vector: Any) -> Any:
    return emit.reduce(vector, emit.builder.fadd)


@instructions(types.float32, VECTOR)
def lane_maximum(emit: Emitter, vector: Any) -> Any:
    builder = emit.builder
    return emit.reduce(vector, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


@instructions(VECTOR, VECTOR)
def exp(emit: Emitter, x: Any) -> Any:
    """eˣ = 2ⁿ · eʳ for a small r, by Taylor's series. It is 0 below e⁻⁶⁰, and wrong above e⁸⁸."""
    builder = emit.builder

    def times_plus(*values: Any) -> Any:
        vectors = (emit.broadcast(F32(v)) if isinstance(v, float) else v for v in values)
        return emit.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, *vectors)

    # Adding 1.5 · 2²³ rounds to a whole number, and leaves n + 127 in the lowest bits.
    shift = 1.5 * 2**23 + 127
    shifted = times_plus(x, 1 / math.log(2), shift)
    n = builder.fsub(shifted, emit.broadcast(F32(shift)))
    r = times_plus(n, 0.693359375 - math.log(2), times_plus(n, -0.693359375, x))  # ln 2, in 2 parts
    series: Any = 1 / 720
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = times_plus(series, r, coefficient)
    power = builder.shl(builder.bitcast(shifted, INTEGERS), emit.broadcast(I32(23)))
    vanishes = builder.fcmp_ordered("<", x, emit.broadcast(F32(-60)))
    result = builder.fmul(series, builder.bitcast(power, FLOATS))
    return builder.select(vanishes, emit.broadcast(F32(0)), result)


@instructions(types.void, types.int64, types.int64, types.int64)
def transpose(emit: Emitter, source: Any, stride: Any, out: Any) -> None:
    """16 vectors, `stride` bytes apart, become the columns of 16 vectors in a row at `out`."""
    rows = [emit.load(emit.offset(source, row, stride), F32, LANES) for row in range(LANES)]
    half = LANES // 2
    zipped = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    for _ in range(4):  # four perfect shuffles of 256 numbers swap each one's row and column
        rows = [
            emit.pick(rows[row], lanes, rows[row + half])
            for row in range(half)
            for lanes in (zipped[:LANES], zipped[LANES:])
        ]
    for number, row in enumerate(rows):
        emit.store(row, emit.offset(out, number, BYTES))


@instructions(types.void, *[types.int64] * 8, types.boolean)
def product(
    emit: Emitter,
    a: Any,
    a_row: Any,
    a_step: Any,
    b: Any,
    b_step: Any,
    steps: Any,
    out: Any,
    out_row: Any,
    adding: Any,
) -> None:
    """For 16 rows: vector out[row] = Σ number a[row, step] · vector b[step]. Strides are in bytes.

    With `adding`, the sums are added to what `out` holds.
    """
    builder = emit.builder
    together = 8 if has_avx512() else 4  # it must divide the 16 rows
    with emit.loop(LANES // together) as part:
        rows = [emit.offset(I64(row), part, together) for row in range(together)]
        sums = [emit.new_sum() for _ in rows]
        with builder.if_then(adding):
            for row, total in zip(rows, sums, strict=True):
                builder.store(emit.load(emit.offset(out, row, out_row), F32, LANES), total)
        with emit.loop(steps) as step:
            vector = emit.load(emit.offset(b, step, b_step), F32, LANES)
            for row, total in zip(rows, sums, strict=True):
                number = emit.load(emit.offset(emit.offset(a, row, a_row), step, a_step), F32)
                emit.add_product(total, emit.broadcast(number), vector)
        for row, total in zip(rows, sums, strict=True):
            emit.store(builder.load(total), emit.offset(out, row, out_row))
