"""The one forward pass that every view hooks into.

batch = PromptBatch.of(model, [prompt])
batch.logits(hooks)                      at the place of each prediction
batch.record(points)                     the values at some hook points
batch.gradients(points, score)           and the gradients at them
batch.repeated(8).logits(hooks)          eight experiments side by side
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tfm.model.attention import MultiHeadAttention
from tfm.model.cache import KVCache
from tfm.model.config import ModelConfig
from tfm.model.hooks import Hook, Hooks
from tfm.model.inspection.heads import Kind, attention_name, stack_of
from tfm.model.inspection.prompt import Prompt
from tfm.model.kernels.packed import PackedLinear
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.run import Model
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import UsageError

# Tokens × layers × width in one pass. For GPT-2 that is 540 tokens: enough to keep the matrix
# products efficient, while the activations kept for a gradient stay near 0.5 GB.
ACTIVATIONS_AT_ONCE = 5_000_000

T = TypeVar("T")
Activations = dict[str, Tensor]  # by hook point


@dataclass(frozen=True)
class PromptBatch:
    """Prompts as tensors. Padding is on the left, so that a decoder's all end in one column."""

    model: Model
    ids: Tensor  # (rows, tokens)
    mask: Tensor | None  # False at padding
    places: Tensor  # (rows,): the column of each prediction
    segments: Tensor | None = None
    source: Tensor | None = None  # what a translator's encoder reads
    source_mask: Tensor | None = None
    prefix: KVCache | None = None  # the keys and values of the first columns, which are not run

    @classmethod
    def of(cls, model: Model, prompts: Sequence[Prompt]) -> "PromptBatch":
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
    def skipped(self) -> int:
        """How many columns the prefix stands for. Hooks see only the columns after them."""
        return 0 if self.prefix is None else self.prefix.length

    @property
    def tokens_run(self) -> int:
        """For each row."""
        return self.ids.size(1) - self.skipped + (0 if self.source is None else self.text.size(1))

    @torch.no_grad()
    def hidden(self, hooks: Hooks | None = None) -> Tensor:
        """The last states, (rows, tokens that are run, width)."""
        return self._forward(hooks)

    @torch.no_grad()
    def logits(self, hooks: Hooks | None = None) -> Tensor:
        """(rows, possible answers), at the place of each prediction."""
        return answer_logits(self.model, self.at_places(self.hidden(hooks)))

    def record(self, points: Iterable[str], hooks: Hooks | None = None) -> Activations:
        """A copy of the value at each of these hook points, after any hook on it."""
        seen: Activations = {}
        self.hidden(chain_hooks(hooks or {}, recording(points, seen)))
        return seen

    @torch.enable_grad()
    def gradients(
        self, points: Iterable[str], score: Callable[[Tensor], Tensor], hooks: Hooks | None = None
    ) -> Activations:
        """The gradient of each row's `score(logits)` at each hook point, after any hook on it."""
        zeros: Activations = {}

        def add_zero(name: str, value: Tensor) -> Tensor:
            # The gradient at a zero that is added is the value's own. Weights get no gradient.
            zeros[name] = torch.zeros_like(value, requires_grad=True)
            return value + zeros[name]

        hooks = chain_hooks(hooks or {}, {name: partial(add_zero, name) for name in points})
        scores = score(answer_logits(self.model, self.at_places(self._forward(hooks))))
        found = torch.autograd.grad(scores.sum(), list(zeros.values()), materialize_grads=True)
        return dict(zip(zeros, found, strict=True))

    def at_places(self, states: Tensor) -> Tensor:
        """(rows, tokens, width) → (rows, width): what the output head reads."""
        if takes_the_mean(self.model.config):
            return self.model.network.classifier.pool(states, self.mask)
        return states[torch.arange(len(self)), self.places - self.skipped]

    def repeated(self, times: int) -> "PromptBatch":
        """The rows again and again: once for each experiment that is to run on them."""
        rows = torch.arange(len(self), device=self.ids.device).repeat(times)
        tensors: dict[str, Any] = {
            name: x[rows] for name, x in vars(self).items() if isinstance(x, Tensor)
        }
        return dataclasses.replace(self, **tensors)

    def _forward(self, hooks: Hooks | None) -> Tensor:
        network, memory = self.model.network, None
        if self.source is not None:
            memory = network.encode(self.source, self.source_mask, hooks=hooks)
        ids, cache = self.ids[:, self.skipped :], copy.deepcopy(self.prefix)  # a pass extends it
        return network.hidden(
            ids, self.mask, segments=self.segments, memory=memory, cache=cache, hooks=hooks
        )


@torch.no_grad()
def with_shared_prefix(first: PromptBatch, second: PromptBatch) -> tuple[PromptBatch, PromptBatch]:
    """Two batches of one shape. A decoder runs the columns before their first difference now, into
    a KV cache, so that later passes skip them."""
    columns = int((first.text != second.text).any(dim=0).nonzero()[0])
    if columns == 0 or not is_causal(first.model.config):
        return first, second
    prefix = KVCache(first.model.config.layers)
    mask = None if first.mask is None else first.mask[:, :columns]
    first.model.network.hidden(first.ids[:, :columns], mask, cache=prefix)
    return dataclasses.replace(first, prefix=prefix), dataclasses.replace(second, prefix=prefix)


def recording(points: Iterable[str], seen: Activations) -> Hooks:
    """Hooks that fill `seen`. They keep copies, since a later hook may change a value in place."""

    def keep(name: str, value: Tensor) -> None:
        seen[name] = value.detach().clone()

    return {name: partial(keep, name) for name in points}


def chain_hooks(*tables: Hooks) -> Hooks:
    """Hooks on the same point run in this order, each on what the one before left."""

    def both(first: Hook, second: Hook, value: Tensor) -> Tensor | None:
        replaced = first(value)
        again = second(value if replaced is None else replaced)
        return replaced if again is None else again

    chained: dict[str, Hook] = {}
    for hooks in tables:
        for name, hook in hooks.items():
            chained[name] = partial(both, chained[name], hook) if name in chained else hook
    return chained


def in_passes(items: Sequence[T], config: ModelConfig, tokens: int) -> Iterator[list[T]]:
    """The items in groups that each fit in one pass, if an item takes a row of this many tokens."""
    size = max(1, ACTIVATIONS_AT_ONCE // (tokens * config.layers * config.width))
    return (list(items[i : i + size]) for i in range(0, len(items), size))


def frozen_with_kernels(model: Model) -> Model:
    """A faster copy that shares the weights. Gradients flow through them, but not into them."""
    if any(isinstance(module, PackedLinear) for module in model.network.modules()):
        raise UsageError("Packed weights have no gradients. Load the model without `quantize`.")
    network = with_kernels(model.network)
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.detach(), requires_grad=False))
    return dataclasses.replace(model, network=network)


def is_causal(config: ModelConfig) -> bool:
    """Whether a change to a token of the text leaves the earlier tokens' activations alone."""
    return config.architecture == "decoder" and config.causal_mask


def takes_the_mean(config: ModelConfig) -> bool:
    """Whether it is a classifier that reads the mean of all positions, and so has no one place."""
    return config.output_head == "classifier" and config.pooling == "mean"


def answer_logits(model: Model, states: Tensor) -> Tensor:
    """Of each label or token. A network may have rows for ids that its tokenizer lacks."""
    answers = len(model.config.labels) or model.tokenizer.vocab_size
    return model.network.logits(states)[..., :answers]


def attention_module(network: Transformer, kind: Kind, layer: int) -> MultiHeadAttention:
    module = network.get_submodule(f"{stack_of(kind)}.blocks.{layer}.{attention_name(kind)}")
    assert isinstance(module, MultiHeadAttention)
    return module


def to_numpy(value: Tensor) -> np.ndarray:
    return value.detach().float().cpu().numpy()


def _padded(model: Model, rows: list[list[int]]) -> tuple[Tensor, Tensor | None]:
    device, longest = model.network.device, max(map(len, rows))
    ids = torch.tensor([[0] * (longest - len(row)) + row for row in rows], device=device)
    if min(map(len, rows)) == longest:
        return ids, None
    padding = torch.tensor([longest - len(row) for row in rows], device=device)
    return ids, torch.arange(longest, device=device) >= padding[:, None]
