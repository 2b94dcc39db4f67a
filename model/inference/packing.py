"""A matrix of 8-bit weights that float32 vectors can be multiplied by.

One token's product reads every weight once, so its speed is that of memory, and bytes are four
times as fast as floats. Only weights are rounded. Activations have a few huge values, which would
leave the rest no precision in 8 bits.

x · W is a weighted sum of W's rows, and torch has a quick kernel for weighted sums of 8-bit rows:
the "embedding bag" of recommender systems. W is cut into blocks of columns, one bag each, so that
threads share the work, and each row of each block has its own range:

    a row of a block:  | width × uint8 | float32 scale | float32 lowest |
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfm.model.inference.products import RowProduct, multiply, trial, trial_input

RANGE_BYTES = 8
FEW_ROWS = 24  # for more, it is quicker to unpack the weights once and multiply floats
BLOCKS_AT_ONCE = 16  # bounds the floats that exist while packing and unpacking


def _bags() -> Callable[..., Tensor]:
    return torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default


class PackedMatrix:
    def __init__(self, weight: Tensor) -> None:
        """Round a weight of shape (out, in), as `nn.Linear` holds it."""
        self.outputs, self.inputs = weight.shape
        self.width = _block_width(self.outputs)
        count = math.ceil(self.outputs / self.width)
        self.table = torch.empty(count, self.inputs, self.width + RANGE_BYTES, dtype=torch.uint8)
        parts = weight.detach().split(self.width * BLOCKS_AT_ONCE)
        for part, table in zip(parts, self.table.split(BLOCKS_AT_ONCE), strict=True):
            self._pack(part, table)

    def _pack(self, weight: Tensor, table: Tensor) -> None:
        filler = weight[-1:].expand(-len(weight) % self.width, -1)  # widens no range
        blocks = torch.cat([weight, filler]).unflatten(0, (-1, self.width))  # (blocks, width, in)
        lowest = blocks.amin(dim=1, keepdim=True)
        scale = (blocks.amax(dim=1, keepdim=True) - lowest).div_(255).clamp_(min=1e-20)
        table[..., : self.width] = blocks.sub_(lowest).div_(scale).round_().mT
        table.view(torch.float32)[..., -2:] = torch.cat([scale, lowest], dim=1).mT

    def unpack(self, blocks: slice = slice(None)) -> Tensor:
        """The rounded weights of some blocks as floats, (in, blocks × width)."""
        table = self.table[blocks].transpose(0, 1)  # (in, blocks, bytes)
        ranges = table.view(torch.float32)[..., -2:]
        levels = table[..., : self.width].to(torch.float32, memory_format=torch.contiguous_format)
        return torch.addcmul(ranges[..., 1:], levels, ranges[..., :1], out=levels).flatten(1)

    def look_up(self, outputs: Tensor) -> Tensor:
        """Rows of the weight, (…) → (…, in), for a table that also embeds tokens."""
        block = outputs // self.width
        ranges = self.table.view(torch.float32)[..., -2:][block]
        return self.table[block, :, outputs % self.width] * ranges[..., 0] + ranges[..., 1]

    def multiply(self, x: Tensor, columns: range) -> Tensor:
        """(…, in) → (…, columns)"""
        rows = x.reshape(-1, self.inputs)
        first, last = columns.start // self.width, math.ceil(columns.stop / self.width)
        if len(rows) <= FEW_ROWS:
            out = self._by_bags(rows, first, last)
        else:
            starts = range(first, last, BLOCKS_AT_ONCE)
            parts = (self.unpack(slice(at, min(at + BLOCKS_AT_ONCE, last))) for at in starts)
            out = torch.cat([multiply(rows, part.T) for part in parts], dim=1)
        return out.narrow(1, columns.start % self.width, len(columns)).unflatten(0, x.shape[:-1])

    def _by_bags(self, x: Tensor, first: int, last: int) -> Tensor:
        # A bag for each block and row, the rows innermost, so that a block stays in the cache.
        indices, offsets = _bag_layout(last - first, len(x), self.inputs)
        amounts = x.expand(last - first, -1, -1).flatten()
        out = _bags()(*_arguments(self.table[first:last], indices, offsets, amounts))
        return out.unflatten(0, (-1, len(x))).transpose(0, 1).flatten(1)

    def row_product(self, scratch: dict[Any, Tensor]) -> RowProduct:
        """Matrices of one shape share a buffer in `scratch`, which keeps it in the cache."""
        shape = (len(self.table), self.inputs)
        amounts = scratch.setdefault(shape, torch.empty(shape))
        arguments = _arguments(self.table, *_bag_layout(shape[0], 1, shape[1]), amounts.view(-1))
        kernel, array, outputs = _bags(), amounts.numpy(), self.outputs

        def product(vector: np.ndarray) -> np.ndarray:
            array[:] = vector
            return kernel(*arguments).numpy().ravel()[:outputs]

        return product


@functools.cache
def kernel_works() -> bool:
    """Whether this torch has the kernel, in a form that is right and not a slow stand-in."""
    matrix, x = PackedMatrix(trial_input(768, 512)), trial_input(1, 512)
    weight = matrix.unpack()
    expected = x @ weight
    seconds = trial(lambda: matrix.multiply(x, range(768)), expected)
    return seconds < trial(lambda: x @ matrix.unpack(), expected)


def _arguments(table: Tensor, indices: Tensor, offsets: Tensor, amounts: Tensor) -> tuple[Any, ...]:
    # After the offsets: no gradient scaling, sum, not pruned, …, no remapping, a closing offset.
    return table.flatten(0, 1), indices, offsets, False, 0, False, amounts, None, True


@functools.lru_cache(maxsize=32)
def _bag_layout(blocks: int, rows: int, inputs: int) -> tuple[Tensor, Tensor]:
    indices = torch.arange(blocks * inputs, dtype=torch.int32).view(blocks, 1, inputs)
    offsets = torch.arange(blocks * rows + 1, dtype=torch.int32) * inputs
    return indices.expand(-1, rows, -1).flatten(), offsets


def _block_width(outputs: int) -> int:
    """As many sums as the processor's registers hold, in an even number of blocks."""
    widest = 256 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 96
    blocks = 2 * math.ceil(outputs / widest / 2)
    return 16 * math.ceil(outputs / blocks / 16)
