"""T5 and Flan-T5: encoder-decoders with relative position biases and unscaled scores."""

from tfm.model.config import ModelConfig
from tfm.model.storage.hf.families.family import (
    REQUIRED,
    Family,
    Modules,
    Settings,
    Variant,
    blocks,
    our_activation,
    their_activation,
)


def _attention(ours: str, layer: str, theirs: str) -> Modules:
    parts = ("query", "key", "value", "output")
    modules = {f"{ours}.{part}": f"{layer}.{theirs}.{part[0]}" for part in parts}
    return modules | {f"{ours}_norm": f"{layer}.layer_norm"}


def _feed_forward(layer: str) -> Modules:
    return {
        "feed_forward_norm": f"{layer}.layer_norm",
        "feed_forward.gate": f"{layer}.DenseReluDense.wi_0",
        "feed_forward.up": f"{layer}.DenseReluDense.wi",
        "feed_forward.down": f"{layer}.DenseReluDense.wo",
    }


def _stack(name: str, sublayers: Modules) -> Modules:
    first_attention = f"{name}.block.0.layer.0.SelfAttention"
    return {
        f"{name}.position_bias.table": f"{first_attention}.relative_attention_bias",
        f"{name}.norm": f"{name}.final_layer_norm",
    } | blocks(name, f"{name}.block", _SELF_ATTENTION | sublayers)


_SELF_ATTENTION = _attention("attention", "layer.0", "SelfAttention")
_CROSS_ATTENTION = _attention("cross_attention", "layer.1", "EncDecAttention")
_MODULES = (
    {"embedding.tokens": "shared"}
    | _stack("encoder", _feed_forward("layer.1"))
    | _stack("decoder", _CROSS_ATTENTION | _feed_forward("layer.2"))
)


def _read(stored: Settings) -> Settings:
    kind = str(stored.get("feed_forward_proj") or "relu")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    # The first T5 ties its output table and scales what enters it. Version 1.1 does neither.
    scaled = stored.get("scale_decoder_outputs", stored.get("tie_word_embeddings") is not False)
    width, layers = stored["d_model"], stored.get("num_decoder_layers")
    return {
        "layers": stored["num_layers"] if layers is None else layers,
        "gated": stored.get("is_gated_act", kind.startswith("gated-")),
        "activation": our_activation("feed_forward_proj", stored.get("dense_act_fn", activation)),
        "tie_embeddings": scaled,
        "output_scale": width**-0.5 if scaled and type(width) is int and width > 0 else 1.0,
    }


def _write(config: ModelConfig) -> Settings:
    activation, scaled = their_activation(config.activation), config.output_scale != 1
    return {
        "num_decoder_layers": config.layers,
        "feed_forward_proj": f"gated-{activation}" if config.gated else activation,
        "dense_act_fn": activation,
        "tie_word_embeddings": scaled,
        "scale_decoder_outputs": scaled,
        "is_encoder_decoder": True,
    }


T5 = Family(
    name="t5",
    title="T5",
    variants=(
        Variant(("T5ForConditionalGeneration", "T5WithLMHeadModel"), {"head.tokens": "lm_head"}),
    ),
    settings={
        "architecture": "encoder-decoder",
        "norm": "rms",
        "norm_position": "pre",
        "positions": "relative",
        "scale_scores": False,
    },
    keys={
        "vocab_size": ("vocab_size", REQUIRED),
        "context": ("n_positions", 512),  # the length that T5 was trained on
        "width": ("d_model", REQUIRED),
        "encoder_layers": ("num_layers", REQUIRED),
        "heads": ("num_heads", REQUIRED),
        "head_width": ("d_kv", 64),
        "ff_width": ("d_ff", REQUIRED),
        "norm_eps": ("layer_norm_epsilon", 1e-6),
        "position_buckets": ("relative_attention_num_buckets", 32),
        "max_distance": ("relative_attention_max_distance", 128),
    },
    modules=_MODULES,
    gated_modules={ours: f"{theirs}_1" for ours, theirs in _MODULES.items() if ".up" in ours},
    unused=r".*EncDecAttention\.relative_attention_bias\.weight",  # stored by mistake in t5-small
    copies={
        f"{stack}.embed_tokens.weight": "embedding.tokens.weight"
        for stack in ("encoder", "decoder")
    },
    tied_unless_stored=True,
    read=_read,
    write=_write,
)
