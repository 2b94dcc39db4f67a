"""What describes a family. Each table is read one way to import and the other way to export."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tfm.model.config import ModelConfig
from tfm.tokenizer.common.errors import TfmError

Settings = dict[str, Any]  # fields of our ModelConfig, or keys of their config.json
Keys = dict[str, tuple[str, Any]]  # our setting → their key, and its default
Modules = dict[str, str]  # our module → theirs; {} stands for the layer's number

REQUIRED = object()  # in place of a default: config.json must give the value


@dataclass(frozen=True)
class Variant:
    """The family with one output head, such as BertForSequenceClassification."""

    classes: tuple[str, ...]  # `architectures` in their config.json; exports name the first
    modules: Modules = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    options: Settings = field(default_factory=dict)  # what their config.json must say, to be this


@dataclass(frozen=True)
class Family:
    name: str  # `model_type` in their config.json
    title: str
    variants: tuple[Variant, ...]  # the first is assumed if config.json names no class
    settings: Settings  # our settings that the family fixes
    keys: Keys
    modules: Modules
    prefix: str = ""  # which a checkpoint may leave off its tensors' names
    unused: str = ""  # a pattern for stored tensors that are not part of the computation
    only: Settings = field(default_factory=dict)  # their options, and the one value we support
    bias_keys: tuple[str, ...] = ()  # their switches for biases
    since: str = ""  # the first transformers that has the family, if that is recent

    # How the tensors are stored, where that differs from ours.
    transposed: bool = False  # the blocks' matrices are (inputs, outputs)
    fused: Literal["by part", "by head"] = "by part"  # the order of rows in a joint Q, K, V tensor
    positions_after_padding: bool = False  # the first position's row is pad_token_id + 1
    copies: dict[str, str] = field(default_factory=dict)  # their second names → our weight
    renamed: dict[str, str] = field(default_factory=dict)  # their newer modules → the stored ones
    gated_modules: Modules = field(default_factory=dict)  # other names, in a gated network
    tied_unless_stored: bool = False  # config.json cannot tell whether the output table is tied

    # For settings that the tables above cannot describe: from their config.json, and to it.
    read: Callable[[Settings], Settings] = lambda stored: {}
    write: Callable[[ModelConfig], Settings] = lambda config: {}


def blocks(ours: str, theirs: str, modules: Modules) -> Modules:
    """The names inside one block, spelled out for a stack.

    >>> blocks("decoder", "model.layers", {"attention.query": "q_proj"})
    {'decoder.blocks.{}.attention.query': 'model.layers.{}.q_proj'}
    """
    return {f"{ours}.blocks.{{}}.{a}": f"{theirs}.{{}}.{b}" for a, b in modules.items()}


def decoder_variants(name: str, language: tuple[str, ...], head: str) -> tuple[Variant, ...]:
    """A decoder's `language` classes, and its classifier, which reads the last real token."""
    classifier = {"output_head": "classifier", "pooling": "last"}
    return (
        Variant(language, {"head.tokens": head}),
        Variant((f"{name}ForSequenceClassification",), {"classifier.labels": "score"}, classifier),
    )


# The keys that most families use for the sizes.
SIZES: Keys = {
    "vocab_size": ("vocab_size", REQUIRED),
    "context": ("max_position_embeddings", REQUIRED),
    "width": ("hidden_size", REQUIRED),
    "layers": ("num_hidden_layers", REQUIRED),
    "heads": ("num_attention_heads", REQUIRED),
    "ff_width": ("intermediate_size", REQUIRED),
}

# What GPT-2 and BERT have in common.
CLASSIC = {"norm": "layer", "positions": "learned", "gated": False, "qkv_bias": True, "bias": True}

# Theirs → ours. Exports use the first spelling of each.
ACTIVATIONS = {
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "silu": "silu",
    "swish": "silu",
}


def our_activation(key: str, theirs: object) -> str:
    if not isinstance(theirs, str) or theirs not in ACTIVATIONS:
        raise unsupported(key, theirs, list(ACTIVATIONS))
    return ACTIVATIONS[theirs]


def their_activation(ours: str) -> str:
    return next(theirs for theirs, name in ACTIVATIONS.items() if name == ours)


def unsupported(key: str, value: object, supported: list[Any]) -> TfmError:
    def spell(value: object) -> str:
        return value[:80] if isinstance(value, str) else json.dumps(value)[:80]

    choices = ", ".join(map(spell, supported))
    return TfmError(f"{key} '{spell(value)}' is not supported. tfm supports: {choices}.")
