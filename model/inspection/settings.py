"""The settings of both explain commands. They are also flags, so torch is not imported."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

from tfm.model.config import ModelConfig
from tfm.model.inference.settings import Sampling, check_types
from tfm.model.inspection.heads import (
    Head,
    Kind,
    Measure,
    check_heads,
    choose_kind,
    count_layers,
    parse_heads,
)
from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.common.flags import as_flags, flag

# Attention grows with the square of a text's length, so the length is limited.
MAX_CHARACTERS = 50_000  # more is refused before a model is loaded
MAX_TOKENS = 2_048  # more is cut, with a warning, as is more than the model's context

TextOrChat = str | Sequence[dict[str, Any]]  # a text, or a conversation's messages


def check_text(text: str) -> str:
    if not isinstance(text, str):
        raise UsageError(f"The text must be a string, not a {type(text).__name__}.")
    if not text:
        raise UsageError("The text is empty. Give a sentence to explain.")
    if len(text) > MAX_CHARACTERS:
        raise UsageError(
            f"The text has more than {MAX_CHARACTERS:,} characters, which is the most that can "
            "be explained. Give a sentence or a few paragraphs."
        )
    return text


@dataclass(frozen=True)
class TextSettings:
    """How the text is read."""

    pair: str | None = flag(None, "For an encoder: a second sentence, in its own segment.", "TEXT")
    chat: bool = flag(False, "Put the text through the chat template, as a user's message.")
    system: str | None = flag(None, "The system message, with --chat.", "TEXT")
    target: str | None = flag(None, "The translation or, with --chat, the reply so far.", "TEXT")
    start_token: bool = flag(False, "Put the begin-of-text token first, as TransformerLens does.")
    generate: int = flag(0, "Let a decoder add its N likeliest tokens first.", "N")

    def __post_init__(self) -> None:
        check_types(self)
        if not 0 <= self.generate < MAX_TOKENS:
            raise UsageError(f"--generate must be from 0 to {MAX_TOKENS - 1:,}.")
        for text in (self.pair, self.target or None):
            if text is not None:
                check_text(text)


@dataclass(frozen=True)
class ViewSettings:
    """The flags that choose a view, and those that a view reads. Each command has a subclass.

    A flag is tied to views by two keywords of `flag`:

        views=("map", "text")   it is refused in any other view, where it would do nothing
        implies="map"           without --view, it chooses this view
    """

    command: ClassVar[str]

    view: str | None = None
    seed: int = flag(0, "For random choices: of tokens, of heads or of held-out prompts.", "N")

    def __post_init__(self) -> None:
        check_types(self)
        if (view := self.implied_view) is not None:
            for field in self._useless_in(view):
                raise UsageError(
                    f"--{field.name.replace('_', '-')} does nothing in the {view} view. Leave it "
                    f"out, or use --view {' or '.join(field.metadata['views'])}."
                )

    @property
    def implied_view(self) -> str | None:
        """--view, or else the first implied view that suits all the flags. None if no flag says."""
        if self.view is not None:
            return self.view
        implied = [x.metadata["implies"] for x in self._given() if "implies" in x.metadata]
        return min(implied, key=lambda view: len(self._useless_in(view)), default=None)

    @classmethod
    def applies(cls, name: str, view: str) -> bool:
        """Whether the flag of this name may be given with this view."""
        return view in cls.__dataclass_fields__[name].metadata.get("views", [view])

    def for_view(self, view: str) -> Self:
        """These settings in another view, without the flags that do nothing there."""
        defaults: dict[str, Any] = {x.name: x.default for x in self._useless_in(view)}
        return dataclasses.replace(self, view=view, **defaults)

    def arguments(self) -> list[str]:
        """The flags that give these settings, without a --view that the others imply."""
        flags = as_flags(self)
        implied = {field.metadata.get("implies") for field in self._given()} - {None}
        best = [view for view in implied if not self._useless_in(view)]
        return flags[2:] if best == [self.view] else flags

    def _given(self) -> list[dataclasses.Field[Any]]:
        return [x for x in dataclasses.fields(self) if getattr(self, x.name) != x.default]

    def _useless_in(self, view: Any) -> list[dataclasses.Field[Any]]:
        return [field for field in self._given() if not self.applies(field.name, view)]


@dataclass(frozen=True)
class AttentionSettings(ViewSettings):
    """What to show."""

    command: ClassVar[str] = "explain-attention"

    view: str | None = flag(
        None,
        "overview, map, text, steps, heads, positions, embeddings or, for a run with snapshots, "
        "history. The other flags imply one.",
        "VIEW",
    )
    head: list[str] | None = flag(
        None,
        "A head to draw, such as 5.5. Repeat it for more.",
        "L.H",
        views=("overview", "map", "text", "steps", "heads", "history"),
        implies="map",
    )
    layer: int | None = flag(
        None,
        "All the heads of a layer; for embeddings, its output.",
        "L",
        views=("map", "text", "steps", "embeddings"),
        implies="map",
    )
    token: str | None = flag(
        None,
        "The word whose attention is shown. it#2 is the second 'it'; #7 is position 7.",
        "WORD",
        views=("text", "steps", "embeddings"),
        implies="text",
    )
    to: str | None = flag(
        None,
        "Show who looks at this word. With --token, rank the heads that link the two.",
        "WORD",
        views=("text",),
        implies="text",
    )
    kind: Kind | None = flag(
        None, "In an encoder-decoder: cross (default), encoder or decoder.", "KIND"
    )
    measure: Measure = flag(
        "raw",
        "raw weights, norm (weighted by what is passed on) or rollout (through the layers).",
        "NAME",
        views=("overview", "map", "text"),
    )
    words: bool = flag(False, "Merge tokens into words.", views=("map", "text"), implies="map")
    window: str | None = flag(
        None,
        "Draw only these positions, such as 20:40.",
        "FROM:TO",
        views=("map", "steps", "embeddings"),
        implies="map",
    )
    simple: bool = flag(
        False, "The lesson with Q = K = V = the embeddings.", views=("steps",), implies="steps"
    )
    ablate: list[str] | None = flag(
        None, "Switch these heads off and show the harm, beside random ones.", "L.H,L.H"
    )
    compare: str | None = flag(None, "A second text, drawn beside the first.", "TEXT")
    compare_model: str | None = flag(
        None, "A second model or checkpoint, such as RUN@last.", "MODEL"
    )

    def __post_init__(self) -> None:
        for name in ("head", "ablate"):
            if (value := getattr(self, name)) in ([], ()):
                object.__setattr__(self, name, None)
            elif isinstance(value, str | tuple | list):
                object.__setattr__(self, name, _head_names(name, value))
        super().__post_init__()
        if self.measure not in get_args(Measure):
            hint = did_you_mean(self.measure, get_args(Measure))
            raise UsageError(f"There is no measure '{self.measure}'. {hint}")
        if self.head and self.layer is not None:
            raise UsageError("--head names its layer already. Use --head or --layer, not both.")
        if self.layer is not None and self.layer < 0:
            raise UsageError("Layers count from 0. Give --layer 0 or more.")
        if self.window is not None and not self.positions:
            raise UsageError("--window is FROM:TO with TO above FROM, such as 20:40.")
        view = self.implied_view
        if self.measure == "rollout" and (view == "overview" or (self.token and self.to)):
            raise UsageError("Rollout mixes the heads, so it cannot rank them. Use --measure raw.")
        if view in ("history", "steps") and len(self.heads) > 1:
            raise UsageError(f"The {view} view follows one head. Give --head once.")
        if self.ablate and self.compares:
            raise UsageError("--ablate is a comparison already. Use it or --compare, not both.")
        if self.ablate and view is None and self.measure != "raw":
            raise UsageError("--measure does nothing to --ablate. Leave it out, or add a --view.")
        if self.compare is not None:
            check_text(self.compare)

    @property
    def implied_view(self) -> str | None:
        return super().implied_view or ("map" if self.measure == "rollout" else None)

    @property
    def heads(self) -> list[Head]:
        return parse_heads(self.head or [])

    @property
    def compares(self) -> bool:
        return self.compare is not None or self.compare_model is not None

    @property
    def positions(self) -> range | None:
        match = re.fullmatch(r"([0-9]{0,9}):([0-9]{0,9})", self.window or "")
        return range(int(match[1] or 0), int(match[2] or MAX_TOKENS)) if match else None

    def window_in(self, length: int) -> range | None:
        """The positions that --window asks for, in a text of this length."""
        window = self.positions
        if window and window.start >= length:
            raise UsageError(f"The window starts past the text. Start it from 0 to {length - 1}.")
        return None if window is None else range(window.start, min(window.stop, length))

    def kind_in(self, config: ModelConfig) -> Kind:
        return choose_kind(config, self.kind)

    def stack_in(self, config: ModelConfig) -> Kind:
        """Cross-attention has no tokens of its own, so views of vectors take the encoder's."""
        kind = self.kind_in(config)
        return "encoder" if kind == "cross" else kind

    def heads_in(self, config: ModelConfig) -> list[Head]:
        """The heads that --head or --layer name, which may be none."""
        kind = self.kind_in(config)
        if self.layer is None:
            check_heads(config, kind, self.heads)
            return self.heads
        if self.layer >= (layers := count_layers(config, kind)):
            raise UsageError(f"There is no layer {self.layer}. Choose one from 0 to {layers - 1}.")
        return [Head(self.layer, head) for head in range(config.heads)]


@dataclass(frozen=True)
class PredictionSettings(ViewSettings):
    """What to explain."""

    command: ClassVar[str] = "explain-prediction"

    view: str | None = flag(
        None,
        "overview, next, lens, attribution, patching, circuit, words, tracing or neuron. The other "
        "flags imply one.",
        "VIEW",
    )
    answer: str | None = flag(None, "The answer to explain. Default: the likeliest token.", "WORDS")
    versus: str | None = flag(None, "Explain why the answer beats this one.", "WORDS")
    input: str | None = flag(
        None,
        "Prompts to average over, or to find a circuit from: one on each line, or records with "
        "text, answer, versus, compare or subject. With --neuron, a corpus.",
        "FILE",
        implies="circuit",
    )
    encoding: str | None = flag(None, "That file's encoding, if it cannot be told.", "NAME")
    compare: str | None = flag(
        None, "For patching: the text with the key word changed.", "TEXT", implies="patching"
    )
    subject: str | None = flag(
        None,
        "For tracing: the words that the fact is about.",
        "WORDS",
        views=("tracing",),
        implies="tracing",
    )
    neuron: str | None = flag(
        None,
        "Show what excites this neuron in the text of --input.",
        "L.I",
        views=("neuron",),
        implies="neuron",
    )
    field: str | None = flag(
        None, "With --neuron: the corpus's field or column of text.", "NAME", views=("neuron",)
    )
    head: str | None = flag(None, "Show what this head looked at, not the strongest.", "L.H")
    temperature: float | None = flag(
        None, "A temperature to show. Default: 0.5 and 2.", "T", implies="next"
    )
    top_k: int | None = flag(None, "A top-k to show. Default: 3.", "K", implies="next")
    top_p: float | None = flag(None, "A top-p to show. Default: 0.9.", "P", implies="next")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("answer", "versus", "subject"):
            if getattr(self, name) == "":
                raise UsageError(f"--{name} is empty. Give a word, or a few.")
        if self.compare is not None:
            check_text(self.compare)
        top_p = 1.0 if self.top_p is None else self.top_p
        Sampling(temperature=self.temperature, top_k=self.top_k or 0, top_p=top_p)  # checks them


def _head_names(flag_name: str, value: str | Sequence[Any]) -> list[str]:
    """A program may write heads as "5.5", (5, 5) or a list of those."""
    is_one = isinstance(value, str) or all(isinstance(x, int) for x in value)
    heads: Sequence[Any] = [value] if is_one else value
    names = [".".join(map(str, x)) if isinstance(x, tuple | list) else x for x in heads]
    if not all(isinstance(x, str) for x in names):  # as a number, 7.10 is head 7.1
        raise UsageError(f'Write each head of {flag_name} as a text, such as "7.10".')
    if not parse_heads(names):
        raise UsageError(f"--{flag_name} is empty. Write LAYER.HEAD, such as 0.1.")
    return names
