"""One model on one text, and everything computed about them. Nothing is computed twice."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tfm.cli.explain.settings import Focus
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.screen import Lines, Screen
from tfm.model.inspection.heads import (
    Head,
    Kind,
    Measure,
    check_heads,
    choose_kind,
    count_layers,
)
from tfm.model.inspection.measures import measured
from tfm.model.inspection.passage import Passage
from tfm.model.inspection.record import AttentionRecord, record_passage
from tfm.model.inspection.steps import Internals, record_internals
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError

T = TypeVar("T")


@dataclass
class Report:
    """A view, ready to be printed, explored or written to a file."""

    draw: Callable[[Screen], Lines]
    matrices: Callable[[], list[Matrix]]  # its numbers, unpooled
    data: dict[str, Any] = field(default_factory=dict)  # what it adds to the JSON
    heads: Sequence[Head] = ()  # those that it draws, if it chose some
    next: Focus | None = None  # what to suggest after it
    summary: bool = False  # it stands for its matrices, so even a picture of it may pool them


@dataclass
class Study:
    model: Model
    passage: Passage
    seed: int = 0
    thrifty: bool = True  # record only the heads that are asked for; the explorer wants all
    _known: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def kind(self, focus: Focus) -> Kind:
        return choose_kind(self.model.config, focus.kind)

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
        if heads and (not self.thrifty or (kind, ()) in self._known):
            return self.record(kind).only(heads)
        return self.once(
            (kind, tuple(heads)), lambda: record_passage(self.model, self.passage, kind, heads)
        )

    def measured(self, kind: Kind, measure: Measure) -> AttentionRecord:
        return self.once((kind, measure), lambda: measured(self.record(kind), measure))

    def internals(self, kind: Kind) -> Internals:
        return self.once(
            (kind, "internals"), lambda: record_internals(self.model.network, self.passage, kind)
        )
