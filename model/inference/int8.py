"""`--quantize int8`: a byte for each weight, so that a token reads a quarter of the memory.

Only weights are rounded. Activations have a few huge values, which would leave the others no
precision in 8 bits. Each row of each block has a range of its own:

    | width × uint8 | float32 step | float32 lowest |           weight = lowest + step × byte

Some outputs have far larger weights than their neighbours, and would set that range alone. So each
output's weights are first divided by their largest, and the product is multiplied by it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tfm.model.inference.blocks import BlockMatrix
from tfm.model.inference.packing import pack
from tfm.model.inference.products import RowProduct, best_time, is_right, trial_input
from tfm.model.storage.run import Model
from tfm.tokenizer.common.notices import Notify, ignore

RANGE_BYTES = 8
TINY = 1e-20  # stands in for 0 as a divisor
FEW_ROWS = 24  # for more, it is quicker to unpack the weights once and multiply floats


def quantize(model: Model, notify: Notify = ignore, *, consume: bool = False) -> Model:
    """The model with 8-bit weights. See `pack` for what it can do, and for `consume`."""
    if kernel_works():
        return pack(model, Int8Matrix, consume=consume)
    notify(
        "This torch has no quick 8-bit kernel, so the weights are rounded to 8 bits but held as "
        "float32. The results are the same, but no time or memory is saved."
    )
    return pack(model, lambda weight: BlockMatrix(Int8Matrix(weight).rounded()), consume=consume)


class Int8Matrix(BlockMatrix):
    def __init__(self, weight: Tensor) -> None:
        self._sizes: list[Tensor] = []
        super().__init__(weight, widest=256)  # wider rows would be rounded more coarsely
        self.sizes = torch.cat(self._sizes)[: self.outputs]  # each output's largest weight

    def rounded(self) -> Tensor:
        """The weight as float32 again, (out, in)."""
        matrix = self._unpack(self.table, torch.empty(self.inputs, len(self.table), self.width))
        return matrix.flatten(1).T[: self.outputs] * self.sizes[:, None]

    def look_up(self, outputs: Tensor) -> Tensor:
        step, lowest = _ranges(self.table)[outputs // self.width].unbind(-1)
        return (lowest + step * super().look_up(outputs)) * self.sizes[outputs][..., None]

    def multiply(self, x: Tensor, columns: range) -> Tensor:
        return super().multiply(x, columns) * self.sizes[columns.start : columns.stop]

    def row_product(self, scratch: dict[Any, Tensor]) -> RowProduct:
        product, sizes = super().row_product(scratch), self.sizes.numpy()
        return lambda vector: product(vector) * sizes

    def _allocate(self, blocks: int) -> Tensor:
        return torch.empty(blocks, self.inputs, self.width + RANGE_BYTES, dtype=torch.uint8)

    def _pack(self, blocks: Tensor, table: Tensor) -> None:
        sizes = blocks.abs().amax(dim=2, keepdim=True).clamp(min=TINY)
        self._sizes.append(sizes.flatten())
        blocks = blocks / sizes
        lowest = blocks.amin(dim=1, keepdim=True)  # (blocks, 1, in)
        step = ((blocks.amax(dim=1, keepdim=True) - lowest) / 255).clamp(min=TINY)
        table[..., : self.width] = blocks.sub_(lowest).div_(step).round_().mT
        _ranges(table).copy_(torch.cat([step, lowest], dim=1).mT)

    def _unpack(self, table: Tensor, out: Tensor) -> Tensor:
        step, lowest = _ranges(table).transpose(0, 1).split(1, dim=-1)
        return super()._unpack(table[..., : self.width], out).mul_(step).add_(lowest)

    def _bags(
        self, table: Tensor, indices: Tensor, offsets: Tensor, amounts: Tensor
    ) -> Callable[[], Tensor]:
        # After the offsets: no gradient scaling, sum, not pruned, the amounts, no remapping, and
        # a closing offset.
        rest = (False, 0, False, amounts, None, True)
        return functools.partial(_kernel(), table.flatten(0, 1), indices, offsets, *rest)

    def _multiply(self, x: Tensor, table: Tensor) -> Tensor:
        return self._by_bags(x, table) if len(x) <= FEW_ROWS else self._by_unpacking(x, table)


@functools.cache
def kernel_works() -> bool:
    """Whether this torch has the kernel, in a form that is right and not a slow stand-in."""
    matrix, x = Int8Matrix(trial_input(768, 512)), trial_input(1, 512)

    def stand_in() -> Tensor:
        return x @ matrix.rounded().T

    run = functools.partial(matrix.multiply, x, range(768))
    return is_right(run, stand_in()) and best_time(run) < best_time(stand_in)


def _kernel() -> Callable[..., Tensor]:
    """It takes plain bytes, and none of the quantised tensor types that torch is removing."""
    return torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default


def _ranges(table: Tensor) -> Tensor:
    return table.view(torch.float32)[..., -2:]
