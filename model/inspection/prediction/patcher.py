"""Run a corrupted text many times, each time with one activation copied in from the clean text.

Activation patching and causal tracing both do this. A patch changes nothing in an earlier layer
nor, in a decoder, at an earlier token. So patches share a pass that starts at their first token,
and whose batch grows from layer to layer: each patch joins at the layer where it begins.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tfm.model.cache import KVCache, LayerCache
from tfm.model.hooks import Hooks
from tfm.model.inspection.forward import PromptBatch, answer_logits, is_causal, to_numpy
from tfm.model.inspection.heads import reading_stack
from tfm.model.transformer import Memory

TOKENS_AT_ONCE = 1_000  # enough for efficient matrix products; more would leave the CPU's cache
SKIPPED_PER_TOKEN = 16  # the keys and values of this many skipped tokens count as one that is run


class Patch(NamedTuple):
    points: Sequence[str]  # the hook points at which the clean value is copied in
    first_layer: int  # of the stack that reads the text; no layer before it changes
    head: int | None = None  # copy this head at every position,
    position: int | None = None  # or else the whole vector at this position


class Patcher:
    """`corrupted` may have several rows, which `hooks` on the embeddings make different.

    `score` turns the logits (rows, places, answers) into one number for each row. It sees the
    place of the prediction, and before it the other `places` that are asked for.
    """

    def __init__(
        self,
        clean: PromptBatch,
        corrupted: PromptBatch,
        points: Iterable[str],
        score: Callable[[Tensor], Tensor],
        hooks: Hooks | None = None,
        places: int = 1,
    ) -> None:
        self.clean, self.batch = clean.record(points), corrupted
        self.score, self.places = score, places
        self.network, config = corrupted.model.network, corrupted.model.config
        self.stack_name = reading_stack(config)
        self.stack = getattr(self.network, self.stack_name)
        self.cache = KVCache(config.layers) if is_causal(config) else None
        stream, inputs = self.network.embed(
            self.stack_name, corrupted.text, None, corrupted.segments, cache=self.cache, hooks=hooks
        )
        self.streams = [stream]  # of the corrupted run: what enters each layer, then what leaves
        for block in self.stack.blocks:
            self.streams.append(block(self.streams[-1], inputs))
        self.unpatched = self._scores(self.streams[-1], {})

    def patched(self, patches: Sequence[Patch], first_position: int) -> np.ndarray:
        """Scores as (patches, rows), for patches that change nothing before `first_position`."""
        start, rows = 0 if self.cache is None else first_position, len(self.batch)
        tokens = self.batch.tokens_run - start + start // SKIPPED_PER_TOKEN
        size = max(1, TOKENS_AT_ONCE // (rows * tokens))
        order = sorted(range(len(patches)), key=lambda i: patches[i].first_layer)
        scores = np.empty((len(patches), rows))
        for some in (order[i : i + size] for i in range(0, len(order), size)):
            scores[some] = self._run([patches[i] for i in some], start).reshape(-1, rows)
        return scores

    def _run(self, patches: list[Patch], start: int) -> np.ndarray:
        cache, hooks = self._cache_before(start), self._hooks(patches, start)
        ids = self.batch.text[:1, start:]
        embedded, inputs = self.network.embed(self.stack_name, ids, cache=cache, hooks=hooks)
        stream = embedded[:0]  # no rows yet
        for layer, corrupted in enumerate(self.streams):
            joining = [corrupted[:, start:] for patch in patches if patch.first_layer == layer]
            stream = torch.cat([stream, *joining])
            if len(stream) and layer < len(self.stack.blocks):
                if cache is not None:
                    rows = torch.arange(len(stream), device=stream.device) % len(self.batch)
                    cache.self_attention[layer].select(rows)
                stream = self.stack.blocks[layer](stream, inputs)
                if cache is not None:
                    cache.self_attention[layer] = LayerCache()  # frees its memory
        return self._scores(stream, hooks)

    def _cache_before(self, position: int) -> KVCache | None:
        """The corrupted run's keys and values for the earlier tokens."""
        if self.cache is None or position == 0:
            return None
        cache = KVCache(len(self.stack.blocks))
        for own, whole in zip(cache.self_attention, self.cache.self_attention, strict=True):
            keys, values = whole.read()
            own.extend(keys[:, :, :position], values[:, :, :position])
        return cache

    def _hooks(self, patches: list[Patch], start: int) -> Hooks:
        def copy_in(point: str, value: Tensor) -> None:
            clean = self.clean[point][0, ..., start:, :]
            for patch, rows in zip(patches, value.split(len(self.batch)), strict=False):
                if point in patch.points:
                    index = patch.head if patch.position is None else patch.position - start
                    rows[:, index] = clean[index]

        return {point: partial(copy_in, point) for patch in patches for point in patch.points}

    def _scores(self, stream: Tensor, hooks: Hooks) -> np.ndarray:
        """For each row of the stream that leaves the stack."""
        batch, hidden = self.batch.repeated(len(stream) // len(self.batch)), self.stack.norm(stream)
        if batch.source is not None:
            hidden = self.network.hidden(batch.ids, memory=Memory(hidden), hooks=hooks)
        if self.cache is not None or self.places > 1:
            states = hidden[:, -self.places :].contiguous()
        else:
            states = batch.at_places(hidden)[:, None]
        return to_numpy(self.score(answer_logits(batch.model, states)))
