"""Sampled softmax (Jean et al. 2015): a cheaper loss, in which only some tokens compete.

In a small model, scoring the whole vocabulary is half of a step's work. Here each target has to
beat only a few random tokens and the other targets in its part of the batch (in-batch negatives).
Common tokens are candidates more often than rare ones, so each logit gets the logQ correction:
−ln(the chance that its token is a candidate). With it, the model learns nearly the same
probabilities as from the whole softmax.
"""

import numpy as np
import torch
from torch import Tensor

from tfm.model.data.batches import Batch
from tfm.model.evaluation.loss import Candidates, fastest_loss, hidden_states
from tfm.model.transformer import Transformer

RANDOM_TOKENS = 200  # so that a token which is never a target still learns that it is unlikely
_CHECKED_TARGETS = 32  # more would steady the logged loss, and cost time


def sampled_cross_entropy(
    network: Transformer, batch: Batch, frequencies: np.ndarray, smoothing: float
) -> Tensor:
    """A loss whose gradient is the sampled softmax's, and whose value, for the log, estimates the
    whole softmax's.
    """
    loss_of = fastest_loss(network)
    hidden, targets = hidden_states(network, batch), batch.targets.flatten()
    candidates, indices = draw_candidates(targets, frequencies)
    loss = loss_of(network, hidden, indices, smoothing, candidates)
    # With fewer rivals the loss is lower. A few targets are scored both ways, to see by how much.
    with torch.no_grad():
        few = torch.linspace(0, len(targets) - 1, min(_CHECKED_TARGETS, len(targets))).long()
        whole = loss_of(network, hidden[few], targets[few], 0.0, None)
        sampled = loss_of(network, hidden[few], indices[few], 0.0, candidates)
    return loss + (whole - sampled) * (len(targets) / len(few))


def draw_candidates(targets: Tensor, frequencies: np.ndarray) -> tuple[Candidates, Tensor]:
    """The candidates, and each target's index among them. `frequencies` sum to 1."""
    ids = targets.cpu().numpy()
    random = np.random.default_rng(ids.sum())  # it follows from the batch, so a run can be repeated
    share = min(1.0, RANDOM_TOKENS / len(frequencies))
    is_candidate = random.random(len(frequencies)) < share
    is_candidate[ids] = True
    tokens = np.flatnonzero(is_candidate)
    # A token is left out only if the random draw misses it and no other target is that token.
    chance = 1 - (1 - share) * (1 - frequencies[tokens]) ** (len(ids) - 1)
    arrays = (tokens, -np.log(chance, dtype=np.float32), np.searchsorted(tokens, ids))
    kept, correction, indices = (torch.from_numpy(array).to(targets.device) for array in arrays)
    return (kept, correction), indices
