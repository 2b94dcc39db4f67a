"""Parts that stand in for the Transformer's own, so that an experiment can show what those are for.

    --no-residual    each sub-layer replaces the residual stream, and does not add to it
    --mixer lstm     an LSTM takes the place of attention

The other switches (--norm none, --no-scale-scores, --no-causal-mask) only leave a step out, and
need no code of their own.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tfm.model.cache import LayerCache
from tfm.model.config import ModelConfig
from tfm.model.hooks import HookPoints
from tfm.model.layers import Block
from tfm.model.masks import Mask


class BlockWithoutResidual(Block):
    def _add(
        self,
        residual: Tensor,
        sublayer: Callable[[Tensor], Tensor],
        norm: nn.Module,
        hook: HookPoints,
        reads: Tensor | None = None,
    ) -> Tensor:
        x = hook("input", norm(residual) if self.pre_norm else residual)
        x = self.dropout(hook("output", sublayer(x)))
        return x if self.pre_norm else norm(x)


class Recurrence(nn.Module):
    """An LSTM (Hochreiter and Schmidhuber 1997) with as many parameters as attention has.

    It reads the tokens one by one, and all that it knows of the earlier ones is in a state of
    fixed size. The rest of the block stays as it is, so a comparison tests only this difference.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.lstm = nn.LSTM(config.width, config.lstm_width, batch_first=True)
        self.output = nn.Linear(config.lstm_width, config.width, bias=False)

    def forward(
        self, x: Tensor, mask: Mask, *, cache: LayerCache | None = None, **unused: Any
    ) -> Tensor:
        """(batch, tokens, width) → (batch, tokens, width)"""
        new_tokens = x.size(1)
        if cache is not None:
            # The cache holds the inputs, not the state, so it can be cut and reordered as usual.
            x = cache.extend(x[:, None], x[:, None])[0][:, 0]
        with torch.autocast(x.device.type, enabled=False):  # few CPUs have a 16-bit LSTM
            states = self._read(x.float(), mask)
        return self.output(states[:, -new_tokens:])

    def _read(self, x: Tensor, mask: Mask) -> Tensor:
        """The state after each token. Padding is skipped, and each packed text starts afresh."""
        if mask.documents is not None:
            is_token = torch.ones_like(mask.documents, dtype=torch.bool)
            starts = mask.documents.diff(prepend=mask.documents[:, :1] - 1) != 0
        elif mask.attention_mask is not None:
            is_token = mask.attention_mask
            starts = is_token.cumsum(dim=1) == 1
        else:
            return self.lstm(x)[0]
        # Move each text to the start of a row of its own, read the rows, and move them back.
        starts = starts[is_token]
        row = starts.cumsum(dim=0) - 1
        column = torch.arange(len(row), device=x.device) - starts.nonzero()[row, 0]
        texts = x.new_zeros(int(row[-1]) + 1, int(column.max()) + 1, x.size(-1))
        texts[row, column] = x[is_token]
        states = x.new_zeros(*x.shape[:2], self.lstm.hidden_size)
        states[is_token] = self.lstm(texts)[0][row, column]
        return states


def apply_switches(network: Any) -> None:
    """Swap the parts of a new `Transformer` that its config asks for."""
    config = network.config
    for block in [module for module in network.modules() if isinstance(module, Block)]:
        if not config.residual:
            block.__class__ = BlockWithoutResidual
        if config.mixer == "lstm":
            block.add_module("attention", Recurrence(config))


def adapt_initial_weights(
    weights: dict[str, Tensor], config: ModelConfig, random: torch.Generator
) -> None:
    """Give a switched model a sound start, so that it fails only for the reason under test."""
    for name, weight in weights.items():
        if not config.residual and name.endswith((".output.weight", ".down.weight")):
            # These usually start at zero. Without a residual stream, nothing would get past them.
            weight.normal_(std=1 / math.sqrt(weight.size(1)), generator=random)
        elif ".lstm.bias_" in name:
            weight.zero_()
            if ".bias_ih" in name:
                # The second quarter is the forget gate's. At zero, the LSTM would lose half of its
                # state at every token; one is the usual remedy (Jozefowicz et al. 2015).
                weight.chunk(4)[1].fill_(1)
