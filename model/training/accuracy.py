"""The share of answers that a model gets right, for a list whose items end in one."""

from collections.abc import Iterable

import torch

from tfm.model.training.data.batches import IGNORED, Batch
from tfm.model.training.loss import LOGITS_AT_ONCE, hidden_states
from tfm.model.transformer import Transformer


@torch.inference_mode()
def accuracy(network: Transformer, batches: Iterable[Batch]) -> float:
    """An answer is right if each of its tokens, and the end token, is the model's first choice.

    That is exactly when `generate --temperature 0` would write it, but it takes only one pass.
    """
    right = total = 0
    for batch in batches:
        batch = batch.to(network.device)
        scored = batch.targets != IGNORED
        hidden = hidden_states(network, batch)[scored.flatten()]
        parts = hidden.split(max(1, LOGITS_AT_ONCE // network.config.vocab_size))
        written = batch.targets.clone()
        written[scored] = torch.cat([network.logits(part).argmax(dim=-1) for part in parts])
        right += int((written == batch.targets).all(dim=1).sum())
        total += len(written)
    return right / total
