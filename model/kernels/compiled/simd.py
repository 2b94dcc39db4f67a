"""Helpers for writing LLVM vector code by hand.

LLVM turns the same code into AVX2, AVX-512 or NEON. Left to vectorise plain loops by itself, it
reached a third of this speed on some processors.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from llvmlite import ir  # type: ignore[import-untyped]
from llvmlite.binding import llvm_version_info  # type: ignore[import-untyped]
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target

from tfm.model.kernels.formats import LINE, TILE

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32, VOID = ir.FloatType(), ir.VoidType()
intrinsic: Any = extending.intrinsic  # callers leave out its first argument, the typing context
Place = tuple[int, int]  # an address, and the bytes from one row to the next
PREFETCH = 4096  # bytes ahead of the weights being read; it adds 3 to 15%


class Emitter:
    """Writes vector instructions. An address is a plain integer."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self.features = cpu_features()

    def offset(self, address: Any, count: Any, size: Any = 1) -> Any:
        count, size = (I64(x) if isinstance(x, int) else x for x in (count, size))
        return self.builder.add(address, self.builder.mul(count, size))

    def pointer(self, address: Any, kind: Any) -> Any:
        return self.builder.inttoptr(address, kind.as_pointer())

    def load(self, address: Any, kind: Any, lanes: int = 0) -> Any:
        kind = ir.VectorType(kind, lanes) if lanes else kind
        return self.builder.load(self.pointer(address, kind), align=1)

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.pointer(address, value.type), align=1)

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

    def prefetch(self, address: Any, size: int, ahead: int = PREFETCH) -> None:
        for line in range(0, size, LINE):
            pointer = self.pointer(self.offset(address, ahead + line), I8)
            self.call("llvm.prefetch.p0", VOID, pointer, I32(0), I32(3), I32(1))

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

    def halves(self, words: Any) -> list[Any]:
        """32 words → the 16 even ones and the 16 odd ones, each as the top half of an int32."""
        both = self.builder.bitcast(words, ir.VectorType(I32, TILE))
        even = self.builder.shl(both, self.broadcast(I32(16)))
        return [even, self.builder.and_(both, self.broadcast(I32(-0x10000)))]

    def load_float16(self, address: Any) -> Any:
        halves = self.load(address, ir.HalfType(), TILE)
        return self.builder.fpext(halves, ir.VectorType(F32, TILE))

    def add_pair_products(self, total: Any, a: Any, b: Any) -> None:
        before = self.builder.load(total)
        if "+avx512vnni" in self.features:
            after = self._vnni(before, a, b)
        elif "+avxvnni" in self.features:
            low, high = (
                self._vnni(*(self._half(x, half) for x in (before, a, b))) for half in (0, 1)
            )
            after = self.pick(low, range(TILE), high)
        else:
            after = self.builder.add(before, self._pair_products(a, b))
        self.builder.store(after, total)

    def _half(self, vector: Any, number: int) -> Any:
        lanes = vector.type.count // 2
        return self.pick(vector, range(number * lanes, (number + 1) * lanes))

    def _vnni(self, total: Any, a: Any, b: Any) -> Any:
        """VNNI multiplies pairs of int16 and adds them to a sum, in one instruction.

        This is its saturating form, because on Intel LLVM splits the plain one in two.
        """
        if llvm_version_info < (22,):
            a, b = (self.builder.bitcast(x, total.type) for x in (a, b))
        name = f"llvm.x86.avx512.vpdpwssds.{32 * total.type.count}"
        return self.call(name, total.type, total, a, b)

    def _pair_products(self, a: Any, b: Any) -> Any:
        """a[0]·b[0] + a[1]·b[1], a[2]·b[2] + a[3]·b[3], …: int16 in, int32 out."""
        if "+avx512bw" in self.features:
            return self.call("llvm.x86.avx512.pmaddw.d.512", ir.VectorType(I32, TILE), a, b)
        if "+avx2" in self.features:
            name = "llvm.x86.avx2.pmadd.wd"
            low, high = (
                self.call(name, ir.VectorType(I32, 8), self._half(a, half), self._half(b, half))
                for half in (0, 1)
            )
            return self.pick(low, range(TILE), high)
        wide = ir.VectorType(I32, 2 * TILE)
        products = self.builder.mul(self.builder.sext(a, wide), self.builder.sext(b, wide))
        even, odd = (self.pick(products, range(first, 2 * TILE, 2)) for first in (0, 1))
        return self.builder.add(even, odd)


def cpu_features() -> list[str]:
    return cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def has_avx512() -> bool:
    """AVX-512's registers hold 32 vectors of 16 floats. AVX2's and NEON's hold 8 such vectors."""
    return "+avx512f" in cpu_features()


def has_amx() -> bool:
    """Linux lets a program use the matrix unit only after it has asked, which torch does."""
    return "+amx-bf16" in cpu_features() and has_avx512() and torch.cpu._init_amx()


def has_float16(features: list[str]) -> bool:
    return "+f16c" in features or not any("sse" in feature for feature in features)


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
