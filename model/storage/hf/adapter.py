"""A LoRA adapter as PEFT saves it: small matrices whose product is added to a base model's.

This file reads what the folder holds, without torch. `load.py` does the arithmetic.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfm.model.storage.checks import open_tensors
from tfm.model.storage.hf.config import VERSION_KEY, check_version
from tfm.model.storage.hf.families.family import unsupported
from tfm.model.storage.hf.folder import (
    INDEX,
    WEIGHTS,
    StoredTensor,
    member,
    no_weights,
    read_optional,
    tensors_in,
)
from tfm.tokenizer.common import shell
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import parse_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LABELS_KEY = "tfm_labels"  # in the weights' metadata

# The kinds of LoRA that compute something else than base + scale · B·A.
_MERGEABLE = (
    *("lora_bias", "layer_replication", "trainable_token_indices", "target_parameters"),
    *("use_qalora", "use_bdlora", "kasa_config"),
)
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config")  # what they add depends on the text
_UNMERGEABLE_TYPES = "PROMPT|PREFIX|P_TUNING|CPT|CARTRIDGE|XLORA|POLY"
# Tensors of VeLoRA and MonteCLoRA, which change only how an ordinary adapter is trained.
_FOR_TRAINING = re.compile(r".*\.lora_(velora|monteclora)_.*")
_MLX_KEYS = {"lora_parameters", "fine_tune_type"}
_PLAIN_STARTS = [True, False, "gaussian", "eva", "orthogonal"]  # the others change the base too
_PART = re.compile(r"(.+)\.lora_(embedding_)?(A|B|magnitude_vector)(?:\.weight)?")


@dataclass(frozen=True)
class Update:
    """What an adapter adds to one matrix."""

    a: StoredTensor  # (rank, inputs)
    b: StoredTensor  # (outputs, rank)
    scale: float
    magnitude: StoredTensor | None  # DoRA: the length that each output's row is given


def is_adapter(folder: Path) -> bool:
    """A merged model may keep its adapter's files beside its own weights."""
    merged = (folder / WEIGHTS).exists() or (folder / INDEX).exists()
    return (folder / ADAPTER_CONFIG).exists() and not merged


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.options = folder, read_optional(folder, ADAPTER_CONFIG)
        if "peft_type" not in self.options and self.options.keys() & _MLX_KEYS:
            base = str(self.options.get("model") or "BASE")
            fuse = ["mlx_lm.fuse", "--model", base, "--adapter-path", str(folder), "--dequantize"]
            raise TfmError(
                f"{folder} is an adapter of mlx-lm, and tfm reads those of PEFT. Merge it into its "
                f"base, then give tfm the folder fused_model: {shell.join(fuse)}"
            )
        try:
            self._check(self.options)
        except TfmError as error:
            raise TfmError(f"{folder / ADAPTER_CONFIG}: {error} {self._remedy()}") from error

    @staticmethod
    def _check(options: dict[str, Any]) -> None:
        if options.get("peft_type") != "LORA":
            raise unsupported("peft_type", options.get("peft_type"), ["LORA"])
        if (start := options.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise unsupported("init_lora_weights", start, _PLAIN_STARTS)
        if used := [key for key in (*_MERGEABLE, *_UNMERGEABLE) if options.get(key)]:
            raise TfmError(f"{used[0]} is not supported.")

    def _remedy(self) -> str:
        kind = self.options.get("peft_type")
        if not isinstance(kind, str):
            return "Merge the adapter into its base with the program that trained it."
        if re.search(_UNMERGEABLE_TYPES, kind) or any(map(self.options.get, _UNMERGEABLE)):
            return "Such an adapter cannot be merged into its base, so run it with PEFT."
        return "To use this adapter, merge it with PEFT's merge_and_unload and save the model."

    def labels(self) -> list[str]:
        """The names of a classifier's labels, if tfm exported it. PEFT itself stores none."""
        with open_tensors(member(self.folder, ADAPTER_WEIGHTS), "numpy") as file:
            about = file.metadata() or {}
        version = about.get(VERSION_KEY, "1")
        check_version(int(version) if version.isdecimal() else version)
        try:
            return [str(label) for label in parse_json(about.get(LABELS_KEY, "[]"))]
        except (TypeError, ValueError):
            return []

    @property
    def base(self) -> str:
        """The base model, as a MODEL: a folder, or a hub name with any revision."""
        name, revision = self.options.get("base_model_name_or_path"), self.options.get("revision")
        if not isinstance(name, str) or not name:
            raise TfmError(
                f"{self.folder / ADAPTER_CONFIG} names no base model. "
                "Set base_model_name_or_path to its folder or hub name."
            )
        return f"{name}@{revision}" if revision and not Path(name).is_dir() else name

    def read(self) -> tuple[dict[str, StoredTensor], dict[str, Update]]:
        """The tensors that it replaces whole and those that it updates, by the base's names."""
        path = member(self.folder, ADAPTER_WEIGHTS)
        if not path.exists():
            raise no_weights(self.folder, ADAPTER_WEIGHTS)
        whole: dict[str, StoredTensor] = {}
        parts: dict[str, dict[str, StoredTensor]] = {}
        for key, tensor in tensors_in(path).items():
            name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if match := _PART.fullmatch(name):
                parts.setdefault(match[1], {})[match[3]] = tensor
            elif not _FOR_TRAINING.fullmatch(name):
                whole[name] = tensor
        return whole, {f"{name}.weight": self._update(name, found) for name, found in parts.items()}

    def _update(self, module: str, parts: dict[str, StoredTensor]) -> Update:
        a, b = parts.get("A"), parts.get("B")
        if not (a and b and len(a.shape) == len(b.shape) == 2 and 0 < a.shape[0] == b.shape[1]):
            raise TfmError(
                f"{self.folder / ADAPTER_WEIGHTS} has no matching lora_A and lora_B for {module}. "
                "Copy or download the adapter again."
            )
        rank = a.shape[0]
        divisor = math.sqrt(rank) if self.options.get("use_rslora") else rank
        return Update(a, b, self._alpha(module) / divisor, parts.get("magnitude_vector"))

    def _alpha(self, module: str) -> float:
        """`alpha_pattern` gives some modules, by the end of their names, an alpha of their own."""
        try:
            own = (self.options.get("alpha_pattern") or {}).items()
            matching = (alpha for key, alpha in own if re.fullmatch(rf"(.*\.)?({key})", module))
            return float(next(matching, self.options.get("lora_alpha", 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise TfmError(
                f"{self.folder / ADAPTER_CONFIG} has a damaged lora_alpha or alpha_pattern "
                f"({error}). Copy or download the adapter again."
            ) from error
