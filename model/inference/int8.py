"""`--quantize int8`: the same network, with its large matrices swapped for 8-bit ones."""

import dataclasses

import torch
from torch import Tensor, nn

from tfm.model.attention import MultiHeadAttention
from tfm.model.inference.packing import PackedMatrix, kernel_works
from tfm.model.inference.twins import SwappedHead, twin
from tfm.model.layers import FeedForward
from tfm.model.storage.run import Model
from tfm.model.transformer import Transformer
from tfm.tokenizer.settings import Notify, ignore


class Int8Linear(nn.Module):
    """Some columns of a packed matrix. Projections of the same input share one."""

    def __init__(self, matrix: PackedMatrix, columns: range, bias: Tensor | None) -> None:
        super().__init__()
        self.matrix, self.columns, self.bias = matrix, columns, bias

    def forward(self, x: Tensor) -> Tensor:
        out = self.matrix.multiply(x, self.columns)
        return out.contiguous() if self.bias is None else out + self.bias


class Int8Embedding(nn.Module):
    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__()
        self.matrix = matrix
        self.weight = matrix.table  # where `Transformer.device` looks

    def forward(self, ids: Tensor) -> Tensor:
        return self.matrix.look_up(ids)


@torch.no_grad()
def quantize(model: Model, notify: Notify = ignore, *, consume: bool = False) -> Model:
    """The model with 8-bit weights, on the CPU. It can be run, but not trained or saved.

    With `consume`, the given model is changed, and each float32 matrix is freed once it is rounded.
    """
    if not kernel_works():
        notify(
            "This torch has no quick 8-bit kernel, so the weights are rounded to 8 bits but held "
            "as float32. The results are the same; no time or memory is saved."
        )
    network = (model.network if consume else twin(model.network)).cpu().eval()
    for module in list(network.modules()):
        if isinstance(module, MultiHeadAttention):
            _round(module, ["query", "key", "value"])
            _round(module, ["output"])
        elif isinstance(module, FeedForward):
            _round(module, ["up"] if module.gate is None else ["gate", "up"])
            _round(module, ["down"])
    _round_vocabulary(network)
    return dataclasses.replace(model, network=network)


def _round(owner: nn.Module, names: list[str]) -> None:
    linears: list[nn.Linear] = [getattr(owner, name) for name in names]
    matrix, start = PackedMatrix(torch.cat([linear.weight for linear in linears])), 0
    for name, linear in zip(names, linears, strict=True):
        columns = range(start, start + linear.out_features)
        if kernel_works():
            setattr(owner, name, Int8Linear(matrix, columns, linear.bias))
        else:
            linear.weight = _rounded(matrix, columns)
        start = columns.stop


def _round_vocabulary(network: Transformer) -> None:
    tied = network.config.tie_embeddings
    table = network.embedding.tokens if tied else network.head.tokens
    matrix, columns = PackedMatrix(table.weight), range(network.config.vocab_size)
    if not kernel_works():
        table.weight = _rounded(matrix, columns)
        return
    network.add_module("head", SwappedHead(network.head, Int8Linear(matrix, columns, None)))
    if tied:
        network.embedding.add_module("tokens", Int8Embedding(matrix))


def _rounded(matrix: PackedMatrix, columns: range) -> nn.Parameter:
    return nn.Parameter(matrix.unpack().T[columns.start : columns.stop].contiguous())
