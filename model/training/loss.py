"""The loss: how surprised the network is by the right tokens, in nats."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.training.data.batches import IGNORED, Batch
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import Notify, ignore

_LOGITS_AT_ONCE = 2**25


def hidden_states(network: Transformer, batch: Batch) -> Tensor:
    """(rows × tokens, width). Padding on the right needs no mask under a causal one."""
    memory = None
    if batch.source is not None:
        memory = network.encode(batch.source, batch.source_mask)
    return network.hidden(batch.ids, memory=memory).flatten(0, 1)


def token_losses(
    network: Transformer, hidden: Tensor, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """The loss at each position. Smoothing changes its gradient, but not the value shown."""
    rows = max(1, _LOGITS_AT_ONCE // network.config.vocab_size) if hidden.is_cpu else len(hidden)
    losses = []
    for states, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
        log_probabilities = network.logits(states).float().log_softmax(dim=-1)
        loss = F.nll_loss(log_probabilities, wanted, ignore_index=IGNORED, reduction="none")
        if smoothing:
            uniform = -log_probabilities.mean(dim=-1) * (wanted != IGNORED)
            smoothed = torch.lerp(loss, uniform, smoothing)
            loss = smoothed + (loss - smoothed).detach()
        losses.append(loss)
    return torch.cat(losses)


def plain_loss(network: Transformer, batch: Batch, smoothing: float = 0.0) -> Tensor:
    """The sum over the batch's targets."""
    hidden, targets = hidden_states(network, batch), batch.targets.flatten()
    if hidden.is_cpu and batch.count < len(targets):  # a GPU would stall to find the rows
        hidden, targets = hidden[targets != IGNORED], targets[targets != IGNORED]
    return token_losses(network, hidden, targets, smoothing).sum()


class Loss(nn.Module):
    """Batch → summed loss. It is a module so that DistributedDataParallel can wrap it."""

    def __init__(
        self,
        network: Transformer,
        dtype: torch.dtype,
        *,
        kernels: bool = True,
        notify: Notify = ignore,
    ) -> None:
        super().__init__()
        self.network = network
        self.dtype = dtype

    def forward(self, batch: Batch, smoothing: float = 0.0, exact: bool = False) -> Tensor:
        """`exact` keeps to float32, whatever the precision of training."""
        mixed_precision = self.dtype != torch.float32 and not exact
        with (
            torch.autocast(batch.ids.device.type, self.dtype) if mixed_precision else nullcontext()
        ):
            return plain_loss(self.network, batch, smoothing)
