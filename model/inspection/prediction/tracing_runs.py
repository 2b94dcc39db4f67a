"""The runs of causal tracing: the clean one, the corrupted one, and the many that mix them.

A restored state changes nothing in an earlier layer nor, in a decoder, at an earlier token. So the
restorations of one token share a pass that starts at that token. Its batch grows from layer to
layer: each restoration joins where it begins, with the corrupted run's residual stream.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tfm.model.cache import KVCache, LayerCache
from tfm.model.config import ModelConfig
from tfm.model.hooks import Hooks
from tfm.model.inspection.forward import PromptBatch, answer_logits, to_numpy
from tfm.model.inspection.heads import count_layers, reading_stack
from tfm.model.inspection.prediction.answers import answer_probabilities
from tfm.model.inspection.prediction.case import Term
from tfm.model.storage.run import Model
from tfm.model.transformer import Memory

POINTS = {"residual": "resid_post", "mlp": "feed_forward.output", "attention": "attention.output"}
WINDOW = 10 / 48  # the share of the layers that the paper restores together
TOKENS_AT_ONCE = 1_000  # enough for efficient matrix products; more would leave the CPU's cache


def window_size(config: ModelConfig) -> int:
    return math.ceil(WINDOW * count_layers(config, reading_stack(config)))


class Restoration(NamedTuple):
    kind: str  # one of POINTS
    layer: int  # its row in the map
    layers: range  # those that are restored

    @property
    def first_layer(self) -> int:
        """No layer before this one computes anything new."""
        return self.layer + 1 if self.kind == "residual" else self.layers.start


class Tracer:
    """One prompt's runs. Each gives the probability of `tokens`, for each sample of `noise`."""

    def __init__(
        self, model: Model, term: Term, tokens: tuple[int, ...], subject: list[int], noise: Tensor
    ) -> None:
        config, self.model, self.tokens, self.samples = model.config, model, tokens, len(noise)
        self.name = reading_stack(config)
        self.stack = getattr(model.network, self.name)
        self.layers = len(self.stack.blocks)
        self.prompt = PromptBatch.of(model, [term.prompt])
        points = (self._point(kind, layer) for kind in POINTS for layer in range(self.layers))
        self.clean = self.prompt.record(points)

        def add_noise(embeddings: Tensor) -> Tensor:
            return embeddings.index_add(1, self.prompt.ids.new_tensor(subject), noise)

        is_causal = self.name == "decoder" and config.causal_mask
        self.cache = KVCache(self.layers) if is_causal else None
        batch, hooks = (
            self.prompt.repeated(self.samples),
            {f"{self.name}.embedding.tokens": add_noise},
        )
        stream, inputs = model.network.embed(
            self.name, batch.text, segments=batch.segments, cache=self.cache, hooks=hooks
        )
        self.streams = [stream]  # of the corrupted run: what enters each layer, then what leaves
        for block in self.stack.blocks:
            self.streams.append(block(self.streams[-1], inputs))
        self.corrupted = self._probabilities(self.streams[-1])

    def restored(self, column: int) -> np.ndarray:
        """(POINTS, layers, samples), with each state of this token restored in turn."""
        start, every = 0 if self.cache is None else column, self._restorations()
        size = max(1, TOKENS_AT_ONCE // (self.samples * (self.prompt.text.size(1) - start)))
        found = np.empty((len(POINTS), self.layers, self.samples))
        for some in (every[i : i + size] for i in range(0, len(every), size)):
            rows = self._probabilities(self._run(some, column, start)).reshape(len(some), -1)
            for restoration, row in zip(some, rows, strict=True):
                found[list(POINTS).index(restoration.kind), restoration.layer] = row
        return found

    def _restorations(self) -> list[Restoration]:
        size, every = window_size(self.model.config), []
        for layer in range(self.layers):
            start = layer - size // 2
            window = range(max(0, start), min(self.layers, start + size))
            every.append(Restoration("residual", layer, range(layer, layer + 1)))
            every += [Restoration("mlp", layer, window), Restoration("attention", layer, window)]
        return sorted(every, key=lambda restoration: restoration.first_layer)

    def _run(self, some: list[Restoration], column: int, start: int) -> Tensor:
        """The last residual stream from column `start` on, with `samples` rows for each."""
        cache = self._cache_before(start)
        ids, hooks = self.prompt.text[:, start:], self._hooks(some, column, start)
        empty, inputs = self.model.network.embed(self.name, ids, cache=cache, hooks=hooks)
        stream = empty[:0]
        for layer, corrupted in enumerate(self.streams):
            for restoration in (x for x in some if x.first_layer == layer):
                stream = torch.cat([stream, corrupted[:, start:]])
                if restoration.kind == "residual":
                    clean = self.clean[self._point("residual", restoration.layer)]
                    stream[-self.samples :, column - start] = clean[0, column]
            if len(stream) and layer < self.layers:
                if cache is not None:
                    rows = torch.arange(len(stream), device=stream.device) % self.samples
                    cache.self_attention[layer].select(rows)
                stream = self.stack.blocks[layer](stream, inputs)
                if cache is not None:
                    cache.self_attention[layer] = LayerCache()  # frees its memory
        return stream

    def _cache_before(self, column: int) -> KVCache | None:
        """The corrupted run's keys and values for the earlier tokens."""
        if self.cache is None or column == 0:
            return None
        cache = KVCache(self.layers)
        for own, whole in zip(cache.self_attention, self.cache.self_attention, strict=True):
            keys, values = whole.read()
            own.extend(keys[:, :, :column], values[:, :, :column])
        return cache

    def _hooks(self, some: list[Restoration], column: int, start: int) -> Hooks:
        """They restore sub-layers' outputs. A residual stream is restored as its rows join."""
        rows: dict[str, list[int]] = {}
        for number, restoration in enumerate(some):
            if restoration.kind != "residual":
                for layer in restoration.layers:
                    own = rows.setdefault(self._point(restoration.kind, layer), [])
                    own += range(number * self.samples, (number + 1) * self.samples)
        return {
            point: partial(_restore, own, column - start, self.clean[point][0, column])
            for point, own in rows.items()
        }

    def _probabilities(self, stream: Tensor) -> np.ndarray:
        """Of all the tokens together, for each row of the last residual stream."""
        batch, count = self.prompt.repeated(len(stream)), len(self.tokens)
        hidden = self.stack.norm(stream)
        if batch.source is not None:
            hidden = self.model.network.hidden(batch.ids, memory=Memory(hidden))
        if count > 1 or self.cache is not None:
            states = hidden[:, -count:]
        else:
            states = batch.at_places(hidden)[:, None]
        each = answer_probabilities(self.model, answer_logits(self.model, states.contiguous()))
        return to_numpy(each[:, range(count), self.tokens].prod(dim=1))

    def _point(self, kind: str, layer: int) -> str:
        return f"{self.name}.{layer}.{POINTS[kind]}"


def _restore(rows: list[int], column: int, state: Tensor, value: Tensor) -> Tensor:
    value = value.clone()
    value[rows, column] = state
    return value
