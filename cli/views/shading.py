"""A text with a colour behind each token, for any one number a token."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.ramps import Scale
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import PROSE_WIDTH, Lines, Screen
from tfm.model.inspection.tokens import Span, Tokens

NOTED_FROM = 0.05  # without colour, a word's number follows it from this share of the scale
INDENT = "  "


def shaded_text(
    tokens: Tokens,
    values: np.ndarray,
    scale: Scale,
    screen: Screen,
    *,
    chosen: Collection[int] = (),
    apart: Collection[int] = (),
    averaged: bool = False,
    words: Sequence[Span] | None = None,
) -> Lines:
    """NaN is left unshaded. `chosen` positions are underlined, and those `apart` are orange.

    The values of several tokens add up, unless they are `averaged`. `words` picks a part.
    """
    total = np.mean if averaged else np.sum

    def piece(part: Span) -> tuple[str, Style]:
        value, style = float(total(values[part])), Style(color=theme.MUTED)
        if part[0] in apart:
            style = Style(color=theme.SECOND)
        elif not np.isnan(value):
            style = screen.fill(value, scale)
        if part[0] in chosen:
            style += Style(bold=True, underline=True)
        spelling = "".join(tokens.spellings[i] for i in part)
        return visible(spelling).replace("<|endoftext|>", "<eot>"), style

    def drawn(word: Span) -> Text:
        text = Text.assemble(*map(piece, _whole_characters(tokens, word)))
        if screen.palette is not None:
            return text
        plain, value = text.plain, float(total(np.nan_to_num(values[word])))
        if any(position in chosen for position in word):
            body = plain.lstrip(" ")
            plain = f"{plain[: len(plain) - len(body)]}*{body}*"
        is_noted = abs(value) >= NOTED_FROM * max(1, scale.top)
        return Text(f"{plain}({value:.2f})" if is_noted else plain)

    pieces, position = [], 0
    for word in words or tokens.words:
        if word[0] != position:
            pieces.append(Text(" …", theme.MUTED))
        pieces.append(drawn(word))
        position = word[-1] + 1
    if position < len(tokens):
        pieces.append(Text(" …", theme.MUTED))
    return _wrapped(pieces, min(screen.width, PROSE_WIDTH))


def _whole_characters(tokens: Tokens, word: Span) -> list[Span]:
    """A word's tokens, with those that end inside a character joined to the next."""
    parts: list[Span] = [[]]
    for position in word:
        parts[-1].append(position)
        if tokens.spellings[position].strip():
            parts.append([])
    return [part for part in parts if part]


def _wrapped(words: Iterable[Text], width: int) -> Lines:
    lines = [Text(INDENT)]
    for word in words:
        if lines[-1].cell_len + word.cell_len > width and lines[-1].plain.strip():
            lines.append(Text(INDENT))
        if lines[-1].cell_len + word.cell_len <= width:
            lines[-1].append_text(word)
            continue
        for i, character in enumerate(word.plain):  # a word longer than a line
            if cell_len(lines[-1].plain + character) > width:
                lines.append(Text(INDENT))
            lines[-1].append_text(word[i : i + 1])
    return lines
