"""Matrices in 16, 8 or 4 bits, and the modules that stand in for nn.Linear and nn.Embedding.

Decoding reads every weight for every token, so its speed is set by the weights' size in memory.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.embeddings import embed
from tfm.model.kernels.formats import (
    BF16,
    FLOAT16,
    FLOAT32,
    GROUP,
    INT4,
    INT8,
    LINE,
    TILE,
    group_bytes,
    round_up,
)
from tfm.tokenizer.common.replaceable import replaced

WEIGHTS_AT_ONCE = 2**20  # converted at a time, so that no float32 copy of a matrix is ever whole
FEW_ROWS = 64  # up to here, reading the weights takes much of a product's time
DTYPES = {BF16: torch.bfloat16, FLOAT16: torch.float16}

Description = tuple[int, int, int, int, int]  # format, address, inputs, outputs, bias's address


class PackedMatrix(nn.Module):
    """A weight (outputs, inputs) in one of the layouts of `formats.py`."""

    def __init__(self, weight: Tensor, format: int) -> None:
        super().__init__()
        self.format = format
        self.out_features, self.in_features = weight.shape
        tiles, groups = -(-self.out_features // TILE), -(-self.in_features // GROUP)
        self.tiles = _aligned_bytes(tiles, groups, group_bytes(format))
        step = max(1, WEIGHTS_AT_ONCE // (TILE * self.in_features))
        for rows, part in zip(
            weight.detach().split(step * TILE), self.tiles.split(step), strict=True
        ):
            gaps = (0, -self.in_features % GROUP, 0, -len(rows) % TILE)
            self._pack(F.pad(rows.cpu(), gaps) if any(gaps) else rows.cpu(), part)

    @property
    def weight(self) -> Tensor:
        """The whole matrix in float32, for readable code that asks for it. It is slow."""
        return self.unpack(self.tiles).flatten(0, 1)[: self.out_features]

    def unpack(self, tiles: Tensor) -> Tensor:
        """(tiles, groups, bytes) → (tiles, TILE, inputs) in float32"""
        if self.format in DTYPES:
            weights = self._by_input(tiles).float().flatten(1, 2).unflatten(1, (-1, GROUP))
        else:
            scales, levels = tiles[..., : 2 * TILE].view(torch.bfloat16), tiles[..., 2 * TILE :]
            if self.format == INT8:
                pairs = levels.view(torch.int8).unflatten(-1, (-1, TILE, 2))
            else:
                words = levels.view(torch.int16).unflatten(-1, (-1, TILE, 2))
                nibbles = [words << shift >> 12 for shift in (12, 8, 4, 0)]
                pairs = torch.stack(nibbles, dim=3).flatten(2, 3)
            weights = pairs.mT.flatten(2, 3).float() * scales[:, :, None].float()
        return weights.flatten(1, 2).mT[..., : self.in_features]

    def _by_input(self, tiles: Tensor) -> Tensor:
        """A view of 16-bit tiles as (tiles, pairs of inputs, 2, TILE)."""
        numbers = tiles.view(DTYPES[self.format])
        if self.format == BF16:
            return numbers.view(len(tiles), -1, TILE, 2).mT
        return numbers.view(len(tiles), -1, 2, TILE)

    def _pack(self, rows: Tensor, tiles: Tensor) -> None:
        if self.format in DTYPES:
            self._by_input(tiles).copy_(rows.unflatten(0, (-1, TILE)).mT.unflatten(1, (-1, 2)))
            return
        from tfm.model.kernels.compiled import launch, rounding

        with launch.threads():
            bits = 4 if self.format == INT4 else 8
            rounding.round_tiles(rows.float().contiguous().numpy(), bits, tiles.numpy())


class PackedLinear(PackedMatrix):
    def __init__(self, weight: Tensor, format: int, bias: Tensor | None = None) -> None:
        super().__init__(weight, format)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if self.format not in DTYPES or beats_torch(x.shape[:-1].numel()):
            return compiled_product(x, describe(self, self.bias))
        out = torch_product(x.detach(), self._widened())
        return out if self.bias is None else out + self.bias

    def _widened(self) -> Tensor:
        """`weight`, but stored by columns, which is several times quicker to make from tiles."""
        tiles = self._by_input(self.tiles).permute(1, 2, 0, 3)
        columns = torch.empty(tiles.shape).copy_(tiles).flatten(0, 1)
        return columns.flatten(1)[: self.in_features, : self.out_features].T


class PackedEmbedding(PackedMatrix):
    def forward(self, ids: Tensor) -> Tensor:
        from tfm.model.kernels.compiled import products

        if "embed" in replaced():
            return embed(ids, self.weight)
        wanted = ids.numpy().astype(np.int64).ravel()
        rows = np.empty((*ids.shape, round_up(self.in_features, GROUP)), np.float32)
        products.look_up(self.format, self.tiles.numpy(), self.out_features, wanted, rows.ravel())
        return torch.from_numpy(rows[..., : self.in_features])


def _aligned_bytes(*shape: int) -> Tensor:
    """From numpy, which asks for huge pages for a large array. They are read about 5% faster."""
    memory = np.empty(math.prod(shape) + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return torch.from_numpy(memory[start : start - LINE].reshape(shape))


def beats_torch(rows: int) -> bool:
    """Whether the compiled product of so many rows, with float weights, is at least torch's equal.

    For many rows that was measured only on x86. On a Mac, torch has the matrix unit.
    """
    return rows <= FEW_ROWS or torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def torch_product(x: Tensor, weight: Tensor) -> Tensor:
    """x · weightᵀ for many rows, in float32 and without gradients."""
    if not uses_onednn():
        return F.linear(x, weight)
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


def uses_onednn() -> bool:
    """With AVX-512, oneDNN is up to twice as fast as MKL, which leaves AVX-512 unused on AMD."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and torch.backends.mkldnn.is_available()


def describe(module: nn.Module, bias: Tensor | None = None) -> Description:
    """A packed or a contiguous float32 matrix, as compiled code wants it. Keep both alive."""
    address = 0 if bias is None else bias.data_ptr()
    if isinstance(module, PackedMatrix):
        sizes = module.in_features, module.out_features
        return module.format, module.tiles.data_ptr(), *sizes, address
    weight = module.get_parameter("weight")
    return FLOAT32, weight.data_ptr(), weight.size(1), weight.size(0), address


def compiled_product(x: Tensor, matrix: Description) -> Tensor:
    """(…, inputs) → (…, outputs)"""
    from tfm.model.kernels.compiled import launch, products

    inputs, outputs = matrix[2:4]
    if x.size(-1) != inputs:  # compiled code would read past the end without a word
        raise ValueError(f"This matrix takes vectors of {inputs} numbers, not {x.size(-1)}.")
    padded = F.pad(x, (0, -inputs % GROUP)) if inputs % GROUP else x
    rows = np.ascontiguousarray(padded.float().numpy(force=True)).reshape(-1, padded.size(-1))
    out = np.empty((len(rows), round_up(outputs, TILE)), np.float32)
    with launch.threads() as threads:
        products.multiply_once(matrix, rows, out, threads)
    return torch.from_numpy(out[:, :outputs].reshape(*x.shape[:-1], outputs))
