"""The settings of `tfm explain-attention` and of the API, checked without loading anything."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

from tfm.model.config import ModelConfig
from tfm.model.inspection.heads import (
    Head,
    Kind,
    Measure,
    check_heads,
    choose_kind,
    count_layers,
    parse_heads,
)
from tfm.model.inspection.settings import MAX_TOKENS, ViewSettings, check_text
from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.common.flags import flag


def _as_list(settings: Any, name: str) -> None:
    """A program may write heads as "5.5", (5, 5) or a list of those."""
    value = getattr(settings, name)
    if isinstance(value, str | tuple | list):
        is_one = isinstance(value, str) or all(isinstance(x, int) for x in value)
        heads = [value] if is_one and value else value
        names = [".".join(map(str, x)) if isinstance(x, tuple | list) else x for x in heads]
        if not all(isinstance(x, str) for x in names):  # as a number, 7.10 is head 7.1
            raise UsageError(f'Write each head of {name} as a text, such as "7.10".')
        if value == "":
            raise UsageError(f"--{name} is empty. Write LAYER.HEAD, such as 0.1.")
        object.__setattr__(settings, name, names or None)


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
            _as_list(self, name)
            if (
                (heads := getattr(self, name))
                and isinstance(heads, list)
                and not parse_heads(heads)
            ):
                raise UsageError(f"--{name} is empty. Write LAYER.HEAD, such as 0.1.")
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
        return window and range(window.start, min(window.stop, length))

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
