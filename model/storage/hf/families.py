"""The published families, as tables. Each table is read one way to import and the other to export.

A family is no more than a choice of our settings, and other names for the same things.
"""

from dataclasses import dataclass, field, replace
from typing import Any

REQUIRED = object()  # in place of a default: config.json must give the value


@dataclass(frozen=True)
class Family:
    name: str  # `model_type` in their config.json
    title: str
    classes: tuple[str, ...]  # `architectures` there; exports name the first
    layout: dict[str, Any]  # our settings that the family fixes
    keys: dict[str, tuple[str, Any]]  # our setting → their key, and its default
    modules: dict[str, str]  # our module → theirs; {} is the layer
    prefix: str  # which a checkpoint may leave off its names
    unused: str  # a pattern for stored tensors that are not part of the computation
    only: dict[str, Any] = field(default_factory=dict)  # their options, and the value we support
    bias_keys: tuple[str, ...] = ()  # their switches for biases
    transposed: bool = False  # the blocks' matrices are stored as (inputs, outputs)


def _block(ours: str, theirs: str, modules: dict[str, str]) -> dict[str, str]:
    return {f"{ours}.blocks.{{}}.{a}": f"{theirs}.{{}}.{b}" for a, b in modules.items()}


_SIZES: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", REQUIRED),
    "context": ("max_position_embeddings", REQUIRED),
    "width": ("hidden_size", REQUIRED),
    "layers": ("num_hidden_layers", REQUIRED),
    "heads": ("num_attention_heads", REQUIRED),
    "ff_width": ("intermediate_size", REQUIRED),
}

LLAMA = Family(
    name="llama",
    title="Llama",
    classes=("LlamaForCausalLM",),
    layout={"norm": "rms", "norm_position": "pre", "positions": "rotary", "gated": True},
    keys=_SIZES
    | {
        "kv_heads": ("num_key_value_heads", 0),
        "head_width": ("head_dim", 0),
        "activation": ("hidden_act", "silu"),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tie_embeddings": ("tie_word_embeddings", False),
    },
    modules={
        "embedding.tokens": "model.embed_tokens",
        "decoder.norm": "model.norm",
        "head.tokens": "lm_head",
    }
    | _block(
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
    classes=("ArceeForCausalLM",),
    layout=LLAMA.layout | {"gated": False},
    keys=LLAMA.keys | {"activation": ("hidden_act", "relu2"), "norm_eps": ("rms_norm_eps", 1e-5)},
)

QWEN2 = replace(
    LLAMA,
    name="qwen2",
    title="Qwen2",
    classes=("Qwen2ForCausalLM",),
    layout=LLAMA.layout | {"qkv_bias": True},
    bias_keys=(),
)

QWEN3 = replace(
    LLAMA,
    name="qwen3",
    title="Qwen3",
    classes=("Qwen3ForCausalLM",),
    layout=LLAMA.layout | {"qk_norm": True},
    keys=LLAMA.keys | {"head_width": ("head_dim", 128)},
    bias_keys=("attention_bias",),
)

EUROBERT = replace(  # Llama without the causal mask, which holds the encoders that tfm trains
    LLAMA,
    name="eurobert",
    title="EuroBERT",
    classes=("EuroBertForMaskedLM",),
    layout=LLAMA.layout | {"architecture": "encoder"},
    keys=LLAMA.keys | {"norm_eps": ("rms_norm_eps", 1e-5)},
    modules={ours.replace("decoder", "encoder"): theirs for ours, theirs in LLAMA.modules.items()},
)

_CLASSIC = {"norm": "layer", "positions": "learned", "gated": False, "qkv_bias": True, "bias": True}

GPT2 = Family(
    name="gpt2",
    title="GPT-2",
    classes=("GPT2LMHeadModel", "GPT2Model"),
    layout=_CLASSIC | {"norm_position": "pre"},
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
        "head.tokens": "lm_head",
    }
    | _block(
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

BERT = Family(
    name="bert",
    title="BERT",
    classes=("BertForMaskedLM", "BertForPreTraining"),
    layout=_CLASSIC
    | {
        "architecture": "encoder",
        "norm_position": "post",
        "embedding_norm": True,
        "prediction_layer": True,
    },
    keys=_SIZES
    | {
        "segments": ("type_vocab_size", 2),
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    modules={
        "embedding.tokens": "bert.embeddings.word_embeddings",
        "embedding.positions": "bert.embeddings.position_embeddings",
        "embedding.segments": "bert.embeddings.token_type_embeddings",
        "embedding.norm": "bert.embeddings.LayerNorm",
        "head": "cls.predictions",
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.tokens": "cls.predictions.decoder",
    }
    | _block(
        "encoder",
        "bert.encoder.layer",
        {
            "attention.query": "attention.self.query",
            "attention.key": "attention.self.key",
            "attention.value": "attention.self.value",
            "attention.output": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "feed_forward.up": "intermediate.dense",
            "feed_forward.down": "output.dense",
            "feed_forward_norm": "output.LayerNorm",
        },
    ),
    prefix="bert.",
    # A list of positions, and the head that judged whether one sentence follows another.
    unused=r".*\.position_ids|(.*\.)?(pooler\.dense|seq_relationship)\.(weight|bias)",
    only={"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
)

FAMILIES = {family.name: family for family in (GPT2, LLAMA, QWEN2, QWEN3, ARCEE, BERT, EUROBERT)}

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
