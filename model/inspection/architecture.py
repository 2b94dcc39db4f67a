"""A model's parts in the order that a token meets them, with their shapes and parameter counts.

It is worked out from the settings alone, so no weights are read and torch is not imported.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from tfm.model.config import ModelConfig
from tfm.model.shapes import count_parameters, weight_shapes
from tfm.tokenizer.common.errors import UsageError

PartKind = Literal["embedding", "norm", "attention", "feed_forward", "output"]


@dataclass(frozen=True)
class Part:
    kind: PartKind
    name: str
    shape: str  # "768 → 3,072" for a linear map, "50,257 × 768" for a table; T counts tokens
    parameters: int


@dataclass(frozen=True)
class Sublayer:
    """A branch that reads the residual stream, and whose result is added to it."""

    name: str
    parts: list[Part]
    norm_after: Part | None  # in a post-norm block, it normalises the sum


@dataclass(frozen=True)
class StackLayout:
    name: str  # encoder or decoder
    before: list[Part]
    layers: int
    block: list[Sublayer]
    after: list[Part]
    output: str  # what leaves it, with its shape

    @property
    def block_parameters(self) -> int:
        parts = [part for sublayer in self.block for part in (*sublayer.parts, sublayer.norm_after)]
        return sum(part.parameters for part in parts if part)


@dataclass(frozen=True, repr=False)
class Architecture:
    name: str
    config: ModelConfig
    stacks: list[StackLayout]
    parameters: int

    @property
    def data(self) -> dict[str, Any]:
        stacks = [dataclasses.asdict(stack) for stack in self.stacks]
        return {"name": self.name, "parameters": self.parameters, "diagram": stacks}

    def __repr__(self) -> str:
        return f"<Architecture of {self.name}: {self.parameters:,} parameters>"


def describe_architecture(name: str, config: ModelConfig) -> Architecture:
    if config.mixer != "attention" or not config.residual or config.norm == "none":
        raise UsageError(
            f"{name} lacks attention, norms or the residual stream, which the diagram is made "
            "of. Leave out --diagram to see its settings."
        )
    parts = _Parts(config)
    stacks = [parts.stack(stack) for stack in config.architecture.split("-")]
    return Architecture(name, config, stacks, count_parameters(config))


class _Parts:
    def __init__(self, config: ModelConfig) -> None:
        self.config, self.shapes = config, weight_shapes(config)
        self.width = f"{config.width:,}"

    def part(self, kind: PartKind, name: str, shape: str, *modules: str) -> Part:
        """A part that holds the weights of these modules."""
        prefixes = tuple(f"{module}." for module in modules)
        own = [size for key, size in self.shapes.items() if f"{key}.".startswith(prefixes)]
        return Part(kind, name, shape, sum(map(math.prod, own)))

    def norm(self, module: str) -> Part:
        name = "RMSNorm" if self.config.norm == "rms" else "LayerNorm"
        return self.part("norm", name, self.width, module)

    def stack(self, stack: str) -> StackLayout:
        config, block = self.config, f"{stack}.blocks.0"
        follows_encoder = stack == "decoder" and config.architecture == "encoder-decoder"
        branches = {"attention": self.attention(f"{block}.attention", stack)}
        if follows_encoder:
            branches["cross_attention"] = self.attention(f"{block}.cross_attention", "cross")
        branches["feed_forward"] = self.feed_forward(f"{block}.feed_forward")
        pre_norm, sublayers = config.norm_position == "pre", []
        for module, parts in branches.items():
            norm = self.norm(f"{block}.{module}_norm")
            name = _SUBLAYERS[module]
            inside, after_it = ([norm, *parts], None) if pre_norm else (parts, norm)
            sublayers.append(Sublayer(name, inside, after_it))
        before = self.embedding(stack)
        if follows_encoder:  # the encoder's tables serve it too, and are counted there
            before = [_shared(x) if x.name != _POSITION_BIAS else x for x in before]
        after = [self.norm(f"{stack}.norm")] if pre_norm else []
        output = f"memory, S × {self.width}"
        if config.architecture.endswith(stack):
            head, output = self.head()
            after += head
        layers = config.encoder_layers if stack == "encoder" else 0
        return StackLayout(stack, before, layers or config.layers, sublayers, after, output)

    def embedding(self, stack: str) -> list[Part]:
        config = self.config

        def table(name: str, rows: int, module: str) -> Part:
            return self.part("embedding", name, f"{rows:,} × {self.width}", f"embedding.{module}")

        parts = [table("Token embedding", config.vocab_size, "tokens")]
        if config.positions == "learned":
            parts.append(table("+ Positions", config.context, "positions"))
        elif config.positions == "sinusoidal":
            parts.append(self.part("embedding", "+ Positions", "sinusoidal"))
        elif config.positions == "relative":
            shape = f"{config.position_buckets} × {config.heads}, for the scores"
            parts.append(self.part("embedding", _POSITION_BIAS, shape, f"{stack}.position_bias"))
        if config.segments:
            parts.append(table("+ Segments", config.segments, "segments"))
        if config.embedding_norm:
            parts.append(self.norm("embedding.norm"))
        return parts

    def attention(self, module: str, kind: str) -> list[Part]:
        config = self.config
        heads = f"{config.heads} × {config.head_width}"
        shape = f"{self.width} → {heads} each"
        if config.kv_heads < config.heads:  # grouped-query attention
            shape = f"{self.width} → {heads}; K, V {config.kv_heads} × {config.head_width}"
        name = "Q, K, V with RoPE" if config.positions == "rotary" else "Q, K, V"
        if kind == "cross":
            name = "Q; K, V of memory"
        projections = [f"{module}.{x}" for x in ("query", "key", "value", "query_norm", "key_norm")]
        names = {"encoder": "Attention", "decoder": "Causal attention", "cross": "Cross-attention"}
        if not config.causal_mask:
            names["decoder"] = "Attention"
        own = "S" if kind == "encoder" and config.encoder_layers else "T"
        maps = f"{config.heads} maps of {own} × {'S' if kind == 'cross' else own}"
        joined = f"{config.heads * config.head_width:,} → {self.width}"
        return [
            self.part("attention", name, shape, *projections),
            self.part("attention", names[kind], maps),
            self.part("attention", "Join the heads", joined, f"{module}.output"),
        ]

    def feed_forward(self, module: str) -> list[Part]:
        inner, gated = f"{self.config.ff_width:,}", self.config.gated
        activation = _ACTIVATIONS[self.config.activation]
        name = f"{activation}(gate) × up" if gated else f"Up, {activation}"
        shape = f"{self.width} → {inner}" + (" each" if gated else "")
        return [
            self.part("feed_forward", name, shape, f"{module}.up", f"{module}.gate"),
            self.part("feed_forward", "Down", f"{inner} → {self.width}", f"{module}.down"),
        ]

    def head(self) -> tuple[list[Part], str]:
        config, square = self.config, f"{self.width} → {self.width}"
        if config.output_head == "none":
            return [], f"hidden states, T × {self.width}"
        if config.labels:
            count = len(config.labels)
            pooler = self.part("output", "Linear", square, "classifier.transform")
            labels = self.part("output", "Labels", f"{self.width} → {count}", "classifier.labels")
            size = (
                f"T × {count}"
                if config.output_head == "tagger"
                else f"{count}, {_POOLED[config.pooling]}"
            )
            return [pooler, labels] if config.prediction_layer else [labels], f"logits, {size}"
        linear = [self.part("output", "Linear", square, "head.transform"), self.norm("head.norm")]
        shape = f"{self.width} → {config.vocab_size:,}" + (
            ", tied" if config.tie_embeddings else ""
        )
        unembedding = self.part("output", "Unembedding", shape, "head.tokens", "head.bias")
        parts = [*linear, unembedding] if config.prediction_layer else [unembedding]
        return parts, f"logits, T × {config.vocab_size:,}"


_SUBLAYERS = {
    "attention": "self-attention",
    "cross_attention": "cross-attention",
    "feed_forward": "feed-forward network",
}
_POOLED = {"first": "at token 0", "last": "at the last token", "mean": "of the tokens' mean"}
_POSITION_BIAS = "Position bias"
_ACTIVATIONS = {
    "relu": "ReLU",
    "relu2": "ReLU²",
    "gelu": "GELU",
    "gelu-tanh": "GELU",
    "silu": "SiLU",
}


def _shared(part: Part) -> Part:
    if not part.parameters:
        return part
    return dataclasses.replace(part, shape=f"{part.shape}, shared", parameters=0)
