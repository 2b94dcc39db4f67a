"""The weights of a LoRA run. Until it finishes, a run stores only those that it trains.

For a frozen matrix `NAME.weight` these are `NAME.lora_up` and `NAME.lora_down`, whose product is
added to it. Any other trained tensor, such as a new classifier, is stored whole.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.shapes import weight_shapes
from tfm.model.storage import layout
from tfm.tokenizer.common.errors import TfmError

UP, DOWN = ".lora_up", ".lora_down"  # (outputs, rank) and (rank, inputs)
_VERSION_KEY = "tfm_format_version"


def has_adapter(names: Iterable[str]) -> bool:
    return any(name.endswith((UP, DOWN)) for name in names)


def merged(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of an ordinary network that computes the same. Unadapted ones are not copied."""
    plain = {name: weight for name, weight in weights.items() if not name.endswith((UP, DOWN))}
    for layer in (name.removesuffix(UP) for name in weights if name.endswith(UP)):
        frozen = plain[f"{layer}.weight"]
        plain[f"{layer}.weight"] = frozen.addmm(weights[layer + UP], weights[layer + DOWN])
    return plain


def on_base(
    adapter: Mapping[str, Tensor], base: Mapping[str, Tensor], config: ModelConfig, source: Path
) -> dict[str, Tensor]:
    """A whole model. The base may have weights that the run lacks, such as a language head."""
    frozen = {name: base[name] for name in weight_shapes(config) if name in base}
    try:
        return merged(frozen | dict(adapter))
    except (KeyError, RuntimeError) as error:
        raise TfmError(f"{source} is damaged ({error!r:.200}). Restore it from a copy.") from error


def weights_checksum(weights: Mapping[str, Tensor]) -> str:
    """Of every 101st number, which is quick and still tells a model that was trained further."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].detach().flatten()[::101].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def adapter_metadata() -> dict[str, str]:
    return {_VERSION_KEY: str(layout.VERSION)}


def check_adapter_version(file: Any, path: Path) -> None:
    """A checkpoint or a snapshot that holds an adapter has a version of its own instead."""
    version = (file.metadata() or {}).get(_VERSION_KEY, str(layout.VERSION))
    layout.check_version(int(version) if version.isdecimal() else None, path)
