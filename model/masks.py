"""The attention mask: which keys each query may look at."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass
class Mask:
    """Hides padding and, if `causal`, the future. The queries are the last tokens among the keys.

    Two new tokens after one cached token, causal:   1 1 0
                                                     1 1 1
    """

    queries: int
    keys: int
    device: torch.device
    causal: bool = False
    attention_mask: Tensor | None = None  # (batch, keys): False at padding
    bias: Tensor | None = None  # (1, heads, queries, keys): added to the scores, as T5 does
    documents: Tensor | None = None  # (batch, keys): in a packed row, which text a token is from

    @property
    def is_triangle(self) -> bool:
        """True for the plain causal mask, which fused kernels apply without being given it."""
        plain = self.attention_mask is None and self.documents is None
        return self.causal and plain and self.queries == self.keys

    @cached_property
    def allowed(self) -> Tensor | None:
        """Booleans that broadcast to (batch, heads, queries, keys); None if nothing is hidden."""
        is_token = None if self.attention_mask is None else self.attention_mask[:, None, None, :]
        if not self.causal or self.queries == 1:
            return is_token
        key = torch.arange(self.keys, device=self.device)
        query = key[-self.queries :, None]
        if self.documents is not None:  # each text sees only itself
            return (key <= query) & (self.documents[:, query] == self.documents[:, None])[:, None]
        if is_token is None:
            return key <= query
        # Leading padding may look at itself, because a softmax over nothing is NaN.
        return (key <= query) & is_token | (key == query)
