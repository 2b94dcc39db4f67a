"""Every head of a model under one name, with the hook points at which it can be reached."""

from typing import Literal, NamedTuple

from tfm.model.config import ModelConfig
from tfm.model.inspection.heads import Kind
from tfm.model.inspection.passage import attention_point
from tfm.tokenizer.common.errors import UsageError


class Sublayer(NamedTuple):
    """One multi-head attention. A translator has three kinds, so two of them carry a prefix."""

    kind: Kind
    layer: int
    name: str  # "3", "cross.3" or "encoder.3"

    def point(self, value: str) -> str:
        """The name of a hook point, such as "decoder.3.attention.weights"."""
        return attention_point(self.kind, self.layer, value)


class NamedHead(NamedTuple):
    sublayer: Sublayer
    head: int

    def __str__(self) -> str:
        return f"{self.sublayer.name}.{self.head}"


def predicting_stack(config: ModelConfig) -> Literal["encoder", "decoder"]:
    return "encoder" if config.architecture == "encoder" else "decoder"


def reading_stack(config: ModelConfig) -> Literal["encoder", "decoder"]:
    """The stack that the text enters."""
    return "decoder" if config.architecture == "decoder" else "encoder"


def sublayers(config: ModelConfig) -> list[Sublayer]:
    """In the order in which they run."""
    if config.architecture != "encoder-decoder":
        return [Sublayer(config.architecture, i, str(i)) for i in range(config.layers)]
    found = [Sublayer("encoder", i, f"encoder.{i}") for i in range(config.encoder_layers)]
    for i in range(config.layers):
        found += [Sublayer("decoder", i, str(i)), Sublayer("cross", i, f"cross.{i}")]
    return found


def named_heads(config: ModelConfig) -> dict[str, NamedHead]:
    heads = [NamedHead(sublayer, i) for sublayer in sublayers(config) for i in range(config.heads)]
    return {str(head): head for head in heads}


def find_head(config: ModelConfig, name: str) -> NamedHead:
    heads = named_heads(config)
    if name not in heads:
        first, *_, last = [*heads] * 2
        raise UsageError(f"There is no head '{name[:40]}'. This model's are {first} to {last}.")
    return heads[name]
