"""Before an export: find the published family that computes exactly what a model does."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.shapes import weight_shapes
from tfm.model.storage.hf.config import to_hf, translate
from tfm.model.storage.hf.families import FAMILIES, Family
from tfm.model.storage.hf.names import TABLE
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError

Settings = dict[str, Any]

_GATE = {"activation", "gated"}


@dataclass(frozen=True)
class Fitted:
    family: Family
    config: ModelConfig
    weights: dict[str, Tensor]  # by our names, on the CPU


def fit(
    model: Model, format: str, demands: Callable[[Family, ModelConfig], Settings] = lambda *_: {}
) -> Fitted:
    """The model in the terms of a family, or a refusal that names the settings in the way.

    `demands` gives the settings that a format insists on beyond those of the family.
    """
    config = model.config
    if config.architecture == "encoder-decoder":
        raise TfmError(
            f"{format} cannot hold architecture = encoder-decoder. "
            "To share this model, copy its run folder."
        )
    if config.width % config.heads:
        raise TfmError(
            f"{format} cannot hold width = {config.width} with heads = {config.heads}. "
            "Train with a width that is a multiple of heads."
        )
    trials = [
        (family, twin, _changes_needed(family, twin, demands(family, twin)))
        for twin in _twins(config)
        for family in FAMILIES.values()
        if family.layout.get("architecture", "decoder") == config.architecture
    ]
    # Advice is given in the model's own terms, so it must not be about a gate that was added.
    trials = [t for t in trials if t[1].gated == config.gated or not _GATE & t[2].keys()]
    family, twin, changes = min(trials, key=lambda trial: len(trial[2]))
    if changes:
        have = _spell({name: getattr(config, name) for name in changes})
        raise TfmError(
            f"{format} cannot hold this model's {have}. The nearest layout that it has is "
            f"{family.title}'s: train with {_spell(changes)}."
        )
    return Fitted(family, twin, _twin_weights(model, twin))


def _twins(config: ModelConfig) -> list[ModelConfig]:
    """Other settings that compute the same: the scale folded in, and zeros for absent parts."""
    plain = replace(config, embedding_scale=1.0, dropout=0.0)
    if config.positions != "rotary":
        plain = replace(plain, rotary_base=ModelConfig.rotary_base, rotary_scaling=None)
    if config.prediction_layer:  # BERT always looks up a segment
        plain = replace(plain, segments=config.segments or 1)
    twins = [plain, replace(plain, qkv_bias=True, bias=True)]
    if config.activation == "relu2" and not config.gated:
        # relu(x)² = relu(x) · x, which is a gated network whose gate is a copy of `up`.
        twins += [replace(twin, activation="relu", gated=True) for twin in twins]
    return twins


def _changes_needed(family: Family, config: ModelConfig, demands: Settings) -> Settings:
    """The settings that do not survive a trip through the family's config.json."""
    try:
        back = translate(family, to_hf(family, config))
        held = {f.name: getattr(back.model, f.name) for f in dataclasses.fields(config)}
        held |= {"bias": False} if back.zero_biases else {}
    except TfmError:  # rotary positions and an odd head_width
        held = family.layout
    return {name: v for name, v in (held | demands).items() if v != getattr(config, name)}


def _twin_weights(model: Model, twin: ModelConfig) -> dict[str, Tensor]:
    own = {name: w.detach().to("cpu", torch.float32) for name, w in _plain_weights(model).items()}
    if twin.gated and not model.config.gated:
        own |= {n.replace(".up.", ".gate."): w.clone() for n, w in own.items() if ".up." in n}
    weights = {
        name: own[name] if name in own else torch.zeros(shape)
        for name, shape in weight_shapes(twin).items()
    }
    if (scale := model.config.embedding_scale) != 1:
        weights[TABLE] = weights[TABLE] * scale
        if twin.tie_embeddings:
            # The same table scores the tokens. Shrinking what it is multiplied with undoes that.
            last_norm = "head.norm." if twin.prediction_layer else f"{twin.architecture}.norm."
            weights |= {n: w / scale for n, w in weights.items() if n.startswith(last_norm)}
    return weights


def _plain_weights(model: Model) -> dict[str, Tensor]:
    weights = model.network.state_dict()
    if weights.keys() != weight_shapes(model.config).keys():
        raise TfmError(f"{model.name} is quantised or wrapped. Export the model as it was loaded.")
    return weights


def _spell(settings: Settings) -> str:
    return ", ".join(f"{name} = {str(value).lower()}" for name, value in settings.items())
