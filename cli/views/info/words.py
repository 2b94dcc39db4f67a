"""A model's settings, in words."""

from tfm.cli.views.facts import plural
from tfm.model.config import ModelConfig

_PURPOSES = {
    "decoder": "a decoder, which predicts each token from those before it",
    "encoder": "an encoder, which fills in a blank from the tokens around it",
    "encoder-decoder": "an encoder-decoder, which reads one text and writes another",
}
PARTS = {
    "token_embeddings": "Token embeddings",
    "position_embeddings": "Position embeddings",
    "segment_embeddings": "Segment embeddings",
    "attention": "Attention",
    "cross_attention": "Cross-attention",
    "feed_forward": "Feed-forward",
    "output": "Output",
    "norms": "Norms",
}
_ACTIVATIONS = {
    "relu": "ReLU",
    "relu2": "squared ReLU",
    "gelu": "GELU",
    "gelu-tanh": "GELU (tanh form)",
    "silu": "SiLU",
}


def layout_in_words(config: ModelConfig) -> dict[str, str]:
    """A topic for each line, and what there is to say on it."""
    tables = "one table embeds and scores them"
    if not config.tie_embeddings:
        tables = "one table embeds them, another scores them"
    norm = "RMSNorm" if config.norm == "rms" else "LayerNorm"
    return {
        "Kind": _PURPOSES[config.architecture],
        "Context": plural(config.context, "token"),
        "Vocabulary": f"{plural(config.vocab_size, 'token')}; {tables}",
        "Blocks": _blocks(config),
        "Attention": _attention(config),
        "Feed-forward": _feed_forward(config),
        "Positions": _positions(config),
        "Norms": f"{norm} {'before' if config.norm_position == 'pre' else 'after'} each sub-layer",
    }


def _blocks(config: ModelConfig) -> str:
    count = plural(config.layers, "layer")
    if config.encoder_layers:
        count = f"{config.encoder_layers} in the encoder and {config.layers} in the decoder"
    return f"{count}; the residual stream is {plural(config.width, 'number')} wide"


def _attention(config: ModelConfig) -> str:
    words = [f"{plural(config.heads, 'head')} of width {config.head_width}"]
    if config.kv_heads < config.heads:
        shared = f"{plural(config.kv_heads, 'set')} of keys and values"
        words.append(f"sharing {shared} (grouped-query attention)")
    if config.qk_norm:
        words.append("with normalised queries and keys")
    return ", ".join(words)


def _feed_forward(config: ModelConfig) -> str:
    activation = _ACTIVATIONS[config.activation]
    if config.gated:
        activation = f"gated by {activation}" + " (SwiGLU)" * (config.activation == "silu")
    return f"{config.ff_width:,} wide, {activation}"


def _positions(config: ModelConfig) -> str:
    if config.positions != "rotary":
        return {
            "learned": "a learned vector for each, added to the token's",
            "sinusoidal": "sines and cosines, added to the token's vector",
            "none": "none",
        }[config.positions]
    scaling = config.rotary_scaling
    stretched = f", stretched {scaling.factor:g} times" if scaling else ""
    return f"RoPE: queries and keys are rotated (base {config.rotary_base:,.0f}{stretched})"
