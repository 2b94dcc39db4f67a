"""A model's settings, in words."""

from tfm.cli.views.facts import plural
from tfm.cli.views.safe import visible
from tfm.model.config import ModelConfig

_PURPOSES = {
    "decoder": "a decoder, which predicts each token from those before it",
    "encoder": "an encoder, which fills in a blank from the tokens around it",
    "encoder-decoder": "an encoder-decoder, which reads one text and writes another",
}
_HEADS = {
    "classifier": "an encoder that labels a whole text",
    "tagger": "an encoder that labels each token",
    "none": "an encoder with no head, which gives a vector for each token",
}
_SHOWN_LABELS = 12
PARTS = {
    "token_embeddings": "Token embeddings",
    "position_embeddings": "Position embeddings",
    "segment_embeddings": "Segment embeddings",
    "position_biases": "Position biases",
    "attention": "Attention",
    "cross_attention": "Cross-attention",
    "feed_forward": "Feed-forward",
    "output": "Output",
    "classifier": "Classifier",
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
    if config.output_head != "language":
        tables = "one table embeds them"
    labels = ", ".join(visible(label) for label in config.labels[:_SHOWN_LABELS])
    if (more := len(config.labels) - _SHOWN_LABELS) > 0:
        labels += f" and {more:,} more"
    return {
        "Kind": _HEADS.get(config.output_head) or _PURPOSES[config.architecture],
        **({"Labels": labels} if labels else {}),
        "Context": plural(config.context, "token"),
        "Vocabulary": f"{plural(config.vocab_size, 'token')}; {tables}",
        "Blocks": _blocks(config),
        "Attention": _attention(config),
        "Feed-forward": _feed_forward(config),
        "Positions": _positions(config),
        "Norms": _norms(config),
    }


def _norms(config: ModelConfig) -> str:
    if config.norm == "none":
        return "none"
    norm = "RMSNorm" if config.norm == "rms" else "LayerNorm"
    return f"{norm} {'before' if config.norm_position == 'pre' else 'after'} each sub-layer"


def _blocks(config: ModelConfig) -> str:
    count = plural(config.layers, "layer")
    if config.encoder_layers:
        count = f"{config.encoder_layers} in the encoder and {config.layers} in the decoder"
    if config.parallel_blocks:
        count += ", with attention and feed-forward in parallel"
    if not config.residual:
        return f"{count} with no residual connections, {plural(config.width, 'number')} wide"
    return f"{count}; the residual stream is {plural(config.width, 'number')} wide"


def _attention(config: ModelConfig) -> str:
    if config.mixer == "lstm":
        return f"none: an LSTM with a state of {config.lstm_width:,} numbers takes its place"
    words = [f"{plural(config.heads, 'head')} of width {config.head_width}"]
    if config.kv_heads < config.heads:
        shared = f"{plural(config.kv_heads, 'set')} of keys and values"
        words.append(f"sharing {shared} (grouped-query attention)")
    if config.qk_norm:
        words.append("with normalised queries and keys")
    if not config.scale_scores:
        words.append("with unscaled scores")
    if not config.causal_mask:
        words.append("with no causal mask, so each token sees the later ones")
    return ", ".join(words)


def _feed_forward(config: ModelConfig) -> str:
    activation = _ACTIVATIONS[config.activation]
    if config.gated:
        name = " (SwiGLU)" if config.activation == "silu" else ""
        activation = f"gated by {activation}{name}"
    return f"{config.ff_width:,} wide, {activation}"


def _positions(config: ModelConfig) -> str:
    if config.positions != "rotary":
        return {
            "learned": "a learned vector for each, added to the token's",
            "sinusoidal": "sines and cosines, added to the token's vector",
            "relative": "a learned bias on each attention score, by distance, in "
            + plural(config.position_buckets, "bucket"),
            "none": "none",
        }[config.positions]
    scaling = config.rotary_scaling
    stretched = f", stretched {scaling.factor:g} times" if scaling else ""
    part = f" in {config.rotary_width} dimensions" if config.rotary_share < 1 else ""
    return f"RoPE: queries and keys are rotated{part} (base {config.rotary_base:,.0f}{stretched})"
