"""Samples from a network that is being trained, for reinforcement learning."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tfm.model.inference.prompts import Prompt
from tfm.model.inference.sampling import sample_whole
from tfm.model.inference.settings import Sampling
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.lora import has_adapter, merged
from tfm.model.storage.run import Model
from tfm.model.storage.weights import build_network
from tfm.model.transformer import Transformer
from tfm.tokenizer.tokenizer import Tokenizer


class Rollout(NamedTuple):
    ids: list[int]  # every token that was drawn, with the end token if the model wrote it
    text: str  # without the end token


def whole_weights(network: Transformer) -> dict[str, Tensor]:
    """The weights, not copied. Under FSDP they are gathered, so every rank must call this."""
    weights: dict[str, Any] = network.state_dict()
    return {n: w.full_tensor() if hasattr(w, "full_tensor") else w for n, w in weights.items()}


def for_inference(network: Transformer, compiled: bool = False) -> Transformer:
    """An ordinary network with the current weights: no dropout, no adapters and no wrappers."""
    plain = build_network(network.config, merged(whole_weights(network)))
    return with_kernels(plain, new_tokens=sys.maxsize if compiled else 0)


def frozen_copy(network: Transformer, saved: dict[str, Tensor]) -> Transformer:
    """The network as it was before training. What is needed to make it again is put in `saved`.

    With LoRA that is nothing: the frozen weights are still there, and are shared.
    """
    weights = whole_weights(network)
    if has_adapter(weights):
        weights = {name: weight for name, weight in weights.items() if not has_adapter([name])}
    else:
        for name, weight in weights.items():
            key = f"reference/{name}"
            first = saved[key].to(weight.device) if key in saved else weight.clone()
            saved[key] = weights[name] = first
    return with_kernels(build_network(network.config, weights))


class Rollouts:
    """Draws from a network's current weights, by the code of `tfm generate`.

    The network stays in training mode, and torch's random numbers are not used.
    """

    def __init__(self, network: Transformer, tokenizer: Tokenizer, compiled: bool = False) -> None:
        """`compiled` uses the CPU's compiled decode step, which only a long run repays."""
        self._network, self._model = network, Model(for_inference(network, compiled), tokenizer)

    def sample(
        self, prompts: Sequence[Sequence[int]], group_size: int, sampling: Sampling
    ) -> list[list[Rollout]]:
        """`group_size` continuations of each prompt, drawn in one batch."""
        own = self._model.network.state_dict()
        for name, weight in merged(whole_weights(self._network)).items():
            if weight.data_ptr() != own[name].data_ptr():  # shared, except with LoRA or FSDP
                own[name].copy_(weight)
        rows = (ids for ids in prompts for _ in range(group_size))
        # Each continuation gets random numbers of its own.
        starts = [Prompt(list(ids), sample=number) for number, ids in enumerate(rows)]
        found = [
            Rollout(one.ids if one.end_id is None else [*one.ids, one.end_id], one.text)
            for one in sample_whole(self._model, starts, sampling)
        ]
        return [found[start : start + group_size] for start in range(0, len(found), group_size)]
