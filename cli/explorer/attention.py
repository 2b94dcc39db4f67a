"""Where the explorer of `tfm explain-attention` stands, and what each key does."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tfm.cli.explorer.app import Key
from tfm.cli.views.attention.report import report
from tfm.cli.views.report import Report
from tfm.model.inspection.attention import links
from tfm.model.inspection.attention.explain import explain, leading_heads, view_of
from tfm.model.inspection.attention.history import Timeline
from tfm.model.inspection.attention.settings import APPLIES, VIEWS, Focus, View
from tfm.model.inspection.attention.steps import Lesson
from tfm.model.inspection.attention.study import Study
from tfm.model.inspection.attention.weights import Overview, WordAttention
from tfm.model.inspection.heads import WHOLE_LAYER, Head, Kind, Measure, count_layers, kinds_of
from tfm.model.inspection.history import steps_of
from tfm.model.inspection.tokens import Span, Tokens

T = TypeVar("T")


@dataclass
class AttentionCursor:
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
    steps: Sequence[int] = ()  # of the run's snapshots

    @classmethod
    def at(cls, study: Study, focus: Focus) -> "AttentionCursor":
        """Where the command's flags point, or else at the most informative link."""
        study.record_all = True
        result, kind = explain(study, focus).result, study.kind(focus)
        shown = [head for head in leading_heads(result) if head.head != WHOLE_LAYER]
        head = next(iter(study.asked(focus) or shown), Head(0, 0))
        cursor = cls(study, view_of(study, focus), kind, head)
        cursor.measure, cursor.words, cursor.simple = focus.measure, focus.words, focus.simple
        cursor.reverse, cursor.window = focus.token is None and focus.to is not None, focus.window
        cursor.steps = steps_of(study.model)
        tokens = cursor.tokens
        if named := focus.token or focus.to:
            position = tokens.find(named)[0][0]
        elif isinstance(result, Overview) and result.findings and result.findings[0].link:
            position = result.findings[0].link.query[0]
        elif isinstance(result, WordAttention) and not focus.words:
            position = result.spans[0][0]
        elif isinstance(result, Lesson):
            position = result.followed
        else:
            position = min(links.telling_query(study.record(kind), head), len(tokens) - 1)
        cursor.word = tokens.word_at(position)
        return cursor

    @property
    def views(self) -> Sequence[str]:
        return (*VIEWS, "history") if self.steps else VIEWS

    def bindings(self) -> list[Key]:
        sideways, head = "word (or head, if there is no word)", "head (also , and .)"
        time = "earlier or later snapshot (in history, also ← →)"
        return [
            Key("left", "← →", sideways, partial(self.move_sideways, -1)),
            Key("right", "", "", partial(self.move_sideways, 1)),
            Key("up", "↑ ↓", "layer", partial(self.move_layer, -1)),
            Key("down", "", "", partial(self.move_layer, 1)),
            Key("left_square_bracket,comma", "[ ]", head, partial(self.move_head, -1)),
            Key("right_square_bracket,full_stop", "", "", partial(self.move_head, 1)),
            Key("enter", "enter", "this head's map", partial(setattr, self, "view", "map")),
            Key("b", "b", "best head for this word", self.best_head),
            Key("r", "r", "reverse: who looks at it", partial(self.toggle, "reverse")),
            Key("w", "w", "merge tokens into words", partial(self.toggle, "words")),
            Key("m", "m", "raw, norm or rollout", self.next_measure),
            Key("k", "k", "cross, encoder or decoder", self.next_kind),
            Key("s", "s", "simple or full lesson", partial(self.toggle, "simple")),
        ] + [
            Key("less_than_sign", "< >", time, partial(self.move_in_time, -1)),
            Key("greater_than_sign", "", "", partial(self.move_in_time, 1)),
        ] * bool(self.steps)

    def report(self) -> Report:
        return report(explain(self.study, self.focus()))

    def flags(self) -> list[str]:
        return self.focus().arguments()

    @property
    def tokens(self) -> Tokens:
        """The side of the attention that the chosen word is on."""
        passage = self.study.passage
        if self.view == "embeddings" or (self.view == "steps" and self.simple):
            return passage.entering(self.study.own_stack(Focus(kind=self.kind)))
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
        """Through the words or, in a view that has no word, through the heads or through time."""
        if self.view == "history":
            return self.move_in_time(step)
        if self.view not in APPLIES["token"]:
            return self.move_head(step)
        self.word = (self.tokens.words.index(self.span) + step) % len(self.tokens.words)
        return None

    def move_in_time(self, step: int) -> None:
        self.study = Timeline.of(self.study).next_to(self.study, step)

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


def _after(value: T, values: list[T]) -> T:
    return values[(values.index(value) + 1) % len(values)]
