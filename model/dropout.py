"""Dropout (Srivastava et al. 2014): training sets some values to zero at random, so that the
network cannot rely on any one of them and is slower to memorise its text.
"""

import functools

import torch
from torch import Tensor, nn

WINDOWS = 2**20  # so many different masks that a run seldom draws one twice


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.generator: torch.Generator | None = None  # by default, torch's own

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return x
        if not x.is_cpu:
            return x * _mask(torch.rand(x.shape, device=x.device), self.rate).to(x.dtype)
        # A CPU draws random numbers 80 times as slowly as it multiplies. So it draws one long mask
        # once, and takes a random window on that.
        long_mask = _long_mask(self.rate, x.dtype, 2 ** (x.numel() + WINDOWS).bit_length())
        start = int(torch.randint(WINDOWS, (), generator=self.generator))
        return x * long_mask[start : start + x.numel()].view(x.shape)


def _mask(uniform: Tensor, rate: float) -> Tensor:
    """0 for a value that is dropped. The others are scaled up, which keeps the mean the same."""
    return (uniform < 1 - rate) / (1 - rate)


@functools.lru_cache(maxsize=4)
def _long_mask(rate: float, dtype: torch.dtype, length: int) -> Tensor:
    """The generator has a fixed seed, so a resumed run finds the same mask."""
    return _mask(torch.rand(length, generator=torch.Generator()), rate).to(dtype)
