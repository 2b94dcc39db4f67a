"""How likely a network finds the right tokens. Every objective's loss is built on this.

A token to which the network gave probability p has the log-probability ln p, and costs −ln p nats.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.cache import KVCache
from tfm.model.data.batches import IGNORED, Batch
from tfm.model.loss import cross_entropy
from tfm.model.transformer import Transformer

LOGITS_AT_ONCE = 2**25  # 128 MB, where a whole batch's logits could take gigabytes

Candidates = tuple[Tensor, Tensor]  # the only tokens that compete, and what to add to their logits


def log_probabilities(network: Transformer, batch: Batch) -> Tensor:
    """(rows, tokens): the log-probability of each target, and 0 where it is IGNORED."""
    hidden, targets, places = _scored(network, batch)
    chosen = _log_probabilities_of(network, hidden, targets)
    return chosen.new_zeros(batch.targets.numel()).index_copy(0, places, chosen).view_as(batch.ids)


def summed_cross_entropy(network: Transformer, batch: Batch, smoothing: float = 0.0) -> Tensor:
    """The loss of next-token prediction, which equals `-log_probabilities(...).sum()`."""
    hidden, targets, _ = _scored(network, batch)
    if torch.is_grad_enabled() or fastest_loss(network) is not summed_loss:
        return fastest_loss(network)(network, hidden, targets, smoothing)
    # `cross_entropy` may be a learner's own, and a mistake in it must not improve the score.
    return -_log_probabilities_of(network, hidden, targets).sum()


def fastest_loss(network: Transformer) -> Callable[..., Tensor]:
    """`summed_loss`, or the kernel that was found to equal it for this network."""
    return vars(network).get("loss_kernel", summed_loss)


def hidden_states(network: Transformer, batch: Batch) -> Tensor:
    """(rows × tokens, width). Padding is on the right, where the causal mask hides it already."""
    if batch.shared_prefix:
        return _after_shared_prefix(network, batch).flatten(0, 1)
    memory = None
    if batch.source is not None:
        memory = network.encode(batch.source, batch.source_mask)
    hidden = network.hidden(
        batch.ids,
        batch.attention_mask,
        segments=batch.segments,
        memory=memory,
        positions=batch.positions,
    )
    return hidden.flatten(0, 1)


def _after_shared_prefix(network: Transformer, batch: Batch) -> Tensor:
    """Conversations open with the same system message, which need go through the network only once.

    The rows find its keys and values in a KV cache, and their gradients flow back through that.
    """
    rows, cache = len(batch.ids), KVCache(network.config.layers)
    start = network.hidden(batch.ids[:1, : batch.shared_prefix], cache=cache)
    cache.select(batch.ids.new_zeros(rows))
    rest = network.hidden(batch.ids[:, batch.shared_prefix :], cache=cache)
    return torch.cat([start.expand(rows, -1, -1), rest], dim=1)


def summed_loss(
    network: Transformer,
    hidden: Tensor,
    targets: Tensor,
    smoothing: float,
    candidates: Candidates | None = None,
) -> Tensor:
    """The training loss of some hidden states (tokens, width) and their targets (tokens,).

    Label smoothing spreads a share of the target over the whole vocabulary. Here it changes the
    gradient but not the value, so that training and validation losses can be compared.
    With `candidates`, each target is an index among them, and only they share in the smoothing: see
    objectives/support/sampled_softmax.py.
    """
    total = hidden[:0].float().sum()  # zero, with a gradient even if there are no targets
    for logits, wanted in _logits_in_parts(network, hidden, targets):
        if candidates is not None:
            tokens, correction = candidates
            logits = logits[:, tokens] + correction
        if len(wanted):
            loss = cross_entropy(logits, wanted) * len(wanted)
            if smoothing:
                uniform = -logits.log_softmax(dim=-1).mean(dim=-1).sum()
                smoothed = torch.lerp(loss, uniform, smoothing)
                loss = smoothed + (loss - smoothed).detach()
            total = total + loss
    return total


def _log_probabilities_of(network: Transformer, hidden: Tensor, targets: Tensor) -> Tensor:
    parts = _logits_in_parts(network, hidden, targets)
    return -torch.cat([F.cross_entropy(*part, reduction="none") for part in parts])


def _logits_in_parts(
    network: Transformer, hidden: Tensor, targets: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    rows = max(1, LOGITS_AT_ONCE // network.config.vocab_size)
    for states, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
        yield network.logits(states).float(), wanted


def _scored(network: Transformer, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden states and targets that are scored, and their places. Only these need logits."""
    hidden, targets = hidden_states(network, batch), batch.targets.flatten()
    if batch.count == len(targets):
        return hidden, targets, torch.arange(batch.count, device=targets.device)
    # Sorting puts the scored places first. `nonzero` would make the CPU wait for a GPU's count.
    places = (targets == IGNORED).byte().argsort(stable=True)[: batch.count]
    return hidden.index_select(0, places), targets[places], places
