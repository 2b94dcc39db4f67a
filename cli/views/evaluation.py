"""What `tfm evaluate` shows."""

import math
from collections.abc import Sequence

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import Facts, plural
from tfm.cli.views.ramps import DARK, Scale, colours, filled
from tfm.cli.views.safe import visible
from tfm.model.training.evaluation import TextScores
from tfm.model.training.events import TranslationScores

_SCALE = Scale(top=12.0)  # bits


def text_scores(scores: TextScores, masked: bool) -> RenderableType:
    scored = "hidden token" if masked else "token"
    compared = (
        "estimated from blanks, so unlike a decoder's" if masked else "fair between tokenizers"
    )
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
        ("Text", Text(f"{plural(scores.tokens, 'token')}, {plural(scores.bytes, 'byte')}")),
    ]
    return Facts(rows)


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


def surprise(pieces: Sequence[str], losses: Sequence[float], colour: bool) -> RenderableType:
    """The text with each token shaded by its loss; without colour, the loss follows in braces."""
    ramp, text = colours(DARK.weights), Text()
    for piece, loss in zip(pieces, losses, strict=True):
        bits = loss / math.log(2)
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


def _figure(value: str, remark: str, style: str = f"bold {theme.ACCENT}") -> Text:
    return Text.assemble((value, style), (f"  {remark}", theme.MUTED))
