"""One model on one text, and everything computed about them. Nothing is computed twice."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tfm.model.inspection.attention.activations import Activations, record_activations
from tfm.model.inspection.attention.measures import measured
from tfm.model.inspection.attention.record import AttentionRecord, record_passage
from tfm.model.inspection.attention.settings import Focus
from tfm.model.inspection.heads import (
    Head,
    Kind,
    Measure,
    check_heads,
    choose_kind,
    count_layers,
)
from tfm.model.inspection.passage import Passage
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore

T = TypeVar("T")


@dataclass
class Study:
    model: Model
    passage: Passage
    seed: int = 0
    record_all: bool = False  # even when few heads are asked for, as the explorer will want more
    has_text: bool = True  # False if the passage is only the sample sentence
    notify: Notify = ignore
    _known: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def with_model(self, model: Model) -> "Study":
        """The same tokens, read by another snapshot of the same run."""
        return dataclasses.replace(self, model=model, _known={})

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def kind(self, focus: Focus) -> Kind:
        return choose_kind(self.model.config, focus.kind)

    def own_stack(self, focus: Focus) -> Kind:
        """Cross-attention has no tokens of its own, so views of vectors take the source's."""
        kind = self.kind(focus)
        return "encoder" if kind == "cross" else kind

    def asked(self, focus: Focus) -> list[Head]:
        """The heads that --head or --layer name, which may be none."""
        config, kind = self.model.config, self.kind(focus)
        if focus.layer is None:
            check_heads(config, kind, focus.heads)
            return focus.heads
        if focus.layer >= (layers := count_layers(config, kind)):
            raise UsageError(f"There is no layer {focus.layer}. Choose one from 0 to {layers - 1}.")
        return [Head(focus.layer, head) for head in range(config.heads)]

    def record(self, kind: Kind, heads: Sequence[Head] = ()) -> AttentionRecord:
        """Raw weights: of these heads, or of all."""
        if heads and (self.record_all or (kind, ()) in self._known):
            return self.record(kind).only(heads)
        return self.once(
            (kind, tuple(heads)), lambda: record_passage(self.model, self.passage, kind, heads)
        )

    def measured(self, kind: Kind, measure: Measure) -> AttentionRecord:
        return self.once((kind, measure), lambda: measured(self.record(kind), measure))

    def activations(self, kind: Kind) -> Activations:
        network = self.model.network
        return self.once(
            (kind, "activations"), lambda: record_activations(network, self.passage, kind)
        )
