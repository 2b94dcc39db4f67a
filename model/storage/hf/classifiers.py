"""The classifier head that transformers knows for a model, so that it can be exported."""

from collections.abc import Sequence
from dataclasses import replace

from tfm.model.config import ModelConfig
from tfm.model.storage.hf.families import EUROBERT, FAMILIES, LLAMA
from tfm.model.storage.hf.families.family import Settings
from tfm.tokenizer.common.errors import UsageError


def as_classifier(config: ModelConfig, labels: Sequence[str], family: str | None) -> ModelConfig:
    """`config` with the head of its `family`, which is None for a model that tfm made.

    BERT's relatives read their first token, tfm's own encoders the mean of all tokens, and
    decoders their last token.
    """
    if config.architecture == "encoder-decoder":
        raise UsageError(
            "An encoder-decoder cannot become a classifier. Use an encoder or decoder."
        )
    usual = EUROBERT if config.architecture == "encoder" else LLAMA
    variants = (*FAMILIES.get(family or "", usual).variants, *usual.variants)
    head = next(v.settings for v in variants if v.settings.get("output_head") == "classifier")
    plain: Settings = {"prediction_layer": False, "head_activation": "same", "pooling": "first"}
    return replace(config, **plain | head, labels=tuple(labels), label_kind="single-label")
