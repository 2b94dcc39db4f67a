"""The name and shape of every weight, by arithmetic alone, so sizes are known before building."""

import math

from tfm.model.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]


def weight_shapes(config: ModelConfig) -> Shapes:
    """The keys and shapes of `Transformer(config).state_dict()`."""
    width = config.width
    shapes: Shapes = {"embedding.tokens.weight": (config.vocab_size, width)}
    if config.positions == "learned":
        shapes["embedding.positions.weight"] = (config.context, width)
    if config.segments:
        shapes["embedding.segments.weight"] = (config.segments, width)
    if config.embedding_norm:
        shapes |= _norm("embedding.norm", config)
    if config.architecture != "decoder":
        shapes |= _stack("encoder", config.encoder_layers or config.layers, config)
    if config.architecture != "encoder":
        shapes |= _stack("decoder", config.layers, config)
    return shapes | (_head(config) if config.output_head == "language" else _classifier(config))


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(shape) for shape in weight_shapes(config).values())


def _head(config: ModelConfig) -> Shapes:
    shapes: Shapes = {}
    if config.prediction_layer:
        shapes["head.bias"] = (config.vocab_size,)
        shapes |= _linear("head.transform", config.width, config.width, True)
        shapes |= _norm("head.norm", config)
    if not config.tie_embeddings:
        shapes["head.tokens.weight"] = (config.vocab_size, config.width)
    return shapes


def _classifier(config: ModelConfig) -> Shapes:
    shapes: Shapes = {}
    if config.labels:
        if config.prediction_layer:
            shapes |= _linear("classifier.transform", config.width, config.width, True)
        bias = config.architecture == "encoder"
        shapes |= _linear("classifier.labels", config.width, len(config.labels), bias)
    return shapes


def _stack(kind: str, layers: int, config: ModelConfig) -> Shapes:
    shapes: Shapes = {}
    if config.positions == "relative":
        shapes[f"{kind}.position_bias.table.weight"] = (config.position_buckets, config.heads)
    for layer in range(layers):
        block = f"{kind}.blocks.{layer}"
        mixer = _lstm if config.mixer == "lstm" else _attention
        shapes |= mixer(f"{block}.attention", config)
        if kind == "decoder" and config.architecture == "encoder-decoder":
            shapes |= _attention(f"{block}.cross_attention", config)
        shapes |= _feed_forward(f"{block}.feed_forward", config)
    return shapes | (_norm(f"{kind}.norm", config) if config.norm_position == "pre" else {})


def _attention(name: str, config: ModelConfig) -> Shapes:
    query_width, kv_width = config.heads * config.head_width, config.kv_heads * config.head_width
    shapes = _norm(f"{name}_norm", config)
    for part, outputs in (("query", query_width), ("key", kv_width), ("value", kv_width)):
        shapes |= _linear(f"{name}.{part}", config.width, outputs, config.qkv_bias)
    shapes |= _linear(f"{name}.output", query_width, config.width, config.bias)
    if config.qk_norm:
        shapes |= {f"{name}.{part}_norm.weight": (config.head_width,) for part in ("query", "key")}
    return shapes


def _lstm(name: str, config: ModelConfig) -> Shapes:
    gates = 4 * config.lstm_width
    return _norm(f"{name}_norm", config) | {
        f"{name}.lstm.weight_ih_l0": (gates, config.width),
        f"{name}.lstm.weight_hh_l0": (gates, config.lstm_width),
        f"{name}.lstm.bias_ih_l0": (gates,),
        f"{name}.lstm.bias_hh_l0": (gates,),
        f"{name}.output.weight": (config.width, config.lstm_width),
    }


def _feed_forward(name: str, config: ModelConfig) -> Shapes:
    shapes = _norm(f"{name}_norm", config)
    for part in ("up", "gate") if config.gated else ("up",):
        shapes |= _linear(f"{name}.{part}", config.width, config.ff_width, config.bias)
    return shapes | _linear(f"{name}.down", config.ff_width, config.width, config.bias)


def _linear(name: str, inputs: int, outputs: int, bias: bool) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _norm(name: str, config: ModelConfig) -> Shapes:
    parts = {"layer": ("weight", "bias"), "rms": ("weight",), "none": ()}[config.norm]
    return {f"{name}.{part}": (config.width,) for part in parts}
