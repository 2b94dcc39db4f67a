"""Which keys each query may look at."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass
class Mask:
    """Hides padding and, if `causal`, the future. The queries are the last of the keys.

    Two new tokens after one cached token, causal:   1 1 0
                                                     1 1 1
    """

    queries: int
    keys: int
    device: torch.device
    causal: bool = False
    real: Tensor | None = None  # (batch, keys): False at padding

    @property
    def is_triangle(self) -> bool:
        """True for the plain causal mask, which fused kernels apply without being given it."""
        return self.causal and self.real is None and self.queries == self.keys

    @cached_property
    def allowed(self) -> Tensor | None:
        """Booleans that broadcast to (batch, heads, queries, keys); None if nothing is hidden."""
        real = None if self.real is None else self.real[:, None, None, :]
        if not self.causal or self.queries == 1:
            return real
        key = torch.arange(self.keys, device=self.device)
        query = key[-self.queries :, None]
        if real is None:
            return key <= query
        # Leading padding may look at itself, because a softmax over nothing is NaN.
        return (key <= query) & real | (key == query)
