"""The settings of `tfm explain-attention` and of the API, checked without loading anything."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tfm.model.inference.settings import check_types
from tfm.model.inspection.heads import Head, Kind, Measure, parse_heads
from tfm.model.inspection.limits import MAX_TOKENS
from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.common.flags import as_flags, flag

View = Literal["overview", "map", "text", "steps", "heads", "positions", "embeddings", "history"]

SAMPLE = "The grass was tall and it needed cutting, but the mower was old and it would not start."
VIEWS: tuple[View, ...] = get_args(View)[:-1]  # those of any model; history needs snapshots
# The views that each flag means something in. The others are refused, not ignored.
APPLIES: dict[str, tuple[View, ...]] = {
    "head": ("overview", "map", "text", "steps", "heads", "history"),
    "layer": ("map", "text", "steps", "embeddings"),
    "token": ("text", "steps", "embeddings"),
    "to": ("text",),
    "words": ("map", "text"),
    "window": ("map", "steps", "embeddings"),
    "measure": ("overview", "map", "text"),
    "simple": ("steps",),
}


def _as_list(settings: Any, name: str) -> None:
    """A program may write heads as "5.5", (5, 5) or a list of those."""
    value = getattr(settings, name)
    if isinstance(value, str | tuple | list):
        is_one = isinstance(value, str) or all(isinstance(x, int) for x in value)
        heads = [value] if is_one and value else value
        names = [".".join(map(str, x)) if isinstance(x, tuple | list) else x for x in heads]
        if not all(isinstance(x, str) for x in names):  # as a number, 7.10 is head 7.1
            raise UsageError(f'Write each head of {name} as a text, such as "7.10".')
        object.__setattr__(settings, name, names or [""] * isinstance(value, str) or None)


@dataclass(frozen=True)
class Focus:
    """What to show."""

    view: View | None = flag(
        None,
        "overview, map, text, steps, heads, positions, embeddings or, for a run with snapshots, "
        "history. The other flags imply one.",
        "VIEW",
    )
    head: list[str] | None = flag(None, "A head to draw, such as 5.5. Repeat it for more.", "L.H")
    layer: int | None = flag(None, "All the heads of a layer; for embeddings, its output.", "L")
    token: str | None = flag(
        None,
        "The word whose attention is shown. it#2 is the second 'it'; #7 is position 7.",
        "WORD",
    )
    to: str | None = flag(
        None, "Show who looks at this word. With --token, rank the heads that link the two.", "WORD"
    )
    kind: Kind | None = flag(
        None, "In an encoder-decoder: cross (default), encoder or decoder.", "KIND"
    )
    measure: Measure = flag(
        "raw",
        "raw weights, norm (weighted by what is passed on) or rollout (through the layers).",
        "NAME",
    )
    words: bool = flag(False, "Merge sub-word tokens into words.")
    window: str | None = flag(None, "Draw only these positions, such as 20:40.", "FROM:TO")
    simple: bool = flag(False, "The lesson with Q = K = V = the embeddings.")

    def __post_init__(self) -> None:
        _as_list(self, "head")
        check_types(self)
        for name, choices in {"view": get_args(View), "measure": get_args(Measure)}.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise UsageError(
                    f"There is no {name} '{value}'. {did_you_mean(str(value), choices)}"
                )
        if self.head and not self.heads:
            raise UsageError("--head is empty. Write LAYER.HEAD, such as 0.1.")
        if self.head and self.layer is not None:
            raise UsageError("--head names its layer already. Use --head or --layer, not both.")
        if self.layer is not None and self.layer < 0:
            raise UsageError("Layers count from 0. Give --layer 0 or more.")
        if self.window is not None and not self.positions:
            raise UsageError("--window is FROM:TO with TO above FROM, such as 20:40.")
        view = self.implied_view
        for name, views in APPLIES.items():
            if view is not None and view not in views and self._is_set(name):
                raise UsageError(
                    f"--{name} does nothing in the {view} view. Leave it out, or use --view "
                    f"{' or '.join(views)}."
                )
        if self.measure == "rollout" and (view == "overview" or (self.token and self.to)):
            raise UsageError("Rollout mixes the heads, so it cannot rank them. Use --measure raw.")
        if view == "history" and len(self.heads) > 1:
            raise UsageError("The filmstrip follows one head. Give --head once.")
        if view == "steps" and len(self.heads) > 1:
            raise UsageError("The lesson follows one head. Give --head once.")

    @property
    def heads(self) -> list[Head]:
        return parse_heads(self.head or [])

    @property
    def positions(self) -> range | None:
        match = re.fullmatch(r"([0-9]{0,9}):([0-9]{0,9})", self.window or "")
        return range(int(match[1] or 0), int(match[2] or MAX_TOKENS)) if match else None

    @property
    def implied_view(self) -> View | None:
        """None if no flag says; the model and the text then decide."""
        if self.view is not None:
            return self.view
        if self.simple:
            return "steps"
        if self.token is not None or self.to is not None:
            return "text"
        for_maps = any(map(self._is_set, ("head", "layer", "words", "window")))
        return "map" if for_maps or self.measure == "rollout" else None

    def arguments(self) -> list[str]:
        """The flags that give this focus, without a --view that the others imply."""
        arguments = as_flags(self)
        implied = {"text": self.token or self.to, "steps": self.simple, "map": self.head}
        return arguments[2:] if implied.get(self.view or "") else arguments

    def window_in(self, length: int) -> range | None:
        """The positions that --window asks for, in a text of this length."""
        window = self.positions
        if window and window.start >= length:
            raise UsageError(f"The window starts past the text. Start it from 0 to {length - 1}.")
        return window and range(window.start, min(window.stop, length))

    def _is_set(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False and (name, value) != ("measure", "raw")


@dataclass(frozen=True)
class Subject:
    """The text."""

    pair: str | None = flag(None, "For an encoder: a second sentence, in its own segment.", "TEXT")
    chat: bool = flag(False, "Put the text through the chat template, as a user's message.")
    system: str | None = flag(None, "The system message, with --chat.", "TEXT")
    target: str | None = flag(
        None, "A translation to explain, in place of the model's own.", "TEXT"
    )
    generate: int = flag(0, "Let a decoder add its N likeliest tokens first.", "N")

    def __post_init__(self) -> None:
        check_types(self)
        if not 0 <= self.generate < MAX_TOKENS:
            raise UsageError(f"--generate must be from 0 to {MAX_TOKENS - 1:,}.")


@dataclass(frozen=True)
class Experiment:
    """Experiments."""

    ablate: list[str] | None = flag(
        None, "Switch these heads off and show the harm, beside random ones.", "L.H,L.H"
    )
    compare: str | None = flag(None, "A second text, drawn beside the first.", "TEXT")
    compare_model: str | None = flag(
        None, "A second model or checkpoint, such as RUN@last.", "MODEL"
    )
    seed: int = flag(0, "For the random tokens and the random heads.", "N")

    def __post_init__(self) -> None:
        _as_list(self, "ablate")
        check_types(self)
        if self.ablate and not self.ablated:
            raise UsageError("--ablate is empty. Write heads such as 5.5,6.9.")
        if self.ablate and self.compares:
            raise UsageError("--ablate is a comparison already. Use it or --compare, not both.")

    @property
    def ablated(self) -> list[Head]:
        return parse_heads(self.ablate or [])

    @property
    def compares(self) -> bool:
        return self.compare is not None or self.compare_model is not None
