"""The files of a Hugging Face folder: config, tokenizer, chat template and shards. No torch."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from tfm.model.config import ModelConfig
from tfm.model.shapes import Shapes
from tfm.model.storage.checks import open_tensors, stored_shapes
from tfm.model.storage.hf.config import HfConfig, from_hf
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import read_bytes, read_json
from tfm.tokenizer.common.limits import MB
from tfm.tokenizer.tokenizer import SpecialTokens, Tokenizer

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

MAX_CONFIG_BYTES = 16 * MB
MAX_TEMPLATE_BYTES = 1 * MB
MAX_SHARDS = 1_000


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


def read_config(folder: Path, name: str | None = None) -> HfConfig:
    path = member(folder, CONFIG)
    return from_hf(read_json(path, MAX_CONFIG_BYTES), name or path)


def read_tokenizer(folder: Path, config: ModelConfig | None = None) -> Tokenizer:
    path = member(folder, TOKENIZER)
    if not path.exists():
        raise TfmError(
            f"{folder} has no {TOKENIZER}. To make one, load the tokenizer with transformers' "
            "AutoTokenizer and call save_pretrained."
        )
    tokenizer = Tokenizer.from_file(path)
    if config is not None and tokenizer.vocab_size > config.vocab_size:
        raise TfmError(
            f"{path} has {tokenizer.vocab_size:,} tokens and the model knows "
            f"{config.vocab_size:,}. Use the tokenizer that it was trained with."
        )
    tokenizer.specials = _special_tokens(folder, tokenizer)
    return tokenizer


def read_chat_template(folder: Path) -> str | None:
    if (path := member(folder, CHAT_TEMPLATE)).exists():
        return read_bytes(path, MAX_TEMPLATE_BYTES).decode(errors="replace")
    template = _optional(folder, TOKENIZER_CONFIG).get("chat_template")
    if isinstance(template, list):  # several, each with a name
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return template if isinstance(template, str) else None


def weight_files(folder: Path) -> list[Path]:
    """The one file of weights, or the shards that the index lists. They need not exist yet."""
    if member(folder, WEIGHTS).exists():
        return [folder / WEIGHTS]
    if member(folder, INDEX).exists():
        return [member(folder, name) for name in shard_names(folder / INDEX)]
    if pickles := [path for kind in ("bin", "pt", "pth") for path in folder.glob(f"*.{kind}")]:
        raise TfmError(
            f"{folder} has no {WEIGHTS}, and tfm does not open {pickles[0].name}: a pickle can "
            "run code. Use a safetensors release of the model."
        )
    raise TfmError(f"{folder} has no {WEIGHTS}. Copy or download the model again.")


def weights_source(folder: Path) -> Path:
    """The file to name when the weights as a whole are at fault."""
    return folder / (WEIGHTS if (folder / WEIGHTS).exists() else INDEX)


def list_tensors(folder: Path) -> tuple[Shapes, dict[str, Path]]:
    """The shape of every stored tensor, and the file that it is in, from the headers alone."""
    shapes: Shapes = {}
    homes: dict[str, Path] = {}
    for path in weight_files(folder):
        with open_tensors(path, "numpy") as file:
            here = stored_shapes(file)
        if twice := sorted(here.keys() & shapes.keys()):
            raise TfmError(
                f"{twice[0]} is in both {homes[twice[0]]} and {path.name}. "
                "Copy or download the model again."
            )
        shapes |= here
        homes |= dict.fromkeys(here, path)
    return shapes, homes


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


def _special_tokens(folder: Path, tokenizer: Tokenizer) -> SpecialTokens:
    """The roles by name in tokenizer_config.json, by id in the other two, or else by spelling."""
    spelled = _optional(folder, TOKENIZER_CONFIG)
    numbered = _optional(folder, CONFIG) | _optional(folder, GENERATION_CONFIG)

    def ids(role: str) -> list[int]:
        name, listed = spelled.get(f"{role}_token"), numbered.get(f"{role}_token_id")
        name = name.get("content") if isinstance(name, dict) else name
        named = isinstance(name, str) and name.isprintable()
        given = [tokenizer.backend.token_to_id(str(name)) if named else None]
        given += listed if isinstance(listed, list) else [listed]
        valid = (id for id in given if type(id) is int and 0 <= id < tokenizer.vocab_size)
        return list(dict.fromkeys(valid))

    given = {role: ids(role) for role in ("bos", "eos", "pad", "mask")}
    roles: dict[str, Any] = {role: found[0] for role, found in given.items() if found}
    if given["eos"]:
        roles["extra_eos"] = tuple(given["eos"][1:])
    return dataclasses.replace(tokenizer.specials, **roles)


def _optional(folder: Path, name: str) -> dict[str, Any]:
    path = member(folder, name)
    return read_json(path, MAX_CONFIG_BYTES) if path.exists() else {}
