"""What `tfm evaluate` shows."""

from collections.abc import Iterator

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from tfm.cli.console import console
from tfm.cli.views import theme
from tfm.cli.views.facts import Facts, plural
from tfm.cli.views.ramps import DARK, Scale, colours, filled
from tfm.cli.views.safe import visible
from tfm.model.inference.decoding import end_ids
from tfm.model.training.evaluation import NOTABLE_UNKNOWN_SHARE, Surprise, TextScores
from tfm.model.training.events import TranslationScores
from tfm.tokenizer.stream import TextStream
from tfm.tokenizer.tokenizer import Tokenizer

_SCALE = Scale(top=12.0)  # bits
_WHICH_TOKENS = {
    "answers": ": only the assistant's answers, each with its end token",
    "items": ", with an end token for each item",
}


def text_scores(scores: TextScores, tokenizer: Tokenizer) -> list[RenderableType]:
    masked = scores.scored == "hidden tokens"
    scored = "hidden token" if masked else "token"
    compared = (
        "estimated from blanks, so unlike a decoder's" if masked else "fair between tokenizers"
    )
    which = _WHICH_TOKENS.get(scores.scored, "")
    rows = [
        (
            "Bits per byte",
            _figure(f"{scores.bits_per_byte:.4f}", f"lower is better; {compared}"),
        ),
        ("Loss", _figure(f"{scores.loss:.4f}", f"nats a {scored}", "")),
        (
            "Perplexity",
            _figure(
                f"{scores.perplexity:,.2f}",
                f"as unsure of a {scored} as of a choice among this many",
                "",
            ),
        ),
        ("Text", Text(f"{plural(scores.tokens, 'token')}, {plural(scores.bytes, 'byte')}{which}")),
    ]
    if scores.unknown_share >= NOTABLE_UNKNOWN_SHARE:
        remark = "of the characters, which flatters the figures above"
        rows.append(("Unknown", _figure(f"{scores.unknown_share:.1%}", remark, theme.WARNING)))
    return [*([surprise(scores.surprise, tokenizer)] if scores.surprise else []), Facts(rows)]


def translation_scores(scores: TranslationScores) -> list[RenderableType]:
    """Lines rather than a table, so that a signature is never broken."""
    rows = [
        ("BLEU ", _figure(f"{scores.bleu:.2f}", scores.signature)),
        ("chrF ", _figure(f"{scores.chrf:.2f}", scores.chrf_signature)),
        ("Exact", _figure(f"{scores.exact:.1%}", f"of {scores.sentences:,} outputs", "")),
    ]
    return [
        Text.assemble((label + "  ", theme.MUTED), text, no_wrap=True, overflow="ignore")
        for label, text in rows
    ]


def surprise(tokens: Surprise, tokenizer: Tokenizer) -> RenderableType:
    """The text with each token shaded by its loss; without colour, the loss follows in braces."""
    ramp, text = colours(DARK.weights), Text()
    out = console()
    colour = out.color_system in ("256", "truecolor") and not out.no_color
    for piece, bits in _whole_characters(tokens, tokenizer):
        shown = visible(piece, keep="\n")
        if colour:
            text.append(
                shown.replace("\n", " \n"), filled(ramp[int(_SCALE.levels(np.array(bits)))])
            )
        else:
            text.append(f"{shown}{{{bits:.0f}}}" if bits >= 4 else shown)
    if not colour:
        legend = Text("{n}: the token before took n bits to guess. Below 4 is not marked.")
    else:
        legend = Text("expected  0 ", theme.MUTED)
        for shade in ramp:
            legend.append(" ", filled(shade))
        legend.append(f" {_SCALE.top:.0f} bits or more  surprising")
    return Group(text, Text(), legend, Text())


def _whole_characters(tokens: Surprise, tokenizer: Tokenizer) -> Iterator[tuple[str, float]]:
    """A character that is split over tokens appears once, with the bits of them all."""
    stream, total, ends = TextStream(tokenizer), 0.0, end_ids(tokenizer)
    for id, bits in zip(tokens.ids, tokens.bits, strict=True):
        total += bits
        if piece := stream.push(id):
            yield piece, total
            yield from [("\n", 0.0)] * (id in ends)
            total = 0.0


def _figure(value: str, remark: str, style: str = f"bold {theme.ACCENT}") -> Text:
    return Text.assemble((value, style), (f"  {remark}", theme.MUTED))
