"""Matrix products on a CPU. They equal `nn.Linear.forward` and `LMHead.unembed`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.config import ModelConfig
from tfm.model.embeddings import LMHead
from tfm.model.kernels.checking import Arguments, Kernel, readable_copy, trial_vectors
from tfm.model.kernels.packed import (
    PackedMatrix,
    compiled_product,
    describe,
    torch_product,
    uses_onednn,
)

SMALL = 1 << 16  # weights in a matrix; below this, the choice of product makes no difference
FEW_ROWS = 64  # up to here, `_by_blocks` measured 1.2 to 2 times as fast as F.linear
ONEDNN_ROWS = 8  # from here, oneDNN measured about twice as fast as `_by_blocks` on a Zen 5
ROW_STEP = 128


def linear(module: nn.Linear, x: Tensor) -> Tensor:
    out = multiply(x, module.weight)
    return out if module.bias is None else out + module.bias.to(out.dtype)


def unembed(module: LMHead, x: Tensor, table: nn.Embedding | nn.Linear | PackedMatrix) -> Tensor:
    if isinstance(table, PackedMatrix):
        return compiled_product(x, describe(table))
    return multiply(x, table.weight)


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """x · weightᵀ, by the one of torch's products that suits the shape and the processor."""
    if computing_dtype(x) != torch.float32:
        return from_rows(F.linear(as_rows(x.to(computing_dtype(x))), weight), x)
    if weight.numel() < SMALL or (torch.is_grad_enabled() and weight.requires_grad):
        return F.linear(x, weight)
    rows = x.reshape(-1, x.size(-1))
    if rows.requires_grad:
        return from_rows(_FrozenProduct.apply(rows, weight), x)
    if len(rows) >= ONEDNN_ROWS and uses_onednn():
        return from_rows(torch_product(rows, weight), x)
    if 0 < len(rows) <= FEW_ROWS:
        return from_rows(_by_blocks(rows, weight), x)
    return F.linear(x, weight)


class _FrozenProduct(torch.autograd.Function):
    """x · weightᵀ with a gradient for x alone, which is all that an explanation needs."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch_product(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch_product(grad, ctx.saved_tensors[0].T), None


def mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, for the training kernels, which work out their own gradients."""
    if not _avoids_mkl(a):
        return a @ b if bias is None else torch.addmm(bias, a, b)
    if a.is_contiguous() or a.numel() <= b.numel():
        out = torch_product(a, b.T)
    else:  # oneDNN copies a transposed left factor, so the smaller one goes there
        out = torch_product(b.T, a).T.contiguous()
    return out if bias is None else out.add_(bias)


def addmm_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """total += a @ b, in place, because `total` may be as large as the token table."""
    return total.add_(mm(a, b)) if _avoids_mkl(a) else total.addmm_(a, b)


def _avoids_mkl(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_cpu and mkl_is_slow()


def mkl_is_slow() -> bool:
    """On Intel, MKL is oneDNN's equal. torch.compile chooses its products itself."""
    return not torch.compiler.is_compiling() and uses_onednn() and _is_amd()


@functools.cache
def _is_amd() -> bool:
    from llvmlite.binding import get_host_cpu_features  # type: ignore[import-untyped]

    return get_host_cpu_features().get("sse4a", False)  # no other maker has it


def computing_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def as_rows(x: Tensor) -> Tensor:
    """(…, width) → (rows, width). For oneDNN, rows of zeros are added up to a round number.

    It does all 16-bit products, and compiles each shape anew, so it pays to meet only a few.
    """
    rows = x.reshape(-1, x.size(-1))
    missing = 0 if x.dtype == torch.float32 and not mkl_is_slow() else -len(rows) % ROW_STEP
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_rows(like)` on a result."""
    count = like.shape[:-1].numel()
    return (rows if len(rows) == count else rows[:count]).view(*like.shape[:-1], rows.size(-1))


def _by_blocks(rows: Tensor, weight: Tensor) -> Tensor:
    """A block of the weight for each thread. BLAS would leave so thin a product to one thread."""
    count = min(max(2, torch.get_num_threads()), len(weight))
    whole = len(weight) // count * count
    blocks = weight[:whole].unflatten(0, (count, -1))
    out = torch.bmm(blocks, rows.T.expand(count, -1, -1)).flatten(0, 1)  # (outputs, rows)
    if whole < len(weight):
        out = torch.cat([out, weight[whole:] @ rows.T])
    return out.T.contiguous()


def _linear_trials(module: nn.Linear, config: ModelConfig) -> list[Arguments]:
    vectors = trial_vectors(module.in_features)
    return [(vectors,), (vectors[0],), (torch.randn(FEW_ROWS + 1, module.in_features),)]


def _without_table(module: LMHead) -> LMHead:
    module = readable_copy(module)
    module._modules.pop("tokens", None)
    return module


def _unembed_trials(module: LMHead, config: ModelConfig) -> list[Arguments]:
    return [(trial_vectors(config.width), nn.Linear(config.width, 67, bias=False))]


LINEAR = Kernel(
    "matrix product",
    "torch's nn.Linear",
    nn.Linear,
    "forward",
    linear,
    _linear_trials,
    smaller=lambda module: nn.Linear(128, SMALL // 128 + 1, module.bias is not None),
)
UNEMBED = Kernel(
    "unembedding",
    "`LMHead.unembed` in model/embeddings.py",
    LMHead,
    "unembed",
    unembed,
    _unembed_trials,
    smaller=_without_table,
)
