"""Before an export: find the published family that computes exactly what a model does."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.shapes import weight_shapes
from tfm.model.storage.hf.config import HfConfig, to_hf, translate
from tfm.model.storage.hf.families import FAMILIES
from tfm.model.storage.hf.families.family import Family, Settings, Variant
from tfm.model.storage.hf.names import TABLE
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError

_GATE = {"activation", "gated"}
_COPY = "To share this model, copy its run folder."


class _Trial(NamedTuple):
    family: Family
    variant: Variant
    equivalent: ModelConfig
    changes: Settings  # what the model would need to be this variant


@dataclass(frozen=True)
class Fitted:
    config: HfConfig
    stored: Settings  # the same, as their config.json
    weights: dict[str, Tensor]  # by our names, on the CPU


def fit(
    model: Model,
    format: str,
    families: Iterable[Family] = FAMILIES.values(),
    demands: Callable[[Family, ModelConfig], Settings] = lambda *_: {},
) -> Fitted:
    """The model in the terms of a family, or a refusal that names the settings in the way.

    A setting fits only if it comes back unchanged from the family's config.json. So one that no
    family knows is refused unless it has its default, with no code for it here.
    `demands` gives the settings that a format insists on beyond those of the family.
    """
    config, pad = model.config, model.tokenizer.specials.pad
    if config.architecture == "encoder-decoder" and config.scale_scores:  # so it is not T5
        raise TfmError(
            f"{format} cannot hold architecture = encoder-decoder, except in T5's layout. {_COPY}"
        )
    if config.width % config.heads and config.architecture != "encoder-decoder":
        raise TfmError(
            f"{format} cannot hold width = {config.width} with heads = {config.heads}. "
            "Train with a width that is a multiple of heads."
        )
    trials = [
        _Trial(
            family,
            variant,
            equivalent,
            _changes(family, variant, equivalent, demands(family, equivalent)),
        )
        for equivalent in _equivalents(config)
        for family in families
        for variant in family.variants
        if family.settings.get("architecture", "decoder") == config.architecture
        and variant.settings.get("output_head", "language") == config.output_head
    ]
    # The refusal names the model's own settings, so it must not blame a gate that the export adds.
    trials = [
        t for t in trials if t.equivalent.gated == config.gated or not _GATE & t.changes.keys()
    ]
    if not trials:
        kind = _spell({"architecture": config.architecture, "output_head": config.output_head})
        raise TfmError(f"{format} cannot hold this model's {kind}. {_COPY}")
    # A fine-tuned model goes back to its own family, though others may compute the same.
    family, variant, equivalent, changes = min(
        trials, key=lambda trial: (len(trial.changes), trial.family.name != model.family)
    )
    if changes:
        have = {name: getattr(config, name) for name in changes}
        raise TfmError(
            f"{format} cannot hold this model's {_spell(have)}{_as_flags(have)}. The nearest "
            f"layout that it has is {family.title}'s: train with {_spell(changes)}"
            f"{_as_flags(changes)}. {_COPY}"
        )
    stored = to_hf(family, variant, equivalent, pad)
    theirs = replace(translate(family, stored), model=equivalent)
    return Fitted(theirs, stored, _equivalent_weights(model, equivalent))


def _equivalents(config: ModelConfig) -> list[ModelConfig]:
    """Other settings that compute the same: the scale folded in, and zeros for absent parts."""
    plain = replace(config, embedding_scale=1.0, dropout=0.0)
    if config.positions != "rotary":
        plain = replace(plain, rotary_base=ModelConfig.rotary_base, rotary_scaling=None)
    found = [plain, replace(plain, qkv_bias=True, bias=True)]
    if config.architecture == "encoder" and not config.segments:  # BERT always looks up a segment
        found += [replace(equivalent, segments=1) for equivalent in found]
    if config.activation == "relu2" and not config.gated:
        # relu(x)² = relu(x) · x, which is a gated network whose gate is a copy of `up`.
        found += [replace(equivalent, activation="relu", gated=True) for equivalent in found]
    return found


def _changes(family: Family, variant: Variant, config: ModelConfig, demands: Settings) -> Settings:
    """The settings that do not survive a trip through the family's config.json."""
    try:
        back = translate(family, to_hf(family, variant, config, None))
        held = {f.name: getattr(back.model, f.name, f.default) for f in dataclasses.fields(config)}
        held |= {"bias": False} if back.zero_biases else {}
        held |= {"tie_embeddings": config.tie_embeddings} if family.tied_unless_stored else {}
        if "segments" in family.keys:
            held["segments"] = config.segments or 1
    except TfmError:  # rotary positions and an odd head_width
        held = family.settings
    return {name: v for name, v in (held | demands).items() if v != getattr(config, name)}


def _equivalent_weights(model: Model, equivalent: ModelConfig) -> dict[str, Tensor]:
    own = {name: w.detach().to("cpu", torch.float32) for name, w in _plain_weights(model).items()}
    if equivalent.gated and not model.config.gated:
        own |= {n.replace(".up.", ".gate."): w.clone() for n, w in own.items() if ".up." in n}
    weights = {
        name: own[name] if name in own else torch.zeros(shape)
        for name, shape in weight_shapes(equivalent).items()
    }
    if (scale := model.config.embedding_scale) != 1:
        weights[TABLE] = weights[TABLE] * scale
        if equivalent.tie_embeddings and equivalent.output_head == "language":
            # The same table scores the tokens. Shrinking what it is multiplied with undoes that.
            last_norm = (
                "head.norm." if equivalent.prediction_layer else f"{equivalent.architecture}.norm."
            )
            weights |= {n: w / scale for n, w in weights.items() if n.startswith(last_norm)}
    return weights


def _plain_weights(model: Model) -> dict[str, Tensor]:
    weights = model.network.state_dict()
    if weights.keys() != weight_shapes(model.config).keys():
        raise TfmError(f"{model.name} is quantised or wrapped. Export the model as it was loaded.")
    return weights


def _as_flags(settings: Settings) -> str:
    """Those that `tfm train` has flags for, in brackets.

    >>> _as_flags({"residual": False, "norm_eps": 0.1}), _as_flags({"norm": "none"})
    (' (--no-residual)', ' (--norm none)')
    """
    flags = []
    for field in dataclasses.fields(ModelConfig):
        if field.name in settings and "help" in field.metadata:
            name, value = field.name.replace("_", "-"), settings[field.name]
            switch = f"--{name}" if value else f"--no-{name}"
            flags.append(switch if isinstance(value, bool) else f"--{name} {value}")
    return f" ({' '.join(flags)})" if flags else ""


def _spell(settings: Settings) -> str:
    """As in a TOML file of settings."""

    def spell(value: object) -> str:
        return str(list(value)) if isinstance(value, tuple) else str(value).lower()

    return ", ".join(f"{name} = {spell(value)}" for name, value in settings.items())
