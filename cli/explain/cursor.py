"""Where the explorer stands, and what each move does. It knows nothing of keys or widgets."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from tfm.cli.explain import lessons, reports, weights
from tfm.cli.explain.settings import APPLIES, VIEWS, Focus, View
from tfm.cli.explain.study import Study
from tfm.model.inspection import links
from tfm.model.inspection.heads import WHOLE_LAYER, Head, Kind, Measure, count_layers, kinds_of
from tfm.model.inspection.tokens import Span, Tokens

T = TypeVar("T")


@dataclass
class Cursor:
    study: Study
    view: View
    kind: Kind
    head: Head
    word: int = 0
    measure: Measure = "raw"
    words: bool = False
    reverse: bool = False
    simple: bool = False
    window: str | None = None

    @classmethod
    def at(cls, study: Study, focus: Focus) -> "Cursor":
        """Where the command's flags point, or else at the most informative link."""
        shown = [h for h in reports.build(study, focus).heads if h.head != WHOLE_LAYER]
        head = next(iter(study.asked(focus) or shown), Head(0, 0))
        cursor = cls(study, reports.view_of(study, focus), study.kind(focus), head)
        cursor.measure, cursor.words, cursor.simple = focus.measure, focus.words, focus.simple
        cursor.reverse, cursor.window = focus.token is None and focus.to is not None, focus.window
        named = focus.token if focus.token is not None else focus.to
        tokens = cursor.tokens
        span = (tokens.find(named) if named else weights.queries(tokens, Focus()))[0]
        if cursor.view == "overview" and (found := weights.findings(study, focus)[1]):
            span = found[0].query
        cursor.word = tokens.word_at(span[0])
        return cursor

    @property
    def tokens(self) -> Tokens:
        """The side of the attention that the chosen word is on."""
        passage = self.study.passage
        if self.view == "embeddings" or (self.view == "steps" and self.simple):
            return passage.entering(lessons.own_stack(self.study, Focus(kind=self.kind)))
        if self.view == "steps":
            return passage.entering(self.kind)
        return passage.sides(self.kind)[self.reverse]

    @property
    def span(self) -> Span:
        words = self.tokens.words
        return words[min(self.word, len(words) - 1)]

    @property
    def layers(self) -> int:
        own = self.view == "embeddings" and self.kind == "cross"
        return count_layers(self.study.model.config, "encoder" if own else self.kind)

    @property
    def measures(self) -> list[Measure]:
        """Rollout has no heads for the overview to list, and follows self-attention only."""
        rolls_out = self.view != "overview" and self.kind != "cross"
        return ["raw", "norm", "rollout"] if rolls_out else ["raw", "norm"]

    @property
    def shown_measure(self) -> Measure:
        return self.measure if self.measure in self.measures else "raw"

    def focus(self) -> Focus:
        """The flags that draw what the explorer shows."""
        merged = self.words and self.view == "text"
        tokens = self.tokens.merged() if merged else self.tokens
        name = tokens.name([self.tokens.words.index(self.span)] if merged else self.span)
        layer = min(self.head.layer, self.layers - 1)
        reverse = self.reverse and self.view == "text"
        flags: dict[str, Any] = {
            "head": [str(Head(layer, self.head.head))],
            "layer": layer if self.view == "embeddings" else None,
            "to" if reverse else "token": name,
            "words": self.words,
            "window": self.window if self.view == "map" else None,
            "measure": self.shown_measure,
            "simple": self.simple,
        }
        flags = {name: value for name, value in flags.items() if self.view in APPLIES[name]}
        several = len(kinds_of(self.study.model.config)) > 1
        return dataclasses.replace(Focus(self.view), kind=self.kind if several else None, **flags)

    def move_layer(self, step: int) -> None:
        self.head = self.head._replace(layer=(self.head.layer + step) % self.layers)

    def move_head(self, step: int) -> None:
        self.head = self.head._replace(head=(self.head.head + step) % self.study.model.config.heads)

    def move_sideways(self, step: int) -> None:
        """Through the words, or through the heads in a view that has no word."""
        if self.view not in APPLIES["token"]:
            return self.move_head(step)
        self.word = (self.tokens.words.index(self.span) + step) % len(self.tokens.words)
        return None

    def open(self, view: View) -> None:
        self.view = view

    def next_view(self, step: int) -> None:
        self.view = _after(self.view, list(VIEWS), step)

    def next_measure(self) -> None:
        self.measure = _after(self.shown_measure, self.measures)

    def next_kind(self) -> None:
        self.kind, self.window = _after(self.kind, kinds_of(self.study.model.config)), None
        self.move_layer(0)

    def toggle(self, name: str) -> None:
        setattr(self, name, not getattr(self, name))
        self.window = None  # its positions may no longer exist

    def best_head(self) -> None:
        self.view = "text"
        record = self.study.record(self.kind)
        self.head = links.heads_for_word(record, [self.span], reverse=self.reverse)[0]


def _after(value: T, values: list[T], step: int = 1) -> T:
    return values[(values.index(value) + step) % len(values)]
