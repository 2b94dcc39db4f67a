"""`tfm evaluate --surprise`: a text, with each token shaded by its loss."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.text import Text

from tfm.cli.console import console
from tfm.cli.views import theme
from tfm.cli.views.ramps import Scale, colours, filled
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen
from tfm.model.evaluation.scores import Scores
from tfm.model.inference.decoding import end_ids
from tfm.tokenizer.stream import TextStream
from tfm.tokenizer.tokenizer import Tokenizer

_SCALE = Scale(top=12.0)  # bits


def surprise(screen: Screen, scores: Scores, tokenizer: Tokenizer) -> Lines:
    """Without colour, a token's loss follows it in braces."""
    ramp = colours(screen.palette.weights) if screen.palette else None
    text = Text()
    for piece, bits in _whole_characters(scores["surprise"], tokenizer):
        shown = visible(piece, keep="\n")
        if ramp:
            shade = ramp[int(_SCALE.levels(np.array(bits)))]
            text.append(shown.replace("\n", " \n"), filled(shade))
        else:
            text.append(f"{shown}{{{bits:.0f}}}" if bits >= 4 else shown)
    if ramp:
        legend = Text("expected  0 ", theme.MUTED)
        for shade in ramp:
            legend.append(" ", filled(shade))
        legend.append(f" {_SCALE.top:.0f} bits or more  surprising")
    else:
        legend = Text("{n}: the token before took n bits to guess. Below 4 is not marked.")
    return [*text.wrap(console(), screen.width), Text(), legend]


def _whole_characters(tokens: dict[str, Any], tokenizer: Tokenizer) -> Iterator[tuple[str, float]]:
    """A character that is split over tokens appears once, with the bits of them all."""
    stream, total, ends = TextStream(tokenizer), 0.0, end_ids(tokenizer)
    for id, bits in zip(tokens["ids"], tokens["bits"], strict=True):
        total += bits
        if piece := stream.push(id):
            yield piece, total
            if id in ends:
                yield "\n", 0.0
            total = 0.0
