"""Products on AMX, the matrix unit of newer Xeons. They equal nn.Linear to about one part in 10⁵.

AMX multiplies only bf16, but ten times as fast as the vector units multiply float32. So each number
is split into two bf16, a high part and a low one, and x · w becomes three products:

    x_high · w_high + x_low · w_high + x_high · w_low

Weights in bf16 have no low part, and need two. A register of AMX holds 16 lines of 64 bytes: a
group of inputs for 16 tokens, a group of weights for 16 outputs, or the 16 × 16 sums. Intel calls
a register a tile, but here, as in `formats.py`, a tile is the weights of 16 outputs.
"""

from typing import Any

import numba
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils

from tfm.model.kernels.compiled.caching import inner
from tfm.model.kernels.compiled.simd import I8, I32, I64, VOID, Emitter, Place, intrinsic
from tfm.model.kernels.compiled.team import share
from tfm.model.kernels.compiled.tiles import GROUP_BYTES, PAIRS, weight_pair
from tfm.model.kernels.compiled.vectors import (
    BYTES,
    FLOATS,
    INTEGERS,
    VECTOR,
    instructions,
    load,
    store,
    transpose,
)
from tfm.model.kernels.formats import BF16, FLOAT16, FLOAT32, GROUP, INT4, INT8, LINE, TILE

REGISTER = TILE * LINE  # bytes
PARTS = 2 * REGISTER  # a group's high parts, then its low ones
ROW_BLOCK, MOST_GROUPS = 256, 24  # so many rows and groups of inputs stay in the L2 cache
SCRATCH_BYTES = 4 * REGISTER + 2 * MOST_GROUPS * PARTS  # the sums, then two tiles of weights
# The operand of ldtilecfg: palette 1, and eight registers of 16 lines × 64 bytes
CONFIGURATION = bytes([1, *[0] * 15, *[LINE, 0] * 8, *[0] * 16, *[TILE] * 8, *[0] * 8])


@inner
def split_rows(x: Place, rows: int, groups: int, out: int, worker: int) -> None:
    """For every 16 rows and every group of inputs, their PARTS."""
    for row in share(worker, rows):
        target = out + row // TILE * groups * PARTS + row % TILE * LINE
        for group in range(groups):
            source = x[0] + row * x[1] + group * 2 * BYTES
            _store_inputs(target + group * PARTS, load(source, 4), load(source + BYTES, 4))


@inner
def multiply_strip(
    format: int,
    weights: Place,  # from one tile to the next; in float32, from one output to the next
    tiles: int,  # 1 or 2
    groups: int,
    x: Place,  # split, and from 16 rows to the next 16
    rows: int,
    out: Place,
    adding: bool,  # to what `out` holds
    sums: int,  # scratch memory
) -> None:
    """Up to 32 outputs, for 32 rows at a time.

    Registers 0 to 3 hold the sums, 4 and 5 the inputs, and 6 and 7 the weights.
    """
    size, runs = GROUP_BYTES[format], 2 * TILE if format == FLOAT32 else 2
    if format == BF16:
        first, step, second = weights[0], size, (tiles - 1) * weights[1]
    else:
        first, step, second = sums + 4 * REGISTER, PARTS, (tiles - 1) * groups * PARTS
        _split_weights(format, weights, tiles, groups, first, sums)
    # The next strip is fetched from memory meanwhile, a few lines with each group.
    blocks, later, fetched = (rows + 2 * TILE - 1) // (2 * TILE), weights[0] + runs * weights[1], 0
    lines = (runs * size + blocks * LINE - 1) // (blocks * LINE)
    _configure()
    for block in range(blocks):
        left, own = rows - block * 2 * TILE, x[0] + block * 2 * x[1]
        _zero(0), _zero(1), _zero(2), _zero(3)
        for group in range(groups):
            inputs, high = own + group * PARTS, first + group * step
            for _ in range(lines):
                _fetch(later + fetched)
                fetched += LINE
                if fetched >= groups * size:
                    later, fetched = later + weights[1], 0
            _load(6, high), _load(7, high + second)
            _add_products(inputs + REGISTER, x[1], left)  # x_low · w_high
            _add_products(inputs, x[1], left)  # x_high · w_high
            if format != BF16:  # x_high · w_low; x_high is still in its registers
                _load(6, high + REGISTER), _load(7, high + second + REGISTER)
                _multiply(0, 4, 6), _multiply(1, 4, 7)
                if left > TILE:
                    _multiply(2, 5, 6), _multiply(3, 5, 7)
        _store(0, sums), _store(1, sums + REGISTER)
        _store(2, sums + 2 * REGISTER), _store(3, sums + 3 * REGISTER)
        for row in range(min(left, 2 * TILE)):
            for tile in range(tiles):
                found = load(sums + (row // TILE * 2 + tile) * REGISTER + row % TILE * LINE, 4)
                at = out[0] + (block * 2 * TILE + row) * out[1] + tile * BYTES
                store(at, 4, found + load(at, 4) if adding else found)
    _release()


@numba.njit(inline="always")
def _add_products(inputs: int, stride: int, rows: int) -> None:
    """Load the inputs without keeping them in the L1 cache, and multiply them by the weights."""
    _stream(4, inputs), _multiply(0, 4, 6), _multiply(1, 4, 7)
    if rows > TILE:
        _stream(5, inputs + stride), _multiply(2, 5, 6), _multiply(3, 5, 7)


@inner
def _split_weights(
    format: int, weights: Place, tiles: int, groups: int, out: int, scratch: int
) -> None:
    """For every tile and every group, their PARTS, with a line for each pair of inputs."""
    for tile in range(tiles):
        for group in range(groups):
            source = weights[0] + tile * weights[1] + group * GROUP_BYTES[format]
            target = out + (tile * groups + group) * PARTS
            if format == INT8:
                _split_int8(source, target)
            elif format == INT4:
                _split_int4(source, target)
            elif format == FLOAT16:
                _split_float16(source, target)
            else:
                source += tile * (TILE - 1) * weights[1]
                transpose(source, weights[1], scratch)
                transpose(source + BYTES, weights[1], scratch + REGISTER)
                _split_float32(scratch, target)


def _store_parts(emit: Emitter, address: Any, even: Any, odd: Any, rounding: bool) -> None:
    """A line of high parts, and a REGISTER later one of low parts. Two numbers share each lane."""
    builder = emit.builder
    for part in range(2):
        bits = [builder.bitcast(x, INTEGERS) for x in (even, odd)]
        if rounding:
            bits = [builder.add(x, emit.broadcast(I32(0x8000))) for x in bits]
        kept = [builder.and_(x, emit.broadcast(I32(-0x10000))) for x in bits]
        line = builder.or_(builder.lshr(bits[0], emit.broadcast(I32(16))), kept[1])
        emit.store(line, emit.offset(address, part, REGISTER))
        even = builder.fsub(even, builder.bitcast(kept[0], FLOATS))
        odd = builder.fsub(odd, builder.bitcast(kept[1], FLOATS))


@instructions(types.void, types.int64, VECTOR, VECTOR)
def _store_inputs(emit: Emitter, address: Any, first: Any, second: Any) -> None:
    even, odd = (emit.pick(first, range(start, GROUP, 2), second) for start in (0, 1))
    _store_parts(emit, address, even, odd, rounding=True)


def _splitter(format: int) -> Any:
    """Only float32 needs rounding: two parts hold all the bits of the other formats."""

    @instructions(types.void, types.int64, types.int64)
    def split_group(emit: Emitter, group: Any, out: Any) -> None:
        for pair in range(PAIRS):
            even, odd = weight_pair(emit, format, group, I64(pair))
            _store_parts(emit, emit.offset(out, pair, LINE), even, odd, format == FLOAT32)

    return split_group


_split_float32, _split_float16, _split_int8, _split_int4 = map(
    _splitter, (FLOAT32, FLOAT16, INT8, INT4)
)


def _instruction(name: str) -> Any:
    """It takes the numbers of registers, which must be constants, and perhaps an address."""

    @intrinsic(prefer_literal=True)
    def call(typing: Any, *given: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            emit, values = Emitter(builder), []
            for kind, value in zip(given, cgutils.unpack_tuple(builder, arguments[0]), strict=True):
                if isinstance(kind, types.IntegerLiteral):
                    values.append(I8(kind.literal_value))
                else:
                    values += [emit.pointer(value, I8), I64(LINE)]
            emit.call(f"llvm.x86.{name}", VOID, *values)

        return types.void(types.StarArgTuple(given)), emit_code

    return call


_zero, _load, _stream, _store, _multiply = map(
    _instruction, ("tilezero", "tileloadd64", "tileloaddt164", "tilestored64", "tdpbf16ps")
)


@instructions(types.void)
def _configure(emit: Emitter) -> None:
    kind = ir.ArrayType(I8, LINE)
    where = cgutils.global_constant(emit.builder, "amx", kind(bytearray(CONFIGURATION)))
    emit.call("llvm.x86.ldtilecfg", VOID, emit.builder.bitcast(where, I8.as_pointer()))


@instructions(types.void)
def _release(emit: Emitter) -> None:
    emit.call("llvm.x86.tilerelease", VOID)


@instructions(types.void, types.int64)
def _fetch(emit: Emitter, address: Any) -> None:
    """Into the L2 cache."""
    emit.call("llvm.prefetch.p0", VOID, emit.pointer(address, I8), I32(0), I32(2), I32(1))
