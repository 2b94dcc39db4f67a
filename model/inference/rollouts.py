"""Samples from a network that is being trained, for reinforcement learning."""

import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tfm.model.inference.prompts import Prompt
from tfm.model.inference.sampling import sample_whole
from tfm.model.inference.settings import Sampling
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.run import Model
from tfm.model.transformer import Transformer
from tfm.tokenizer.tokenizer import Tokenizer


class Rollout(NamedTuple):
    ids: list[int]  # every token that was drawn, with the end token if the model wrote it
    text: str  # without the end token


def sample_groups(
    network: Transformer,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    group_size: int,
    sampling: Sampling,
    compiled: bool = False,
) -> list[list[Rollout]]:
    """`group_size` continuations of each prompt, drawn in one batch from the current weights.

    The network stays in training mode, and torch's random numbers are not used. To draw from the
    model's own distribution, give `Sampling(temperature=1, max_tokens=..., seed=...)`.
    `compiled` uses the CPU's compiled decode step, which repays its loading in a long training.
    """
    # The copy shares the weights, and has no dropout.
    model = Model(with_kernels(network, new_tokens=sys.maxsize if compiled else 0), tokenizer)
    numbers = itertools.count()  # each continuation gets random numbers of its own
    starts = [Prompt(list(ids), sample=next(numbers)) for ids in prompts for _ in range(group_size)]
    rollouts = [
        Rollout(found.ids if found.end_id is None else [*found.ids, found.end_id], found.text)
        for found in sample_whole(model, starts, sampling)
    ]
    return [rollouts[start : start + group_size] for start in range(0, len(starts), group_size)]
