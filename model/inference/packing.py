"""The same network, with its large matrices swapped for ones in blocks."""

import ctypes
import dataclasses
import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tfm.model.attention import MultiHeadAttention
from tfm.model.inference.blocks import BlockMatrix
from tfm.model.inference.products import best_time, by_blocks, is_right, trial_input
from tfm.model.inference.twins import SwappedHead, twin
from tfm.model.layers import FeedForward
from tfm.model.storage.run import Model

Packer = Callable[[Tensor], BlockMatrix]

# Smaller networks stay in the processor's cache, and fewer tokens do not repay the packing.
WORTHWHILE_WEIGHTS = 8_000_000
WORTHWHILE_TOKENS = 48


class PackedLinear(nn.Module):
    """Some columns of a packed matrix. Projections of the same input share one."""

    def __init__(self, matrix: BlockMatrix, columns: range, bias: Tensor | None = None) -> None:
        super().__init__()
        self.matrix, self.columns, self.bias = matrix, columns, bias

    def forward(self, x: Tensor) -> Tensor:
        out = self.matrix.multiply(x, self.columns)
        return out.contiguous() if self.bias is None else out + self.bias


class PackedEmbedding(nn.Module):
    def __init__(self, matrix: BlockMatrix) -> None:
        super().__init__()
        self.matrix = matrix
        self.weight = torch.empty(0)  # where the network looks up its device and number type

    def forward(self, ids: Tensor) -> Tensor:
        return self.matrix.look_up(ids)


@torch.no_grad()
def pack(model: Model, packer: Packer = BlockMatrix, *, consume: bool = False) -> Model:
    """The model on the CPU, laid out to write one text at a time. It cannot be trained or saved.

    With `consume` the given model is changed, and each old matrix is freed as soon as it is packed.
    """
    network = (model.network if consume else twin(model.network)).cpu().eval()
    tied = model.config.tie_embeddings
    matrix = packer((network.embedding if tied else network.head).tokens.weight)
    scores = PackedLinear(matrix, range(matrix.outputs))
    network.add_module("head", SwappedHead(network.head, scores))
    if tied:
        network.embedding.add_module("tokens", PackedEmbedding(matrix))
    owners = [m for m in network.modules() if isinstance(m, MultiHeadAttention | FeedForward)]
    for number, module in enumerate(owners, start=1):
        if isinstance(module, MultiHeadAttention):
            groups = [["query", "key", "value"], ["output"]]
        else:
            groups = [["up"] if module.gate is None else ["gate", "up"], ["down"]]
        for names in groups:
            _pack_together(module, names, packer)
        if consume and (number % 4 == 0 or number == len(owners)):
            _return_freed_memory()
    return dataclasses.replace(model, network=network)


def packing_pays(model: Model, tokens: int) -> bool:
    """Whether to `pack` in float32 before writing up to so many tokens, one text at a time."""
    return (
        model.network.device.type == "cpu"
        and tokens >= WORTHWHILE_TOKENS
        and sum(weight.numel() for weight in model.network.parameters()) >= WORTHWHILE_WEIGHTS
        and _kernel_keeps_up()
    )


@functools.cache
def _kernel_keeps_up() -> bool:
    """A trial runs from the cache, where blocks have least to gain, so a near miss is enough."""
    weight, x = trial_input(1536, 768), trial_input(1, 768)
    product = BlockMatrix(weight).row_product({})

    def run() -> Tensor:
        return torch.from_numpy(product(x.numpy()[0]))

    usual = functools.partial(by_blocks, x, weight)
    return is_right(run, usual()) and best_time(run) < 1.25 * best_time(usual)


def _return_freed_memory() -> None:
    """glibc would keep the old matrices' memory, in holes that the new ones do not fit."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _pack_together(owner: nn.Module, names: list[str], packer: Packer) -> None:
    linears: list[nn.Linear] = [getattr(owner, name) for name in names]
    weights = [linear.weight for linear in linears]
    matrix, start = packer(torch.cat([*weights]) if len(weights) > 1 else weights[0]), 0
    for name, linear in zip(names, linears, strict=True):
        columns = range(start, start + linear.out_features)
        setattr(owner, name, PackedLinear(matrix, columns, linear.bias))
        start = columns.stop
