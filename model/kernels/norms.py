"""Equal `RMSNorm.forward` and `LayerNorm.forward` in model/norms.py."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.config import ModelConfig
from tfm.model.kernels.checking import Arguments, Kernel, trial_vectors
from tfm.model.norms import LayerNorm, RMSNorm


def rms_norm(module: RMSNorm, x: Tensor) -> Tensor:
    if not x.is_cpu:
        return F.rms_norm(x.float(), module.weight.shape, module.weight, module.eps)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(x, module.weight.to(x.dtype), module.eps)
    return (x * _inverse_rms(x, module.eps)).mul_(module.weight)


def layer_norm(module: LayerNorm, x: Tensor) -> Tensor:
    return F.layer_norm(x.float(), module.weight.shape, module.weight, module.bias, module.eps)


class _RMSNorm(torch.autograd.Function):
    """Autograd makes a pass over memory for each operation. This gradient takes far fewer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _inverse_rms(x, eps)
        normed = x * scale
        ctx.save_for_backward(normed, scale, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, scale, weight = ctx.saved_tensors
        product = grad * normed
        # Making x longer changes nothing, so that part of the gradient is taken out.
        along = (product @ weight)[..., None]
        x_grad = (grad * weight).addcmul_(normed, along, value=-1 / len(weight)).mul_(scale)
        return x_grad, product.flatten(0, -2).sum(dim=0), None


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
    return length.square_().div_(x.size(-1)).add_(eps).rsqrt_().to(x.dtype)


def _trials(module: RMSNorm | LayerNorm, config: ModelConfig) -> list[Arguments]:
    return [(trial_vectors(len(module.weight)),)]


RMS_NORM = Kernel("norm", "`RMSNorm` in model/norms.py", RMSNorm, "forward", rms_norm, _trials)
LAYER_NORM = Kernel(
    "norm", "`LayerNorm` in model/norms.py", LayerNorm, "forward", layer_norm, _trials
)
