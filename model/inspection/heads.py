"""How heads and kinds of attention are named. Light enough to check arguments with."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tfm.model.config import ModelConfig
from tfm.tokenizer.common.errors import UsageError

Kind = Literal["encoder", "decoder", "cross"]
Measure = Literal["raw", "norm", "rollout"]

WHOLE_LAYER = -1  # in place of a head's number, for rollout, which mixes a layer's heads


class Head(NamedTuple):
    """`7.10` is layer 7, head 10. Both count from 0."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer}" if self.head == WHOLE_LAYER else f"{self.layer}.{self.head}"


def parse_heads(names: Iterable[str]) -> list[Head]:
    """Read heads from the way that people write them, each once.

    >>> parse_heads(["5.5,7.10", "5.5"])
    [Head(layer=5, head=5), Head(layer=7, head=10)]
    """
    heads = []
    for name in ",".join(names).replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,6})\.([0-9]{1,6})", name)
        if not match:
            raise UsageError(f"'{name[:40]}' is not a head. Write LAYER.HEAD, such as 0.1.")
        heads.append(Head(int(match[1]), int(match[2])))
    return list(dict.fromkeys(heads))


def kinds_of(config: ModelConfig) -> list[Kind]:
    """The kinds of attention that a model has, its default first."""
    if config.architecture == "encoder-decoder":
        return ["cross", "encoder", "decoder"]
    return [config.architecture]


def choose_kind(config: ModelConfig, kind: Kind | None) -> Kind:
    kinds = kinds_of(config)
    if kind is not None and kind not in kinds:
        raise UsageError(f"This model has no {kind} attention. Use --kind {' or '.join(kinds)}.")
    return kind or kinds[0]


def count_layers(config: ModelConfig, kind: Kind) -> int:
    return (config.encoder_layers if kind == "encoder" else 0) or config.layers


def all_heads(config: ModelConfig, kind: Kind) -> list[Head]:
    layers = range(count_layers(config, kind))
    return [Head(layer, head) for layer in layers for head in range(config.heads)]


def check_heads(config: ModelConfig, kind: Kind, heads: Iterable[Head]) -> None:
    layers = count_layers(config, kind)
    for head in heads:
        if not (0 <= head.layer < layers and 0 <= head.head < config.heads):
            raise UsageError(
                f"There is no head {head.layer}.{head.head}. Choose a layer from 0 to "
                f"{layers - 1} and a head from 0 to {config.heads - 1}."
            )
