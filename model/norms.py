"""Norms bring each token's vector to a standard length, so that no layer's input drifts in size.

Both compute in float32, because the squares of 16-bit numbers can overflow.
"""

import torch
from torch import Tensor, nn

from tfm.model.config import ModelConfig


class RMSNorm(nn.Module):
    """Divides a vector by its root mean square (Zhang and Sennrich 2019). Llama and T5 use it."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps  # keeps a vector of zeros from being divided by zero
        self.weight = nn.Parameter(torch.ones(width))  # a learned gain for each dimension

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        mean_square = x.square().mean(dim=-1, keepdim=True)
        return x / (mean_square + self.eps).sqrt() * self.weight


class LayerNorm(nn.Module):
    """Gives a vector a mean of 0 and a variance of 1 (Ba et al. 2016). GPT-2 and BERT use it."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        centred = x - x.mean(dim=-1, keepdim=True)
        variance = centred.square().mean(dim=-1, keepdim=True)
        return centred / (variance + self.eps).sqrt() * self.weight + self.bias


def make_norm(config: ModelConfig) -> nn.Module:
    kind = RMSNorm if config.norm == "rms" else LayerNorm
    return kind(config.width, config.norm_eps)
