"""The loss that training lowers: how surprised the network is by the tokens that came next."""

from torch import Tensor

from tfm.tokenizer.common.replaceable import replaceable


@replaceable
def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean of −ln p, where p is the probability that a row's softmax gives to its target."""
    log_probabilities = logits.log_softmax(dim=-1)  # the same as logits − logsumexp(logits)
    of_targets = log_probabilities.gather(1, targets[:, None])  # one from each row
    return -of_targets.mean()
