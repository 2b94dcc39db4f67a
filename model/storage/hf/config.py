"""Between a Hugging Face config.json and our settings, in both directions. No torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfm.model.config import ModelConfig, RotaryScaling
from tfm.model.storage.hf.families import FAMILIES
from tfm.model.storage.hf.families.family import (
    REQUIRED,
    Family,
    Settings,
    Variant,
    our_activation,
    their_activation,
    unsupported,
)
from tfm.tokenizer.common.errors import TfmError

VERSION_KEY = "tfm_format_version"  # only in what tfm exported
VERSION = 1

_SCALING_KEYS = {
    "factor": "factor",
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
_PROBLEM_TYPES = {
    "single-label": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}
_ROBERTA_PAD = 1  # their default for pad_token_id
_MAX_LABELS = 1_000_000  # no more than a vocabulary


@dataclass(frozen=True)
class HfConfig:
    family: Family
    variant: Variant
    model: ModelConfig
    # Their biases can be switched off one by one. Where ours cannot, zeros do the same.
    zero_biases: tuple[str, ...] = ()
    position_offset: int = 0  # rows of their position table that come before the first position


def from_hf(stored: Settings, source: Path | str) -> HfConfig:
    """Our settings for their config.json, or a refusal that names what is not supported."""
    try:
        check_version(stored.get(VERSION_KEY, VERSION))
        family = _family(stored)
        for key, supported in family.only.items():
            if stored.get(key) not in (None, supported):
                raise unsupported(key, stored[key], [supported])
        _check_mask(family, stored.get("is_causal"))
        return translate(family, stored)
    except TfmError as error:
        raise TfmError(f"{source}: {error}") from error


def translate(family: Family, stored: Settings) -> HfConfig:
    """`from_hf` once the family is known: the inverse of `to_hf`."""
    variant = _variant(family, stored)
    settings = family.settings | variant.settings
    for ours, (key, default) in family.keys.items():
        settings[ours] = default if stored.get(key) is None else stored[key]
        if settings[ours] is REQUIRED:
            raise TfmError(f"{key} is missing. Copy or download the model again.")
        if ours == "activation":
            settings[ours] = our_activation(key, settings[ours])
    settings |= family.read(stored)
    biases, zero_biases = _biases(family, stored)
    if settings["positions"] == "rotary":
        settings |= _rotary(family, stored)
    if settings.get("output_head") in ("classifier", "tagger"):
        settings |= _labels(stored)
    offset = _position_offset(family, stored.get("pad_token_id"))
    if type(settings["context"]) is int:
        settings["context"] -= offset
    return HfConfig(family, variant, _validated(family, settings | biases), zero_biases, offset)


def to_hf(family: Family, variant: Variant, config: ModelConfig, pad: int | None) -> Settings:
    """Their config.json for our settings. What the family has no key for is left out."""
    values: Settings = config.to_dict() | {"activation": their_activation(config.activation)}
    values["context"] += _position_offset(family, pad)
    stored: Settings = {"architectures": [variant.classes[0]], "model_type": family.name}
    stored |= {key: values[ours] for ours, (key, _) in family.keys.items()}
    stored |= dict.fromkeys(family.bias_keys, config.bias) | family.write(config) | variant.options
    stored["pad_token_id"] = pad
    if family.settings["positions"] == "rotary" and (scaling := values["rotary_scaling"]):
        # The older spelling, which every version of transformers reads.
        theirs = {key: scaling[ours] for ours, key in _SCALING_KEYS.items()}
        stored["rope_scaling"] = {"rope_type": "llama3"} | theirs
    if config.labels:
        stored["id2label"] = {str(id): label for id, label in enumerate(config.labels)}
        stored["label2id"] = {label: id for id, label in enumerate(config.labels)}
        if config.label_kind != "single-label":
            stored["problem_type"] = _PROBLEM_TYPES[config.label_kind]
    return stored


def check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise TfmError(f"{VERSION_KEY} is not a valid version. Export the model again.")
    if version > VERSION:
        raise TfmError(
            f"This export is in format {version}, from a newer tfm; this one reads up to "
            f"{VERSION}. Upgrade tfm to open it."
        )


def _family(stored: Settings) -> Family:
    name = stored.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise unsupported("model_type", name, list(FAMILIES))
    if any(key.startswith("AutoModel") for key in _table(stored, "auto_map")):
        raise TfmError(
            "auto_map asks for the model's own code, and tfm runs no remote code. "
            f"Use a standard model of one of these types: {', '.join(FAMILIES)}."
        )
    if stored.get("quantization_config"):
        raise TfmError(
            "quantization_config is not supported. Use the model's float32, float16 or bf16 "
            "release; tfm can shrink that with --quantize int8."
        )
    kinds = stored.get("layer_types") or []
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        if kind != "full_attention":
            raise unsupported("layer_types", kind, ["full_attention"])
    return FAMILIES[name]


def _check_mask(family: Family, is_causal: object) -> None:
    """In transformers, `is_causal` overrules the mask of any family."""
    usual = {"decoder": True, "encoder": False}.get(family.settings.get("architecture", "decoder"))
    if is_causal is not None and is_causal != usual:
        raise unsupported("is_causal", is_causal, [usual])


def _variant(family: Family, stored: Settings) -> Variant:
    classes = stored.get("architectures") or list(family.variants[0].classes)
    names = classes if isinstance(classes, list) else []
    named = [v for v in family.variants if any(name in v.classes for name in names)]
    for variant in named:
        if all(stored.get(key) == value for key, value in variant.options.items()):
            return variant
    if named:
        key = next(iter(named[0].options))
        raise unsupported(key, stored.get(key), [variant.options[key] for variant in named])
    raise unsupported("architectures", classes, [c for v in family.variants for c in v.classes])


def _biases(family: Family, stored: Settings) -> tuple[Settings, tuple[str, ...]]:
    """Our bias settings, and the sub-layers whose biases they switch on although theirs are off."""
    if not family.bias_keys:
        return {}, ()
    usual = family.settings.get("bias", False)
    attention, mlp = (
        bool(stored.get(key, usual)) if key in family.bias_keys else usual
        for key in ("attention_bias", "mlp_bias")
    )
    without_bias = "feed_forward." if attention else "attention."
    zeros = () if attention == mlp else (without_bias,)
    return {"qkv_bias": attention, "bias": attention or mlp}, zeros


def _rotary(family: Family, stored: Settings) -> Settings:
    """transformers 5 gathers in `rope_parameters` what had keys of its own before."""
    rope = _table(stored, "rope_scaling") or _table(stored, "rope_parameters")
    settings = {"rotary_base": rope["rope_theta"]} if "rope_theta" in rope else {}
    if (share := rope.get("partial_rotary_factor")) is not None:
        if share != 1 and "rotary_share" not in family.keys:
            raise unsupported("partial_rotary_factor", share, [1])
        settings["rotary_share"] = share
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return settings
    if kind != "llama3":
        raise unsupported("rope_type", kind, ["default", "llama3"])
    if missing := [key for key in _SCALING_KEYS.values() if key not in rope]:
        raise TfmError(f"Its rotary scaling lacks {missing[0]}. Copy or download the model again.")
    scaling = RotaryScaling(**{ours: rope[key] for ours, key in _SCALING_KEYS.items()})
    return settings | {"rotary_scaling": scaling}


def _labels(stored: Settings) -> Settings:
    """Labels without a name are LABEL_0 and so on, and there are two unless the file says."""
    names = _table(stored, "id2label")
    count = len(names) or stored.get("num_labels", stored.get("_num_labels", 2))
    if type(count) is not int or not 0 < count <= _MAX_LABELS:
        raise TfmError(f"num_labels must be from 1 to {_MAX_LABELS:,}. Correct it.")
    kinds = (ours for ours, name in _PROBLEM_TYPES.items() if name == stored.get("problem_type"))
    return {
        "labels": tuple(str(names.get(str(id), f"LABEL_{id}")) for id in range(count)),
        "label_kind": next(kinds, "single-label"),
    }


def _position_offset(family: Family, pad: object) -> int:
    if not family.positions_after_padding:
        return 0
    pad = _ROBERTA_PAD if pad is None else pad
    if type(pad) is not int or pad < 0:
        raise TfmError("pad_token_id is not a token's id. Copy or download the model again.")
    return pad + 1


def _validated(family: Family, settings: Settings) -> ModelConfig:
    try:
        return ModelConfig(**settings)
    except TfmError as error:
        words = str(error).split()
        keys = [key for ours, (key, _) in family.keys.items() if ours in words]
        where = f"Correct {' or '.join(keys)}" if keys else "Correct it"
        raise TfmError(f"{error} {where}, or download the model again.") from error


def _table(stored: Settings, key: str) -> dict[str, Any]:
    table = stored.get(key) or {}
    if not isinstance(table, dict):
        raise TfmError(f"{key} is not a JSON object. Copy or download the model again.")
    return table
