"""The seam through which explanations watch, and ablations change, the real forward pass.

A *probe* is asked once for each stop of the pass, `probe(kind, layer)`. It answers None to let
that stop run at full speed, or with a *tap*. The tap is handed every intermediate value by name
and returns the value to go on with, usually the same one.

    kind "encoder" or "decoder", layer EMBEDDING     each (batch, tokens, width)
        tokens, positions (if they are added), embedded
    kind "encoder", "decoder" or "cross", layer 0, 1, …
        input                                        (batch, tokens, width)
        queries, keys, values                        (batch, heads, tokens, head_width)
        dot_products, scaled, masked, weights        (batch, heads, queries, keys)
        mixed                                        (batch, heads, queries, head_width)
        output                                       (batch, queries, width)
        block_output (not for "cross")               (batch, tokens, width)

Queries and keys are shown as they enter the dot product: rotated, and one set for every head.
"""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

Kind = Literal["encoder", "decoder", "cross"]
Tap = Callable[[str, Tensor], Tensor]
Probe = Callable[[Kind, int], Tap | None]

EMBEDDING = -1


def untapped(name: str, value: Tensor) -> Tensor:
    return value


def unprobed(kind: Kind, layer: int) -> None:
    return None
