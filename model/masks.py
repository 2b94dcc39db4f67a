"""The attention mask: which keys each query may look at."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tfm.tokenizer.common.replaceable import replaceable


@replaceable
def causal_mask(queries: int, keys: int) -> Tensor:
    """True where a query may look at a key: at itself, and at all before it.

    The queries are the last tokens. Two new tokens after one cached token:   1 1 0
                                                                              1 1 1
    """
    return torch.ones(queries, keys, dtype=torch.bool).tril(diagonal=keys - queries)


@dataclass
class Mask:
    """Hides padding, other texts in the same row and, if `causal`, the future."""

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
        allowed = self._same_text()
        if not self.causal:
            return allowed
        past = causal_mask(self.queries, self.keys)
        if self.queries == 1 and past.all():  # one new token, as in generation
            return allowed
        past = past.to(self.device)
        if allowed is None:
            return past
        # Leading padding may look at itself, because a softmax over nothing is NaN.
        key = torch.arange(self.keys, device=self.device)
        itself = key == key[-self.queries :, None]
        return past & (allowed | itself)

    def _same_text(self) -> Tensor | None:
        """False for a key that is padding, or that belongs to another text of a packed row."""
        if self.documents is not None:
            return self.documents[:, None, -self.queries :, None] == self.documents[:, None, None]
        if self.attention_mask is not None:
            return self.attention_mask[:, None, None, :]
        return None
