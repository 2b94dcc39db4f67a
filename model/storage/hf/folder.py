"""The files of a Hugging Face folder: its configs, and its weights in one file or in shards."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfm.model.storage.checks import open_tensors, stored_shapes
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import read_json
from tfm.tokenizer.common.limits import MB

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

MAX_CONFIG_BYTES = 16 * MB
MAX_SHARDS = 1_000


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]


def member(folder: Path, name: str) -> Path:
    """The path of one of the model's files. A link may lead out only to the cache's own store."""
    path, home = folder / name, folder.resolve()
    allowed, repository = [home], home.parent.parent
    if home.parent.name == "snapshots" and repository.name.startswith("models--"):
        allowed += [repository / "blobs", repository.parent / "blobs"]
    target = Path(os.path.realpath(path))  # `resolve` fails on links that form a circle
    if not any(target.is_relative_to(place) for place in allowed):
        raise TfmError(f"{path} is a link that leads out of {folder}. Replace it with the file.")
    return path


def read_settings(path: Path) -> dict[str, Any]:
    return read_json(path, MAX_CONFIG_BYTES)


def read_optional(folder: Path, name: str) -> dict[str, Any]:
    path = member(folder, name)
    return read_settings(path) if path.exists() else {}


def weight_files(folder: Path) -> list[Path]:
    """The one file of weights, or the shards that the index lists. They need not exist yet."""
    if member(folder, WEIGHTS).exists():
        return [folder / WEIGHTS]
    if member(folder, INDEX).exists():
        return [member(folder, name) for name in shard_names(folder / INDEX)]
    raise no_weights(folder, WEIGHTS)


def no_weights(folder: Path, wanted: str) -> TfmError:
    """The `wanted` weights are absent. Say why the folder's other weights, if any, will not do."""
    pickles = [path for kind in ("bin", "pt", "pth") for path in sorted(folder.glob(f"*.{kind}"))]
    if weights := [path for path in pickles if path.name != "training_args.bin"]:
        return TfmError(
            f"{folder} has no {wanted}, and tfm does not open {weights[0].name}: a pickle can "
            "run code. Use a safetensors release of the model."
        )
    return TfmError(f"{folder} has no {wanted}. Copy or download the model again.")


def weights_source(folder: Path) -> Path:
    """The file to name when the weights as a whole are at fault."""
    return folder / (WEIGHTS if (folder / WEIGHTS).exists() else INDEX)


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    """What a file holds, from its header alone."""
    with open_tensors(path, "numpy") as file:
        return {key: StoredTensor(path, key, shape) for key, shape in stored_shapes(file).items()}


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        here = tensors_in(path)
        if twice := sorted(here.keys() & tensors.keys()):
            raise TfmError(
                f"{twice[0]} is in both {tensors[twice[0]].path} and {path.name}. "
                "Copy or download the model again."
            )
        tensors |= here
    return tensors


def shard_names(index: Path) -> list[str]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise TfmError(f"{index} has no weight_map. Copy or download the model again.")
    for name in listed.values():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .-]{0,200}\.safetensors", name):
            raise TfmError(
                f"{index} lists {str(name)[:200]!r}, which is not a .safetensors file in the same "
                "folder. Copy or download the model again."
            )
    names = sorted(set(listed.values()))
    if len(names) > MAX_SHARDS:
        raise TfmError(
            f"{index} lists {len(names):,} shards, and the limit is {MAX_SHARDS:,}. "
            "Copy or download the model again."
        )
    return names
