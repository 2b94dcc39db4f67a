"""The names of heads, layers and their hook points. torch is not imported."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tfm.model.config import ModelConfig
from tfm.tokenizer.common.errors import UsageError

Kind = Literal["encoder", "decoder", "cross"]
StackName = Literal["encoder", "decoder"]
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


class AttentionLayer(NamedTuple):
    """One multi-head attention. A translator has three kinds, so two of them carry a prefix."""

    kind: Kind
    layer: int
    name: str  # "3", "cross.3" or "encoder.3"
    heads: tuple[str, ...]  # "3.0", "3.1", …

    def point(self, value: str) -> str:
        return attention_point(self.kind, self.layer, value)


def attention_layers(config: ModelConfig) -> list[AttentionLayer]:
    """Of every kind, in the order in which they run."""
    _require_attention(config)

    def named(kind: Kind, layer: int) -> AttentionLayer:
        name = str(layer) if kind == predicting_stack(config) else f"{kind}.{layer}"
        return AttentionLayer(kind, layer, name, tuple(f"{name}.{i}" for i in range(config.heads)))

    if config.architecture != "encoder-decoder":
        return [named(config.architecture, layer) for layer in range(config.layers)]
    found = [named("encoder", layer) for layer in range(count_layers(config, "encoder"))]
    for layer in range(config.layers):
        found += [named("decoder", layer), named("cross", layer)]
    return found


def head_names(config: ModelConfig) -> list[str]:
    return [name for layer in attention_layers(config) for name in layer.heads]


def find_head(config: ModelConfig, name: str) -> tuple[AttentionLayer, int]:
    for layer in attention_layers(config):
        if name in layer.heads:
            return layer, layer.heads.index(name)
    names = head_names(config)
    raise UsageError(f"There is no head '{name[:40]}'. This model's are {names[0]} to {names[-1]}.")


def attention_point(kind: Kind, layer: int, value: str) -> str:
    """
    >>> attention_point("cross", 3, "weights")
    'decoder.3.cross_attention.weights'
    """
    return f"{stack_of(kind)}.{layer}.{attention_name(kind)}.{value}"


def attention_name(kind: Kind) -> str:
    return "cross_attention" if kind == "cross" else "attention"


def stack_of(kind: Kind) -> StackName:
    """Cross-attention runs in the decoder."""
    return "encoder" if kind == "encoder" else "decoder"


def predicting_stack(config: ModelConfig) -> StackName:
    return "encoder" if config.architecture == "encoder" else "decoder"


def reading_stack(config: ModelConfig) -> StackName:
    """The stack that the text enters."""
    return "decoder" if config.architecture == "decoder" else "encoder"


def kinds_of(config: ModelConfig) -> list[Kind]:
    """The kinds of attention that a model has, its default first."""
    _require_attention(config)
    if config.architecture == "encoder-decoder":
        return ["cross", "encoder", "decoder"]
    return [config.architecture]


def choose_kind(config: ModelConfig, kind: Kind | None) -> Kind:
    kinds = kinds_of(config)
    if kind is not None and kind not in kinds:
        raise UsageError(f"This model has no {kind} attention. Use --kind {' or '.join(kinds)}.")
    return kind or kinds[0]


def _require_attention(config: ModelConfig) -> None:
    if config.mixer != "attention":
        raise UsageError(
            "This model has an LSTM in place of attention, so it has no heads to show. Try "
            "tfm explain-prediction with --view next or --view lens."
        )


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
