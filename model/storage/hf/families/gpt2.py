"""GPT-2: a pre-norm decoder with LayerNorm and learned positions."""

from tfm.model.storage.hf.families.family import CLASSIC, REQUIRED, Family, blocks, decoder_variants

GPT2 = Family(
    name="gpt2",
    title="GPT-2",
    variants=decoder_variants("GPT2", ("GPT2LMHeadModel", "GPT2Model"), "lm_head"),
    settings=CLASSIC | {"norm_position": "pre"},
    keys={
        "vocab_size": ("vocab_size", REQUIRED),
        "context": ("n_positions", REQUIRED),
        "width": ("n_embd", REQUIRED),
        "layers": ("n_layer", REQUIRED),
        "heads": ("n_head", REQUIRED),
        "ff_width": ("n_inner", 0),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    modules={
        "embedding.tokens": "transformer.wte",
        "embedding.positions": "transformer.wpe",
        "decoder.norm": "transformer.ln_f",
    }
    | blocks(
        "decoder",
        "transformer.h",
        {
            "attention_norm": "ln_1",
            "attention.query": "attn.c_attn",  # one tensor holds all three, in this order
            "attention.key": "attn.c_attn",
            "attention.value": "attn.c_attn",
            "attention.output": "attn.c_proj",
            "feed_forward_norm": "ln_2",
            "feed_forward.up": "mlp.c_fc",
            "feed_forward.down": "mlp.c_proj",
        },
    ),
    prefix="transformer.",
    unused=r".*\.attn\.(masked_)?bias",  # the causal mask
    only={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    transposed=True,
)
