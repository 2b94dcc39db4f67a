"""Attention weights, copied out of the real forward pass."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from tfm.model.device import free_host_memory
from tfm.model.inspection.forward import PromptBatch, attention_module, to_numpy
from tfm.model.inspection.heads import (
    Head,
    Kind,
    Measure,
    all_heads,
    attention_point,
    check_heads,
    choose_kind,
    count_layers,
)
from tfm.model.inspection.hooked import hook_points
from tfm.model.inspection.prompt import Prompt
from tfm.model.inspection.tokens import Tokens
from tfm.model.inspection.view import ViewInput
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError

# The first token counts as a sink when it draws this many times its even share of attention.
SINK_FACTOR = 1.5
# The hook points that the lesson and the embeddings read. All layers share the first's bias.
VECTORS = (
    *("embedding.tokens", "embedding.positions", "embedding.output", ".0.attention.position_bias"),
    *("attention.input", "queries", "keys", "values", "attention.output", "resid_post"),
)


@dataclass(frozen=True, eq=False)
class AttentionRecord:
    """`record.weights[layer, head]` has a row for each query and a column for each key."""

    kind: Kind
    rows: Tokens
    columns: Tokens
    weights: dict[Head, np.ndarray]
    value_lengths: dict[Head, np.ndarray]  # for each key, ‖v·W_O‖: how much it has to pass on
    layers: int  # of the model, however few were recorded
    heads: int
    measure: Measure = "raw"
    merged: bool = False  # rows and columns are words, not tokens
    causal: bool = True  # False for a decoder that was trained without its mask
    first_is_sink: bool = False  # it is known to be one, whatever the recorded heads give it

    @property
    def queries(self) -> list[str]:
        return self.rows.labels

    @property
    def keys(self) -> list[str]:
        return self.columns.labels

    @cached_property
    def allowed(self) -> np.ndarray:
        """(queries, keys): False where the mask hides the key."""
        everything = np.ones((len(self.rows), len(self.columns)), dtype=bool)
        return np.tril(everything) if self.kind == "decoder" and self.causal else everything

    @property
    def possible_sinks(self) -> list[int]:
        """Where heads tend to park their attention: special tokens and a decoder's first."""
        return sorted({*self.columns.markers, *([0] if self.kind == "decoder" else [])})

    @cached_property
    def sinks(self) -> list[int]:
        """The special tokens, and the first token if it does draw far more than its share."""
        if self.possible_sinks == self.columns.markers or len(self.columns) < 3:
            return self.columns.markers
        if self.first_is_sink:
            return self.possible_sinks
        even = (1 / self.allowed[1:].sum(axis=1)).mean()
        drawn = np.mean([self.share(head, [0]) for head in self.weights])
        return self.possible_sinks if drawn > SINK_FACTOR * even else self.columns.markers

    @property
    def free_queries(self) -> slice:
        """The queries that have a choice: a decoder's first can only look at itself."""
        return slice(1 if self.kind == "decoder" and len(self.rows) > 1 else 0, None)

    def share(self, head: Head, keys: list[int]) -> float:
        """The part of a head's attention that goes to these keys."""
        return float(self.weights[head][self.free_queries][:, keys].sum(axis=1).mean())

    def only(self, heads: Iterable[Head]) -> "AttentionRecord":
        """The same record with fewer heads, whose sinks are then those of these heads alone."""
        return dataclasses.replace(self, weights={head: self.weights[head] for head in heads})


def raw_weights(given: ViewInput, kind: Kind, heads: Sequence[Head] = ()) -> AttentionRecord:
    """Of these heads, or of all."""
    if heads and ("weights", kind) in given.results:
        return raw_weights(given, kind).only(heads)
    record = partial(record_prompt, given.model, given.prompt, kind, heads)
    return given.once(("weights", kind, *heads), record)


def record_prompt(
    model: Model, prompt: Prompt, kind: Kind | None = None, heads: Iterable[Head] = ()
) -> AttentionRecord:
    """Only layers with a wanted head are hooked, and only those heads' weights are kept."""
    config = model.config
    kind = choose_kind(config, kind)
    wanted = list(heads) or all_heads(config, kind)
    check_heads(config, kind, wanted)
    rows, columns = prompt.sides(kind)
    _check_memory(len(wanted), config.heads, len(rows) * len(columns))
    weights: dict[Head, np.ndarray] = {}
    lengths: dict[Head, np.ndarray] = {}

    def keep_weights(layer: int, value: Tensor) -> None:
        for head in wanted:
            if head.layer == layer:
                weights[head] = to_numpy(value[0, head.head]).copy()  # frees the other heads

    def keep_lengths(layer: int, value: Tensor) -> None:
        # (width, heads × head_width) → (width, heads, head_width)
        output = attention_module(model.network, kind, layer).output.weight
        output = output.unflatten(1, (config.heads, -1))
        for head in wanted:
            if head.layer == layer:
                written = value[0, head.head] @ output[:, head.head].T  # (keys, width)
                lengths[head] = to_numpy(written.norm(dim=-1))

    hooks = {
        attention_point(kind, head.layer, name): partial(keep, head.layer)
        for head in wanted
        for name, keep in (("weights", keep_weights), ("values", keep_lengths))
    }
    PromptBatch.of(model, [prompt]).hidden(hooks)
    if not all(np.isfinite(matrix.sum()) for matrix in weights.values()):
        raise TfmError(f"{model.name} overflows on this text. Use an earlier checkpoint.")
    in_order = {head: weights[head] for head in wanted}
    size = count_layers(config, kind), config.heads
    return AttentionRecord(kind, rows, columns, in_order, lengths, *size, causal=config.causal_mask)


def _check_memory(kept: int, heads_in_layer: int, cells: int) -> None:
    # Each kept map may be copied twice, by a measure and into words; a layer at work holds three.
    needed, free = 4 * cells * 3 * (kept + heads_in_layer), free_host_memory()
    if needed > free:
        raise TfmError(
            f"These attention maps need {needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB "
            "are free. Choose a few heads with --head, or give a shorter text."
        )


def recorded_vectors(given: ViewInput) -> dict[str, np.ndarray]:
    """By hook point. Vectors grow only with the text's length, so every layer's are kept."""

    def record() -> dict[str, np.ndarray]:
        seen = given.batch.record(x for x in hook_points(given.config) if x.endswith(VECTORS))
        return {point: to_numpy(value[0]) for point, value in seen.items()}

    return given.once("vectors", record)
