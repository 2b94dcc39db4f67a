"""Prompts as tensors, and the one forward pass over them that every explanation hooks into."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tfm.model.cache import KVCache
from tfm.model.config import ModelConfig
from tfm.model.hooks import Hooks
from tfm.model.inspection.prediction.heads import predicting_stack
from tfm.model.inspection.prediction.prompt import Prompt
from tfm.model.storage.run import Model

# Tokens × layers × width in one pass. For GPT-2 that is 540 tokens: enough to keep the matrix
# products efficient, while the activations kept for a gradient stay near 0.5 GB.
ACTIVATIONS_AT_ONCE = 5_000_000

Start = tuple[int, Tensor]  # a layer, and the residual stream that enters it


@dataclass(frozen=True)
class Batch:
    """Padding is on the left, so that a decoder's prompts all end in the last column."""

    model: Model
    ids: Tensor  # (rows, tokens)
    mask: Tensor  # False at padding
    places: Tensor  # (rows,): the column of each prediction
    segments: Tensor | None = None
    source: Tensor | None = None  # what a translator's encoder reads
    source_mask: Tensor | None = None
    skipped: int = 0  # the first columns are not run again, since `prefix` holds their keys
    prefix: KVCache | None = None

    @classmethod
    def of(cls, model: Model, prompts: Sequence[Prompt]) -> "Batch":
        ids, mask = _padded(model, [prompt.tokens.ids for prompt in prompts])
        places = ids.new_tensor([ids.size(1) - len(p.tokens) + p.place for p in prompts])
        if prompts[0].segments is not None:
            segments, _ = _padded(model, [p.segments or [] for p in prompts])
            return cls(model, ids, mask, places, segments)
        if prompts[0].target is None:
            return cls(model, ids, mask, places)
        source, source_mask = _padded(model, [p.text.ids for p in prompts])
        return cls(model, ids, mask, places, source=source, source_mask=source_mask)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def text(self) -> Tensor:
        return self.ids if self.source is None else self.source

    @property
    def tokens_run(self) -> int:
        """For each row."""
        return self.ids.size(1) - self.skipped + (0 if self.source is None else self.text.size(1))

    def hidden(self, hooks: Hooks | None = None, start: Start | None = None) -> Tensor:
        """The last states, (rows, tokens that are run, width)."""
        network, memory, cache = self.model.network, None, None
        if self.source is not None:
            memory = network.encode(self.source, self.source_mask, hooks=hooks)
        if self.prefix is not None:  # a copy, because a pass adds to its cache
            cache = copy.deepcopy(self.prefix)
        ids = self.ids[:, self.skipped :]
        given: dict[str, Any] = {"segments": self.segments, "memory": memory, "cache": cache}
        if start is None:
            return network.hidden(ids, self.mask, **given, hooks=hooks)
        stack, (layer, stream) = predicting_stack(network.config), start
        _, inputs = network.embed(stack, ids, self.mask, **given, hooks=hooks)
        return network.get_submodule(stack)(stream, inputs, first_layer=layer)

    def logits(self, hooks: Hooks | None = None, start: Start | None = None) -> Tensor:
        """(rows, possible answers), at the place of each prediction."""
        return answer_logits(self.model, self.at_places(self.hidden(hooks, start)))

    def at_places(self, states: Tensor) -> Tensor:
        return states[torch.arange(len(self)), self.places - self.skipped]

    @torch.no_grad()
    def record(self, points: Iterable[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and the value at each of these hook points."""
        seen: dict[str, Tensor] = {}
        hooks = {name: lambda value, name=name: seen.__setitem__(name, value) for name in points}
        return self.logits(hooks), seen

    def repeated(self, times: int) -> "Batch":
        """A batch of one prompt, in as many rows as there are experiments to run on it."""
        rows, prefix = self.places.new_zeros(times), copy.deepcopy(self.prefix)
        if prefix is not None:
            prefix.select(rows)
        tensors: dict[str, Any] = {
            name: x[rows] for name, x in vars(self).items() if isinstance(x, Tensor)
        }
        return dataclasses.replace(self, prefix=prefix, **tensors)


@torch.no_grad()
def paired(model: Model, texts: Sequence[Prompt], others: Sequence[Prompt]) -> tuple[Batch, Batch]:
    """Two batches that line up.

    A decoder never looks ahead, so up to their first difference both compute the same numbers,
    and patching there would change nothing. Those columns run once, into a KV cache.
    """
    first, second = Batch.of(model, texts), Batch.of(model, others)
    same = int((first.text != second.text).any(dim=0).nonzero()[0])
    if model.config.architecture != "decoder" or same == 0:
        return first, second
    prefix = KVCache(model.config.layers)
    model.network.hidden(first.ids[:, :same], first.mask[:, :same], cache=prefix)
    return (
        dataclasses.replace(first, skipped=same, prefix=prefix),
        dataclasses.replace(second, skipped=same, prefix=prefix),
    )


def answer_logits(model: Model, states: Tensor) -> Tensor:
    """Of each label or token. A network may have rows for ids that its tokenizer lacks."""
    answers = len(model.config.labels) or model.tokenizer.vocab_size
    return model.network.logits(states)[..., :answers]


def rows_at_once(config: ModelConfig, tokens: int) -> int:
    return max(1, ACTIVATIONS_AT_ONCE // (tokens * config.layers * config.width))


def _padded(model: Model, rows: list[list[int]]) -> tuple[Tensor, Tensor]:
    device, longest = model.network.device, max(map(len, rows))
    ids = torch.tensor([[0] * (longest - len(row)) + row for row in rows], device=device)
    padding = torch.tensor([longest - len(row) for row in rows], device=device)
    return ids, torch.arange(longest, device=device) >= padding[:, None]
