"""GPT-NeoX, the family of Pythia: parallel blocks, and RoPE on a part of each head."""

from tfm.model.storage.hf.families.family import CLASSIC, SIZES, Family, blocks, decoder_variants

GPT_NEOX = Family(
    name="gpt_neox",
    title="GPT-NeoX",
    variants=decoder_variants("GPTNeoX", ("GPTNeoXForCausalLM",), "embed_out"),
    settings=CLASSIC | {"norm_position": "pre", "positions": "rotary"},
    keys=SIZES
    | {
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "parallel_blocks": ("use_parallel_residual", True),
        "rotary_base": ("rotary_emb_base", 10_000.0),
        "rotary_share": ("rotary_pct", 0.25),
        "tie_embeddings": ("tie_word_embeddings", False),
    },
    modules={"embedding.tokens": "gpt_neox.embed_in", "decoder.norm": "gpt_neox.final_layer_norm"}
    | blocks(
        "decoder",
        "gpt_neox.layers",
        {
            "attention_norm": "input_layernorm",
            "attention.query": "attention.query_key_value",
            "attention.key": "attention.query_key_value",
            "attention.value": "attention.query_key_value",
            "attention.output": "attention.dense",
            "feed_forward_norm": "post_attention_layernorm",
            "feed_forward.up": "mlp.dense_h_to_4h",
            "feed_forward.down": "mlp.dense_4h_to_h",
        },
    ),
    prefix="gpt_neox.",
    unused=r".*\.attention\.(masked_)?bias|.*rotary_emb\.inv_freq",  # the mask and the frequencies
    bias_keys=("attention_bias",),
    renamed={"lm_head": "embed_out"},
    fused="by head",
)
