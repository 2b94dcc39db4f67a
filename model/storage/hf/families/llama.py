"""Llama and its relatives: RMSNorm, RoPE, SwiGLU and grouped-query attention."""

from dataclasses import replace

from tfm.model.storage.hf.families.family import SIZES, Family, Variant, blocks, decoder_variants

LLAMA = Family(
    name="llama",
    title="Llama",
    variants=decoder_variants("Llama", ("LlamaForCausalLM",), "lm_head"),
    settings={"norm": "rms", "norm_position": "pre", "positions": "rotary", "gated": True},
    keys=SIZES
    | {
        "kv_heads": ("num_key_value_heads", 0),
        "head_width": ("head_dim", 0),
        "activation": ("hidden_act", "silu"),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "rotary_base": ("rope_theta", 10_000.0),
        "tie_embeddings": ("tie_word_embeddings", False),
    },
    modules={"embedding.tokens": "model.embed_tokens", "decoder.norm": "model.norm"}
    | blocks(
        "decoder",
        "model.layers",
        {
            "attention_norm": "input_layernorm",
            "attention.query": "self_attn.q_proj",
            "attention.key": "self_attn.k_proj",
            "attention.value": "self_attn.v_proj",
            "attention.output": "self_attn.o_proj",
            "attention.query_norm": "self_attn.q_norm",
            "attention.key_norm": "self_attn.k_norm",
            "feed_forward_norm": "post_attention_layernorm",
            "feed_forward.gate": "mlp.gate_proj",
            "feed_forward.up": "mlp.up_proj",
            "feed_forward.down": "mlp.down_proj",
        },
    ),
    prefix="model.",
    unused=r".*rotary_emb\.inv_freq",
    only={"use_sliding_window": False, "rope_interleaved": False, "partial_rotary_factor": 1},
    bias_keys=("attention_bias", "mlp_bias"),
)

ARCEE = replace(
    LLAMA,
    name="arcee",
    title="Arcee",
    since="4.53",
    variants=decoder_variants("Arcee", ("ArceeForCausalLM",), "lm_head"),
    settings=LLAMA.settings | {"gated": False},
    keys=LLAMA.keys | {"activation": ("hidden_act", "relu2"), "norm_eps": ("rms_norm_eps", 1e-5)},
)

QWEN2 = replace(
    LLAMA,
    name="qwen2",
    title="Qwen2",
    variants=decoder_variants("Qwen2", ("Qwen2ForCausalLM",), "lm_head"),
    settings=LLAMA.settings | {"qkv_bias": True},
    bias_keys=(),
)

QWEN3 = replace(
    LLAMA,
    name="qwen3",
    title="Qwen3",
    since="4.51",
    variants=decoder_variants("Qwen3", ("Qwen3ForCausalLM",), "lm_head"),
    settings=LLAMA.settings | {"qk_norm": True},
    keys=LLAMA.keys | {"head_width": ("head_dim", 128)},
    bias_keys=("attention_bias",),
)


def _eurobert_classifier(pooling: str, their_pooling: str) -> Variant:
    head = {"output_head": "classifier", "prediction_layer": True, "head_activation": "gelu"}
    return Variant(
        ("EuroBertForSequenceClassification",),
        {"classifier.transform": "dense", "classifier.labels": "classifier"},
        head | {"pooling": pooling},
        {"classifier_pooling": their_pooling},
    )


EUROBERT = replace(  # Llama without the causal mask, which holds the encoders that tfm trains
    LLAMA,
    name="eurobert",
    title="EuroBERT",
    since="5.3",
    variants=(
        Variant(("EuroBertForMaskedLM",), {"head.tokens": "lm_head"}),
        _eurobert_classifier("mean", "mean"),
        _eurobert_classifier("first", "bos"),
    ),
    settings=LLAMA.settings | {"architecture": "encoder"},
    keys=LLAMA.keys | {"norm_eps": ("rms_norm_eps", 1e-5)},
    modules={ours.replace("decoder", "encoder"): theirs for ours, theirs in LLAMA.modules.items()},
)
