"""The files of a run folder and its config.json. No torch, so that looking at a run is quick."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tfm.model.config import ModelConfig
from tfm.model.storage.private import split_private, with_private
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import read_json, write_file
from tfm.tokenizer.tokenizer import SpecialTokens, Tokenizer

FORMAT = "tfm-run"
VERSION = 1

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
BEST = "model.safetensors"
ADAPTER = "adapter.safetensors"  # the best weights of a LoRA run, without the frozen ones
LAST = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
DATA = "data"  # all that holds the user's text or paths
PRIVATE = f"{DATA}/private.json"
DATA_LIST = f"{DATA}/files.json"
TENSORBOARD = "tensorboard"
SNAPSHOTS = "snapshots"  # STEP.safetensors
LOCK = ".lock"
STAGING = ".preparing"
PREVIOUS = ".previous"  # where the run that --force replaces waits until the new one has weights
UNSAVED = ".unsaved"  # marks a run that has not reached its first checkpoint

Checkpoint = Literal["best", "last"] | int  # which of a run's weights; a number is a step


@dataclass(frozen=True)
class Base:
    """The model that holds a LoRA run's frozen weights."""

    name: str  # a hub name or a full path
    checksum: str


@dataclass(frozen=True)
class RunConfig:
    model: ModelConfig
    special_tokens: SpecialTokens
    chat_template: str | None = None
    training: dict[str, Any] = field(default_factory=dict)  # every choice; see docs/formats.md
    tokenizer_checksum: str | None = None  # of the vocabulary; older runs have none
    family: str | None = None  # the `model_type` that it was fine-tuned from, and is exported as
    base: Base | None = None

    def __post_init__(self) -> None:
        roles = vars(self.special_tokens).copy()
        others = [("extra_eos", id) for id in roles.pop("extra_eos")]
        for role, id in [*roles.items(), *others]:
            if id is not None and not (type(id) is int and 0 <= id < self.model.vocab_size):
                raise TfmError(f"The special token {role} is not an id in the vocabulary.")
        if not isinstance(self.chat_template, str | None):
            raise TfmError("The chat_template is not text.")


def is_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and read_json(folder / CONFIG).get("format") == FORMAT


def with_weights(folder: Path) -> Path:
    """The run's folder or, while a new run there has no checkpoint, that of the run before it."""
    previous = folder / PREVIOUS
    is_waiting = (previous / CONFIG).is_file() and not (folder / LAST).exists()
    return member(folder, PREVIOUS) if is_waiting else folder


def write_description(
    folder: Path,
    model: ModelConfig,
    tokenizer: Tokenizer,
    chat_template: str | None,
    training: dict[str, Any],
    family: str | None = None,
    base: Base | None = None,
) -> None:
    """Write a new run's tokenizer.json, and the config.json that recognises it."""
    tokenizer.save(folder / TOKENIZER)
    specials, checksum = tokenizer.specials, _checksum(tokenizer)
    config = RunConfig(model, specials, chat_template, training, checksum, family, base)
    write_config(folder, config)


def write_config(folder: Path, config: RunConfig) -> None:
    stored = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(config)
    public, private = split_private(stored, _read_private(folder))
    if private:
        _write_json(member(folder, PRIVATE), {"version": VERSION, "config": private})
    _write_json(folder / CONFIG, public)


def _read_private(folder: Path) -> dict[str, Any]:
    """A run that was shared has no such file."""
    if not (folder / PRIVATE).is_file():
        return {}
    stored = read_json(path := member(folder, PRIVATE))
    check_version(stored.get("version"), path)
    if not isinstance(stored.get("config"), dict):
        raise TfmError(f"{path} is damaged. Restore it from a copy.")
    return stored["config"]


def write_data_list(folder: Path) -> None:
    """Note which files in data/ are the run's own, so that --force replaces no others."""
    files = (path for path in (folder / DATA).rglob("*") if path.is_file())
    names = sorted(path.relative_to(folder).as_posix() for path in files)
    _write_json(folder / DATA_LIST, {"version": VERSION, "files": names})


def read_data_list(folder: Path) -> list[str] | None:
    """None if the list is damaged or absent, as in the runs of releases 1 and 2."""
    try:
        names = read_json(folder / DATA_LIST).get("files")
    except TfmError:
        return None
    return [str(name) for name in names] if isinstance(names, list) else None


def _write_json(path: Path, value: dict[str, Any]) -> None:
    write_file(path, json.dumps(value, indent=2) + "\n")


def read_config(folder: Path) -> RunConfig:
    path = member(folder, CONFIG)
    stored = read_json(path)
    check_version(stored.get("version"), path)
    stored = with_private(stored, _read_private(folder))
    try:
        specials = stored["special_tokens"]
        config = RunConfig(
            ModelConfig.from_dict(stored["model"]),
            SpecialTokens(**specials | {"extra_eos": tuple(specials.get("extra_eos", ()))}),
            stored.get("chat_template"),
            dict(stored.get("training", {})),
            stored.get("tokenizer_checksum"),
            stored.get("family"),
            Base(**stored["base"]) if stored.get("base") else None,
        )
    except TfmError as error:
        raise TfmError(f"{path}: {error} Restore the file from a copy.") from error
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise TfmError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    return config


def check_version(version: object, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise TfmError(f"{path} has no valid format version. Restore it from a copy.")
    if version > VERSION:
        raise TfmError(
            f"{path} is in format {version}, from a newer tfm; this one reads up to {VERSION}. "
            "Upgrade tfm to open it."
        )


def read_tokenizer(folder: Path, config: RunConfig) -> Tokenizer:
    path = member(folder, TOKENIZER)
    tokenizer = Tokenizer.from_file(path, config.special_tokens)
    if tokenizer.vocab_size > config.model.vocab_size:
        raise TfmError(
            f"{path} has {tokenizer.vocab_size:,} tokens and the model knows "
            f"{config.model.vocab_size:,}. Restore the tokenizer that it was trained with."
        )
    if not _is_own(tokenizer, config):
        raise TfmError(
            f"{path} is not the tokenizer that this run was trained with, so the model would "
            "write nonsense. Restore the run's own tokenizer."
        )
    return tokenizer


def _is_own(tokenizer: Tokenizer, config: RunConfig) -> bool:
    if config.tokenizer_checksum is not None:
        return config.tokenizer_checksum == _checksum(tokenizer)
    # An older run has no checksum. If it began from nothing, it has one row for each token.
    recipe = config.training.get("recipe")
    from_nothing = isinstance(recipe, dict) and not recipe.get("start_from")
    return not from_nothing or tokenizer.vocab_size == config.model.vocab_size


def _checksum(tokenizer: Tokenizer) -> str:
    """Of what each id means, so that new line ends or indentation in the file do not count."""
    vocabulary = json.dumps(tokenizer.backend.get_vocab(), sort_keys=True)
    return hashlib.sha256(vocabulary.encode()).hexdigest()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The rows of the log, in order. A line that a crash cut short is left out."""
    path = member(folder, METRICS)
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        numeric = isinstance(row, dict) and all(type(v) in (int, float) for v in row.values())
        if numeric and type(row.get("step")) is int:
            rows.append(row)
    return rows


def member(folder: Path, name: str) -> Path:
    """The path of one of the run's files. A link may not lead out of the folder."""
    path = folder / name
    # Unlike Path.resolve, realpath does not raise at a link that leads to itself.
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise TfmError(f"{path} is a link that leads out of {folder}. Replace it with the file.")
    return path
