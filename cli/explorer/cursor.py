"""The explorer's state, and the keys that change it. app.py has the widgets."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tfm.cli.views.explanation import explain
from tfm.cli.views.table import VIEWS
from tfm.model.inspection.attention import links
from tfm.model.inspection.attention.history import Timeline
from tfm.model.inspection.attention.record import raw_weights
from tfm.model.inspection.attention.steps import Lesson
from tfm.model.inspection.attention.weights import Overview, WordAttention
from tfm.model.inspection.explanation import (
    AttentionExplanation,
    Explanation,
    Prediction,
    leading_heads,
)
from tfm.model.inspection.heads import WHOLE_LAYER, Head, Measure, count_layers, kinds_of
from tfm.model.inspection.history import steps_of
from tfm.model.inspection.prediction.attribution import effects
from tfm.model.inspection.prediction.averages import choose_answer
from tfm.model.inspection.settings import AttentionSettings, PredictionSettings, ViewSettings
from tfm.model.inspection.tokens import Span, Tokens

T = TypeVar("T")


@dataclass(frozen=True)
class Key:
    keys: str  # textual's names, with commas between: "left_square_bracket,comma"
    shown: str  # how the help writes them: "[ ]". Empty if another key's line covers this one
    help: str
    action: Callable[[], object]


def key_pair(back: str, on: str, shown: str, help: str, move: Callable[[int], None]) -> list[Key]:
    """Two keys that move by −1 and by 1, with one line of help."""
    return [Key(back, shown, help, partial(move, -1)), Key(on, "", "", partial(move, 1))]


class Cursor(ABC):
    def __init__(self, start: Explanation[Any]) -> None:
        self.given, self.view = start.given, start.view
        table = VIEWS[start.settings.command]
        same_input = table[self.view].reads_prompts
        self.views = [name for name, view in table.items() if view.reads_prompts == same_input]

    @abstractmethod
    def settings(self) -> ViewSettings:
        """The settings with which the command draws what is showing."""

    @abstractmethod
    def bindings(self) -> list[Key]: ...

    def explanation(self) -> Explanation[Any]:
        return explain(self.given, self.settings())


class AttentionCursor(Cursor):
    """The view, the head and the word."""

    def __init__(self, start: AttentionExplanation) -> None:
        """Where the command's flags point, or else at the most informative link."""
        super().__init__(start)
        asked, result = start.settings, start.result
        shown = [head for head in leading_heads(result) if head.head != WHOLE_LAYER]
        self.kind = start.kind
        self.head = next(iter(asked.heads_in(self.given.config) or shown), Head(0, 0))
        self.measure, self.words, self.simple = asked.measure, asked.words, asked.simple
        self.reverse, self.window = asked.token is None and asked.to is not None, asked.window
        self.views.remove("ablation")
        if not steps_of(self.given.model):
            self.views.remove("history")
        if named := asked.token or asked.to:
            position = self.tokens.find(named)[0][0]
        elif isinstance(result, Overview) and result.findings and result.findings[0].link:
            position = result.findings[0].link.query[0]
        elif isinstance(result, WordAttention) and not asked.words:
            position = result.spans[0][0]
        elif isinstance(result, Lesson):
            position = result.followed
        else:
            position = links.informative_query(raw_weights(self.given, self.kind), self.head)
        self.word = self.tokens.word_at(min(position, len(self.tokens) - 1))

    def bindings(self) -> list[Key]:
        brackets = "left_square_bracket,comma", "right_square_bracket,full_stop"
        keys = [
            *key_pair(
                "left", "right", "← →", "word (or head, if there is no word)", self.move_sideways
            ),
            *key_pair("up", "down", "↑ ↓", "layer", self.move_layer),
            *key_pair(*brackets, "[ ]", "head (also , and .)", self.move_head),
            Key("enter", "enter", "this head's map", partial(setattr, self, "view", "map")),
            Key("b", "b", "best head for this word", self.best_head),
            Key("r", "r", "reverse: who looks at it", partial(self.toggle, "reverse")),
            Key("w", "w", "merge tokens into words", partial(self.toggle, "words")),
            Key("m", "m", "raw, norm or rollout", self.next_measure),
            Key("k", "k", "cross, encoder or decoder", self.next_kind),
            Key("s", "s", "simple or full lesson", partial(self.toggle, "simple")),
        ]
        if "history" in self.views:
            time = "earlier or later snapshot (in history, also ← →)"
            keys += key_pair("less_than_sign", "greater_than_sign", "< >", time, self.move_in_time)
        return keys

    def explanation(self) -> Explanation[Any]:
        raw_weights(self.given, self.kind)  # of all heads, so that moving needs no further pass
        return super().explanation()

    @property
    def tokens(self) -> Tokens:
        """The side of the attention that the chosen word is on."""
        prompt = self.given.prompt
        if self.view == "embeddings" or (self.view == "steps" and self.simple):
            return prompt.entering(AttentionSettings(kind=self.kind).stack_in(self.given.config))
        if self.view == "steps":
            return prompt.entering(self.kind)
        queries, keys = prompt.sides(self.kind)
        return keys if self.reverse else queries

    @property
    def span(self) -> Span:
        words = self.tokens.words
        return words[min(self.word, len(words) - 1)]

    @property
    def layers(self) -> int:
        own = self.view == "embeddings" and self.kind == "cross"
        return count_layers(self.given.config, "encoder" if own else self.kind)

    @property
    def measures(self) -> list[Measure]:
        """Rollout has no heads for the overview to list, and follows self-attention only."""
        rolls_out = self.view != "overview" and self.kind != "cross"
        return ["raw", "norm", "rollout"] if rolls_out else ["raw", "norm"]

    @property
    def shown_measure(self) -> Measure:
        return self.measure if self.measure in self.measures else "raw"

    def settings(self) -> AttentionSettings:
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
        flags = {name: x for name, x in flags.items() if AttentionSettings.applies(name, self.view)}
        several = len(kinds_of(self.given.config)) > 1
        return AttentionSettings(
            self.view, self.given.seed, kind=self.kind if several else None, **flags
        )

    def move_layer(self, step: int) -> None:
        self.head = self.head._replace(layer=(self.head.layer + step) % self.layers)

    def move_head(self, step: int) -> None:
        self.head = self.head._replace(head=(self.head.head + step) % self.given.config.heads)

    def move_sideways(self, step: int) -> None:
        """Through the words or, in a view that has no word, through the heads or through time."""
        if self.view == "history":
            return self.move_in_time(step)
        if not AttentionSettings.applies("token", self.view):
            return self.move_head(step)
        self.word = (self.tokens.words.index(self.span) + step) % len(self.tokens.words)
        return None

    def move_in_time(self, step: int) -> None:
        self.given = Timeline.of(self.given).next_to(self.given, step)

    def next_measure(self) -> None:
        self.measure = _after(self.shown_measure, self.measures)

    def next_kind(self) -> None:
        self.kind, self.window = _after(self.kind, kinds_of(self.given.config)), None
        self.move_layer(0)

    def toggle(self, name: str) -> None:
        setattr(self, name, not getattr(self, name))
        self.window = None  # its positions may no longer exist

    def best_head(self) -> None:
        self.view = "text"
        record = raw_weights(self.given, self.kind)
        self.head = links.heads_for_word(record, [self.span], reverse=self.reverse)[0]


class PredictionCursor(Cursor):
    """The view, the answer and the head."""

    def __init__(self, start: Prediction) -> None:
        super().__init__(start)
        self.start, self.asked = start, start.settings
        self.answer = None if self.given.text is None else start.answer  # rows have their own

    def settings(self) -> PredictionSettings:
        return self.asked.for_view(self.view)

    def bindings(self) -> list[Key]:
        return [
            *key_pair("up", "down", "↑ ↓", "the answer to explain", self.move_answer),
            *key_pair("left", "right", "← →", "the head whose attention is shown", self.move_head),
        ]

    def move_answer(self, step: int) -> None:
        if self.answer is None or self.view == "circuit":
            return
        case = self.start.case
        others = [x for x in case.next if x not in (case.answer, case.versus)]
        answers = sorted([case.answer, *others], key=lambda x: -x.probability)
        self.answer = answers[(answers.index(self.answer) + step) % len(answers)]
        settings = choose_answer(self.given, self.start.settings, self.answer)
        self.asked = dataclasses.replace(settings, head=None)

    def move_head(self, step: int) -> None:
        """From the head that pushed hardest for the answer, round to the one most against it."""
        if self.view in ("overview", "attribution"):
            ranked = self.given.compute(effects, self.settings()).ranked_heads
            index = ranked.index(self.asked.head) if self.asked.head in ranked else 0
            self.asked = dataclasses.replace(self.asked, head=ranked[(index + step) % len(ranked)])


def cursor_at(start: Explanation[Any]) -> Cursor:
    if isinstance(start, AttentionExplanation):
        return AttentionCursor(start)
    assert isinstance(start, Prediction)
    return PredictionCursor(start)


def _after(value: T, values: list[T]) -> T:
    return values[(values.index(value) + 1) % len(values)]
