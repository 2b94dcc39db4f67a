"""Norms bring each token's vector to a standard length, so that no layer's input drifts in size.

Each ends with a learned `gain` for each dimension. `eps` keeps a vector of zeros from being divided
by zero. The modules compute in float32, because the squares of 16-bit numbers can overflow.
"""

import torch
from torch import Tensor, nn

from tfm.model.config import ModelConfig
from tfm.tokenizer.common.replaceable import replaceable


@replaceable
def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Give a vector a mean of 0 and a variance of 1 (Ba et al. 2016). GPT-2 and BERT use it."""
    centred = x - x.mean(dim=-1, keepdim=True)
    variance = centred.square().mean(dim=-1, keepdim=True)
    return centred / (variance + eps).sqrt() * gain + bias


@replaceable
def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Divide a vector by its root mean square (Zhang and Sennrich 2019). Llama and T5 use it."""
    mean_square = x.square().mean(dim=-1, keepdim=True)
    return x / (mean_square + eps).sqrt() * gain


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x.float(), self.weight, self.bias, self.eps)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.float(), self.weight, self.eps)


def make_norm(config: ModelConfig) -> nn.Module:
    kind = {"layer": LayerNorm, "rms": RMSNorm, "none": nn.Identity}[config.norm]
    return kind(config.width, config.norm_eps)
