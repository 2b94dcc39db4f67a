"""Between a Hugging Face config.json and our settings, in both directions. No torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfm.model.config import ModelConfig, RotaryScaling
from tfm.model.storage.hf.families import ACTIVATIONS, FAMILIES, REQUIRED, Family
from tfm.tokenizer.common.errors import TfmError

VERSION_KEY = "tfm_format_version"  # only in what tfm exported
VERSION = 1

_SCALING_KEYS = {
    "factor": "factor",
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}


@dataclass(frozen=True)
class HfConfig:
    family: Family
    model: ModelConfig
    # Their biases can be switched off one by one. Where ours cannot, zeros do the same.
    zero_biases: tuple[str, ...] = ()


def from_hf(stored: dict[str, Any], source: Path | str) -> HfConfig:
    """Our settings for their config.json, or a refusal that names what is not supported."""
    try:
        _check_version(stored.get(VERSION_KEY, VERSION))
        family = _family(stored)
        for key, supported in family.only.items():
            if stored.get(key) not in (None, supported):
                raise _unsupported(key, stored[key], [supported])
        return translate(family, stored)
    except TfmError as error:
        raise TfmError(f"{source}: {error}") from error


def translate(family: Family, stored: dict[str, Any]) -> HfConfig:
    """`from_hf` once the family is known: the inverse of `to_hf`."""
    settings = dict(family.layout)
    for ours, (key, default) in family.keys.items():
        settings[ours] = default if stored.get(key) is None else stored[key]
        if settings[ours] is REQUIRED:
            raise TfmError(f"{key} is missing. Copy or download the model again.")
    activation = settings["activation"]
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise _unsupported(family.keys["activation"][0], activation, list(ACTIVATIONS))
    settings["activation"] = ACTIVATIONS[activation]
    attention, mlp = (
        key in family.bias_keys and bool(stored.get(key)) for key in ("attention_bias", "mlp_bias")
    )
    zero_biases: tuple[str, ...] = ()
    if attention or mlp:
        settings |= {"qkv_bias": attention, "bias": True}
        zero_biases = ("attention.",) if not attention else () if mlp else ("feed_forward.",)
    if settings["positions"] == "rotary":
        settings |= _rotary(stored)
    return HfConfig(family, _validated(family, settings), zero_biases)


def to_hf(family: Family, config: ModelConfig) -> dict[str, Any]:
    """Their config.json for our settings. What the family has no key for is left out."""
    spelled = next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)
    values: dict[str, Any] = config.to_dict() | {"activation": spelled}
    stored: dict[str, Any] = {"architectures": [family.classes[0]], "model_type": family.name}
    stored |= {key: values[ours] for ours, (key, _) in family.keys.items()}
    stored |= dict.fromkeys(family.bias_keys, config.bias)
    if family.layout["positions"] == "rotary":
        # The older spelling, which every version of transformers reads.
        stored["rope_theta"] = values["rotary_base"]
        if scaling := values["rotary_scaling"]:
            theirs = {key: scaling[ours] for ours, key in _SCALING_KEYS.items()}
            stored["rope_scaling"] = {"rope_type": "llama3"} | theirs
    return stored


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise TfmError(f"{VERSION_KEY} is not a valid version. Export the model again.")
    if version > VERSION:
        raise TfmError(
            f"This export is in format {version}, from a newer tfm; this one reads up to "
            f"{VERSION}. Upgrade tfm to open it."
        )


def _family(stored: dict[str, Any]) -> Family:
    name = stored.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise _unsupported("model_type", name, list(FAMILIES))
    family = FAMILIES[name]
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
    classes = stored.get("architectures") or list(family.classes)
    if not isinstance(classes, list) or not any(kind in family.classes for kind in classes):
        raise _unsupported("architectures", classes, list(family.classes))
    kinds = stored.get("layer_types") or []
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        if kind != "full_attention":
            raise _unsupported("layer_types", kind, ["full_attention"])
    return family


def _rotary(stored: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps in `rope_parameters` what were `rope_theta` and `rope_scaling`."""
    rope = _table(stored, "rope_scaling") or _table(stored, "rope_parameters")
    settings = {"rotary_base": rope.get("rope_theta", stored.get("rope_theta", 10_000.0))}
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported("partial_rotary_factor", rope["partial_rotary_factor"], [1])
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return settings
    if kind != "llama3":
        raise _unsupported("rope_type", kind, ["default", "llama3"])
    if missing := [key for key in _SCALING_KEYS.values() if key not in rope]:
        raise TfmError(f"Its rotary scaling lacks {missing[0]}. Copy or download the model again.")
    scaling = RotaryScaling(**{ours: rope[key] for ours, key in _SCALING_KEYS.items()})
    return settings | {"rotary_scaling": scaling}


def _validated(family: Family, settings: dict[str, Any]) -> ModelConfig:
    try:
        return ModelConfig(**settings)
    except TfmError as error:
        words = str(error).split()
        keys = [key for ours, (key, _) in family.keys.items() if ours in words]
        where = f"Correct {' or '.join(keys)}" if keys else "Correct it"
        raise TfmError(f"{error} {where}, or download the model again.") from error


def _table(stored: dict[str, Any], key: str) -> dict[str, Any]:
    table = stored.get(key) or {}
    if not isinstance(table, dict):
        raise TfmError(f"{key} is not a JSON object. Copy or download the model again.")
    return table


def _unsupported(key: str, value: object, supported: list[Any]) -> TfmError:
    def spell(value: object) -> str:
        return value[:80] if isinstance(value, str) else json.dumps(value)[:80]

    choices = ", ".join(map(spell, supported))
    return TfmError(f"{key} '{spell(value)}' is not supported. tfm supports: {choices}.")
