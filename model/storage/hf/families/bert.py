"""BERT, RoBERTa and DistilBERT: post-norm encoders, with the heads that people tune them with."""

from dataclasses import replace

from tfm.model.storage.hf.families.family import (
    CLASSIC,
    REQUIRED,
    SIZES,
    Family,
    Modules,
    Variant,
    blocks,
)

_ENCODER = CLASSIC | {"architecture": "encoder", "norm_position": "post", "embedding_norm": True}


def _variants(
    name: str,
    language: Variant,
    pooler: str,
    labels: str,
    activation: str,
) -> tuple[Variant, ...]:
    """All of a family's heads. A classifier is `pooler`, then `activation`, then `labels`."""
    classifier = {"classifier.transform": pooler, "classifier.labels": labels}
    # With these heads, tfm reads the encoder and leaves the head out.
    others = ("ForQuestionAnswering", "ForMultipleChoice", "ForNextSentencePrediction")
    return (
        replace(language, settings=language.settings | {"prediction_layer": True}),
        Variant(
            (f"{name}ForSequenceClassification",),
            classifier,
            {"output_head": "classifier", "prediction_layer": True, "head_activation": activation},
        ),
        Variant(
            (f"{name}ForTokenClassification",),
            {"classifier.labels": "classifier"},
            {"output_head": "tagger"},
        ),
        Variant((f"{name}Model", *(name + other for other in others)), {}, {"output_head": "none"}),
    )


def _modules(prefix: str) -> Modules:
    return {
        "embedding.tokens": f"{prefix}.embeddings.word_embeddings",
        "embedding.positions": f"{prefix}.embeddings.position_embeddings",
        "embedding.segments": f"{prefix}.embeddings.token_type_embeddings",
        "embedding.norm": f"{prefix}.embeddings.LayerNorm",
    } | blocks(
        "encoder",
        f"{prefix}.encoder.layer",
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
    )


_BERT_HEAD = Variant(
    ("BertForMaskedLM", "BertForPreTraining"),
    {
        "head": "cls.predictions",
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.tokens": "cls.predictions.decoder",
    },
)

BERT = Family(
    name="bert",
    title="BERT",
    variants=_variants("Bert", _BERT_HEAD, "bert.pooler.dense", "classifier", "tanh"),
    settings=_ENCODER,
    keys=SIZES
    | {
        "segments": ("type_vocab_size", 2),
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    modules=_modules("bert"),
    prefix="bert.",
    # A list of positions, and the heads that tfm does not run.
    unused=r".*\.(position|token_type)_ids"
    r"|(.*\.)?(pooler\.dense|seq_relationship|qa_outputs)\.(weight|bias)",
    only={"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
    copies={"cls.predictions.decoder.bias": "head.bias"},
)


def roberta(name: str, title: str, classes: str) -> Family:
    """RoBERTa is BERT with other heads. Several families differ from it only in their name."""
    head = Variant(
        (f"{classes}ForMaskedLM",),
        {
            "head": "lm_head",
            "head.transform": "lm_head.dense",
            "head.norm": "lm_head.layer_norm",
            "head.tokens": "lm_head.decoder",
        },
        {"head_activation": "gelu"},
    )
    return replace(
        BERT,
        name=name,
        title=title,
        variants=_variants(classes, head, "classifier.dense", "classifier.out_proj", "tanh"),
        modules=_modules("roberta"),
        prefix="roberta.",
        positions_after_padding=True,
        copies={"lm_head.decoder.bias": "head.bias"},
    )


ROBERTA = roberta("roberta", "RoBERTa", "Roberta")
XLM_ROBERTA = roberta("xlm-roberta", "XLM-RoBERTa", "XLMRoberta")

_DISTILBERT_HEAD = Variant(
    ("DistilBertForMaskedLM",),
    {
        "head": "vocab_projector",
        "head.transform": "vocab_transform",
        "head.norm": "vocab_layer_norm",
        "head.tokens": "vocab_projector",
    },
)

DISTILBERT = Family(
    name="distilbert",
    title="DistilBERT",
    variants=_variants("DistilBert", _DISTILBERT_HEAD, "pre_classifier", "classifier", "relu"),
    # With `sinusoidal_pos_embds`, the sinusoids are stored in the position table all the same.
    settings=_ENCODER | {"norm_eps": 1e-12},
    keys={
        "vocab_size": ("vocab_size", REQUIRED),
        "context": ("max_position_embeddings", REQUIRED),
        "width": ("dim", REQUIRED),
        "layers": ("n_layers", REQUIRED),
        "heads": ("n_heads", REQUIRED),
        "ff_width": ("hidden_dim", REQUIRED),
        "activation": ("activation", "gelu"),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    modules=_modules("distilbert")
    | blocks(
        "encoder",
        "distilbert.transformer.layer",
        {
            "attention.query": "attention.q_lin",
            "attention.key": "attention.k_lin",
            "attention.value": "attention.v_lin",
            "attention.output": "attention.out_lin",
            "attention_norm": "sa_layer_norm",
            "feed_forward.up": "ffn.lin1",
            "feed_forward.down": "ffn.lin2",
            "feed_forward_norm": "output_layer_norm",
        },
    ),
    prefix="distilbert.",
    unused=BERT.unused,
)
