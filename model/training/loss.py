"""The cross-entropy loss: how surprised the network is by the right tokens, in nats.

A token to which the network gave probability p costs −ln p.
"""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.cache import KVCache
from tfm.model.kernels.loss import SummedLoss, choose_loss
from tfm.model.kernels.switch import add_training_kernels
from tfm.model.training.data.batches import IGNORED, Batch
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import Notify, ignore

LOGITS_AT_ONCE = 2**25  # 128 MB, where a whole batch's logits could take gigabytes


def hidden_states(network: Transformer, batch: Batch) -> Tensor:
    """(rows × tokens, width). Padding is on the right, where the causal mask hides it already."""
    if batch.shared:
        return _after_shared_start(network, batch).flatten(0, 1)
    memory = None
    if batch.source is not None:
        memory = network.encode(batch.source, batch.source_mask)
    return network.hidden(batch.ids, memory=memory, positions=batch.positions).flatten(0, 1)


def _after_shared_start(network: Transformer, batch: Batch) -> Tensor:
    """Conversations open with the same system message, which need go through the network only once.

    The rows find its keys and values in a KV cache, and their gradients flow back through that.
    """
    rows, cache = len(batch.ids), KVCache(network.config.layers)
    start = network.hidden(batch.ids[:1, : batch.shared], cache=cache)
    cache.select(batch.ids.new_zeros(rows))
    rest = network.hidden(batch.ids[:, batch.shared :], cache=cache)
    return torch.cat([start.expand(rows, -1, -1), rest], dim=1)


def token_losses(
    network: Transformer, hidden: Tensor, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """The loss at each position, and 0 where the target is IGNORED.

    Label smoothing spreads a share of the target over the whole vocabulary. Here it changes the
    gradient but not the value, so that training and validation losses can be compared.
    """
    rows = max(1, LOGITS_AT_ONCE // network.config.vocab_size)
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


def summed_loss(network: Transformer, hidden: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return token_losses(network, hidden, targets, smoothing).sum()


class Loss(nn.Module):
    """The forward pass and the loss. It is a module so that DistributedDataParallel can wrap it."""

    def __init__(
        self,
        network: Transformer,
        dtype: torch.dtype = torch.float32,
        *,
        device: torch.device | None = None,
        kernels: bool = True,
        compiled: bool = False,
        notify: Notify = ignore,
    ) -> None:
        """`device` is where the network will train, if it has not been moved there yet.

        `compiled` adds the CPU's compiled kernels, which take half a second to load.
        """
        super().__init__()
        self.network, self.dtype = network, dtype
        self.summed_loss: SummedLoss = summed_loss
        device = device or network.device
        if kernels:
            on_cpu = device.type == "cpu" and dtype != torch.float16  # fp16 loses small numbers
            add_training_kernels(network, device, dtype, compiled and on_cpu, notify)
            if on_cpu:
                self.summed_loss = choose_loss(summed_loss, network, compiled, notify)

    def forward(self, batch: Batch, smoothing: float = 0.0, exact: bool = False) -> Tensor:
        """The sum over the batch's targets. `exact` keeps to float32, whatever `dtype` is."""
        mixed_precision = self.dtype != torch.float32 and not exact
        with (
            torch.autocast(batch.ids.device.type, self.dtype) if mixed_precision else nullcontext()
        ):
            hidden, targets = hidden_states(self.network, batch), batch.targets.flatten()
            if hidden.is_cpu and batch.count < len(targets):  # a GPU would stall to find the rows
                scored = (targets != IGNORED).nonzero()[:, 0]
                hidden, targets = hidden.index_select(0, scored), targets[scored]
            return self.summed_loss(self.network, hidden, targets, smoothing)
