"""The settings that describe a Transformer. GPT-2, Llama, BERT and T5 are choices of them."""

import dataclasses
import math
from dataclasses import MISSING, dataclass
from typing import Any, Literal, get_args, get_origin

from tfm.tokenizer.common.errors import TfmError, did_you_mean
from tfm.tokenizer.common.flags import flag

Architecture = Literal["decoder", "encoder", "encoder-decoder"]
Activation = Literal["relu", "relu2", "gelu", "gelu-tanh", "silu"]
Norm = Literal["rms", "layer", "none"]
Mixer = Literal["attention", "lstm"]
NormPosition = Literal["pre", "post"]
Positions = Literal["rotary", "learned", "sinusoidal", "relative", "none"]
OutputHead = Literal["language", "classifier", "tagger", "none"]
HeadActivation = Literal["same", "gelu", "relu", "tanh"]
Pooling = Literal["first", "mean", "last"]
LabelKind = Literal["single-label", "multi-label", "regression"]

# Far above any published model, and low enough that a damaged file is refused before it is built.
LIMITS = {
    "vocab_size": 2_000_000,
    "context": 16_777_216,
    "width": 65_536,
    "layers": 512,
    "heads": 1_024,
    "kv_heads": 1_024,
    "head_width": 65_536,
    "ff_width": 524_288,
    "position_buckets": 65_536,
    "max_distance": 16_777_216,
}


@dataclass(frozen=True)
class RotaryScaling:
    """Llama 3's way to stretch a context: slow waves are slowed further, fast ones are kept."""

    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            _check_type(name, value, float)
            _require(value > 0, f"{name} must be above 0, not {value}")
        _require(
            self.high_frequency_factor > self.low_frequency_factor,
            "high_frequency_factor must be above low_frequency_factor",
        )


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are the layout that transformers and llama.cpp both know as `arcee`.

    A field that is declared with `flag` is also a flag of `tfm train`.
    """

    vocab_size: int = flag(MISSING, "Tokens in the new tokenizer; 257 is one for each byte.")
    context: int = flag(MISSING, "The most tokens that the model sees at once.", least=2)
    width: int = flag(MISSING, "The length of each token's vector in the residual stream.", least=2)
    layers: int = flag(MISSING, "Blocks in the stack; for pairs, in the decoder.")
    heads: int = flag(MISSING, "Attention heads in each block.")
    # In these three, 0 stands for `heads`, `width / heads` and `4 × width`.
    kv_heads: int = flag(0, "Key and value heads. Fewer than --heads is grouped-query attention.")
    head_width: int = 0
    ff_width: int = flag(0, "The inner width of the feed-forward networks.")
    architecture: Architecture = "decoder"
    encoder_layers: int = flag(0, "Blocks in the encoder, for pairs.")

    activation: Activation = flag("relu2", "The feed-forward function.")
    gated: bool = flag(False, "Gate the feed-forward networks; with silu this is SwiGLU.")
    norm: Norm = flag("rms", "RMSNorm, LayerNorm or none.")
    norm_position: NormPosition = flag("pre", "Normalise before or after each sub-layer.")
    norm_eps: float = 1e-5
    parallel_blocks: bool = False  # attention and the feed-forward network read the same input
    residual: bool = flag(True, "Add each sub-layer's output to its input.")
    mixer: Mixer = flag("attention", "What moves information between tokens; lstm is a baseline.")
    scale_scores: bool = flag(True, "Divide attention scores by √head_width. T5 does not.")
    causal_mask: bool = flag(True, "Hide later tokens from each token of a decoder.")
    qk_norm: bool = flag(False, "Normalise each head's queries and keys.")
    qkv_bias: bool = False
    bias: bool = flag(False, "Give every projection a bias.")  # the flag also sets `qkv_bias`

    positions: Positions = flag("rotary", "The positional encoding; rotary is RoPE.")
    rotary_base: float = 10_000.0
    rotary_scaling: RotaryScaling | None = None
    rotary_share: float = 1.0  # the part of each head's dimensions that RoPE turns
    position_buckets: int = 32  # these two are for relative positions, with T5's values
    max_distance: int = 128

    tie_embeddings: bool = flag(True, "Use one table for input and output tokens.")
    embedding_scale: float = 1.0
    embedding_norm: bool = False  # these two are BERT's
    segments: int = 0

    # What the last hidden states become: logits of tokens, of labels for the whole text, of labels
    # for each token, or nothing more, as in a sentence encoder.
    output_head: OutputHead = "language"
    prediction_layer: bool = False  # a hidden layer inside the output head
    head_activation: HeadActivation = "same"  # that layer's function; "same" means `activation`
    output_scale: float = 1.0  # multiplies the hidden states as they enter the language head
    pooling: Pooling = "first"  # the token, or the mean of all, that a classifier reads
    labels: tuple[str, ...] = ()
    label_kind: LabelKind = "single-label"

    # Dropout acts on the embeddings and on each sub-layer's output.
    dropout: float = flag(0.0, "The share of activations dropped while training.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check_type(field.name, getattr(self, field.name), field.type)
        _require(self.heads > 0, "heads must be at least 1")
        _require(
            self.head_width > 0 or self.width % self.heads == 0,
            f"width ({self.width}) must be a multiple of heads ({self.heads})",
        )
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "head_width", self.head_width or self.width // self.heads)
        object.__setattr__(self, "ff_width", self.ff_width or 4 * self.width)
        self._check_ranges()
        self._check_combinations()

    @property
    def rotary_width(self) -> int:
        """How many of a head's dimensions RoPE turns."""
        return int(self.head_width * self.rotary_share)

    @property
    def lstm_width(self) -> int:
        """An LSTM of this width, with its output projection, has as many weights as attention."""
        return round(0.554 * self.width)

    def _check_ranges(self) -> None:
        for name, most in LIMITS.items():
            value = getattr(self, name)
            _require(1 <= value <= most, f"{name} must be from 1 to {most:,}, not {value:,}")
        _require(0 <= self.segments <= 256, "segments must be from 0 to 256")
        _require(0 <= self.dropout < 1, "dropout must be at least 0 and below 1")
        _require(0 <= self.rotary_share <= 1, "rotary_share must be from 0 to 1")
        for name in ("norm_eps", "rotary_base", "embedding_scale", "output_scale"):
            _require(getattr(self, name) > 0, f"{name} must be above 0")
        _require(
            2 <= self.position_buckets // 2 < self.max_distance,
            "position_buckets must be at least 4, and below twice max_distance",
        )

    def _check_combinations(self) -> None:
        _require(
            self.heads % self.kv_heads == 0,
            f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})",
        )
        turned = "head_width" if self.rotary_share == 1 else "head_width × rotary_share"
        _require(
            self.positions != "rotary" or self.rotary_width % 2 == 0,
            f"{turned} ({self.rotary_width}) must be even, because rotary positions turn pairs",
        )
        if self.architecture == "encoder-decoder":
            most = LIMITS["layers"]
            _require(1 <= self.encoder_layers <= most, f"encoder_layers must be from 1 to {most}")
        else:
            _require(self.encoder_layers == 0, "only an encoder-decoder has encoder_layers")
        _require(
            not self.parallel_blocks or (self.norm_position == "pre" and self.residual),
            "parallel_blocks needs norm_position = pre, and a residual stream",
        )
        _require(
            self.mixer == "attention" or self.architecture == "decoder",
            "only a decoder can have an LSTM",
        )
        _require(
            self.causal_mask or self.architecture != "encoder",
            "an encoder has no causal mask to remove",
        )
        reads_last = self.output_head == "classifier" and self.pooling == "last"
        _require(
            self.output_head == "language"
            or self.architecture == "encoder"
            or (self.architecture == "decoder" and reads_last),
            f"only an encoder can have output_head = {self.output_head}",
        )
        _require(
            bool(self.labels) == (self.output_head in ("classifier", "tagger")),
            "a classifier or a tagger needs labels and no other model has them",
        )

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ModelConfig":
        known = {field.name: field for field in dataclasses.fields(cls)}
        if name := min(values.keys() - known.keys(), default=None):
            raise TfmError(f"Unknown model setting '{name}'. {did_you_mean(name, known)}")
        for name, field in known.items():
            _require(name in values or field.default is not MISSING, f"{name} is missing")
        scaling = values.get("rotary_scaling")
        if isinstance(scaling, dict):
            names = [field.name for field in dataclasses.fields(RotaryScaling)]
            _require(set(scaling) == set(names), f"rotary_scaling needs {', '.join(names)}")
            values = values | {"rotary_scaling": RotaryScaling(**scaling)}
        if isinstance(values.get("labels"), list):
            values = values | {"labels": tuple(values["labels"])}
        return cls(**values)


def _check_type(name: str, value: Any, expected: Any) -> None:
    if get_origin(expected) is Literal:
        choices = get_args(expected)
        _require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
    elif get_origin(expected) is tuple:
        texts = isinstance(value, tuple) and all(isinstance(item, str) for item in value)
        _require(texts, f"{name} must be a list of names")
    elif expected is float:
        number = type(value) in (int, float) and abs(value) < math.inf
        _require(number, f"{name} must be a number, not {value!r}")
    elif expected in (int, bool):
        kind = "a whole number" if expected is int else "true or false"
        _require(type(value) is expected, f"{name} must be {kind}, not {value!r}")
    else:
        _require(isinstance(value, expected), f"{name} cannot be {value!r}")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise TfmError(f"Invalid model setting: {problem}.")
