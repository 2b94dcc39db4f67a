"""The settings that both explain commands share. They are also flags, so torch is not imported."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tfm.model.inference.settings import check_types
from tfm.tokenizer.common.errors import UsageError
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
