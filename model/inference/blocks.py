"""A matrix laid out for multiplying one vector at a time.

That product reads every weight once, so its speed is the speed of memory, which BLAS does not
reach. But x · W is a weighted sum of W's rows, and for such sums torch has a kernel that does: the
"embedding bag" of recommender systems. W is cut into blocks of columns, a bag each, so that threads
share the work, the sums stay in registers and memory is read in order.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfm.model.inference.products import RowProduct, multiply

BLOCKS_AT_ONCE = 16  # bounds the extra memory while packing and unpacking
_this_thread = threading.local()


class BlockMatrix:
    """`table` is (blocks, in, width). The last block is filled up with its last column."""

    table: Tensor

    def __init__(self, weight: Tensor, widest: int = 288) -> None:
        """Pack a weight of shape (out, in), in blocks whose sums fit in the registers."""
        if torch.backends.cpu.get_cpu_capability() != "AVX512":
            widest = 96
        self.outputs, self.inputs = weight.shape
        even_count = 2 * math.ceil(self.outputs / widest / 2)
        self.width = 16 * math.ceil(self.outputs / even_count / 16)
        self.table = self._allocate(math.ceil(self.outputs / self.width))
        parts = weight.detach().split(self.width * BLOCKS_AT_ONCE)
        for part, table in zip(parts, self.table.split(BLOCKS_AT_ONCE), strict=True):
            if missing := -len(part) % self.width:
                part = torch.cat([part, part[-1:].expand(missing, -1)])
            self._pack(part.unflatten(0, (-1, self.width)), table)

    def look_up(self, outputs: Tensor) -> Tensor:
        """Rows of the weight, (…) → (…, in), for a table that also embeds tokens."""
        return self.table[outputs // self.width, :, outputs % self.width]

    def multiply(self, x: Tensor, columns: range) -> Tensor:
        """(…, in) → (…, columns)"""
        table = self.table[columns.start // self.width : math.ceil(columns.stop / self.width)]
        out = self._multiply(x.reshape(-1, self.inputs), table)
        return out.narrow(1, columns.start % self.width, len(columns)).unflatten(0, x.shape[:-1])

    def row_product(self, scratch: dict[Any, Tensor]) -> RowProduct:
        """Matrices of one shape share a buffer in `scratch`, which keeps it in the cache."""
        shape = (len(self.table), self.inputs)
        amounts = scratch.setdefault(shape, torch.empty(shape))  # the vector, once for each block
        run = self._bags(self.table, *_bag_layout(shape[0], 1, shape[1]), amounts.view(-1))
        array, outputs = amounts.numpy(), self.outputs

        def product(vector: np.ndarray) -> np.ndarray:
            array[:] = vector
            return run().numpy().ravel()[:outputs]

        return product

    def _allocate(self, blocks: int) -> Tensor:
        return torch.empty(blocks, self.inputs, self.width)

    def _pack(self, blocks: Tensor, table: Tensor) -> None:
        """Store `blocks`, (blocks, width, in), in their part of the table."""
        table.copy_(blocks.mT)

    def _unpack(self, table: Tensor, out: Tensor) -> Tensor:
        """Write a part of the table to `out`, (in, blocks, width): an ordinary matrix."""
        return out.copy_(table.transpose(0, 1))

    def _bags(
        self, table: Tensor, indices: Tensor, offsets: Tensor, amounts: Tensor
    ) -> Callable[[], Tensor]:
        rows = table.flatten(0, 1)
        # After the offsets: no gradient scaling, sum, dense, the amounts, a closing offset.
        return lambda: torch.embedding_bag(rows, indices, offsets, False, 0, False, amounts, True)[
            0
        ]

    def _multiply(self, x: Tensor, table: Tensor) -> Tensor:
        if len(x) <= 8:
            return self._by_bags(x, table)
        if len(x) <= 32:
            return torch.bmm(x.expand(len(table), -1, -1), table).transpose(0, 1).flatten(1)
        return self._by_unpacking(x, table)

    def _by_bags(self, x: Tensor, table: Tensor) -> Tensor:
        # A bag for each block and row, the rows innermost, so that a block stays in the cache.
        layout = _bag_layout(len(table), len(x), self.inputs)
        out = self._bags(table, *layout, x.expand(len(table), -1, -1).flatten())()
        return out.unflatten(0, (-1, len(x))).transpose(0, 1).flatten(1)

    def _by_unpacking(self, x: Tensor, table: Tensor) -> Tensor:
        parts = []
        for part in table.split(BLOCKS_AT_ONCE):
            matrix = self._unpack(part, _workspace(self.inputs, len(part), self.width))
            parts.append(multiply(x, matrix.flatten(1).T))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _workspace(*shape: int) -> Tensor:
    """Reused, because the system takes longer to hand out fresh memory than we take to fill it."""
    size = math.prod(shape)
    if len(getattr(_this_thread, "floats", ())) < size:
        _this_thread.floats = np.empty(size, dtype=np.float32)
    return torch.from_numpy(_this_thread.floats[:size]).view(shape)


@functools.lru_cache(maxsize=16)
def _bag_layout(blocks: int, rows: int, inputs: int) -> tuple[Tensor, Tensor]:
    """Which rows of the table to add up, and where in that list each bag begins."""
    with torch.inference_mode(False):  # cached, so also used outside it
        indices = torch.arange(blocks * inputs, dtype=torch.int32).view(blocks, 1, inputs)
        offsets = torch.arange(blocks * rows + 1, dtype=torch.int32) * inputs
        return indices.expand(-1, rows, -1).flatten(), offsets
