"""What a command may overwrite. Every command that writes asks here first.

`--force` replaces the file that `-o` names, unless that is an input or part of a run or model.
In a folder, it replaces only files that tfm wrote.
"""

import contextlib
import fnmatch
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tfm.model.storage import code, layout
from tfm.model.storage.snapshots import kept_steps, snapshot_path
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import require_free

# The files and folders that a command reads. "-" is standard input. None and names that are not
# paths, such as hub names, are passed over.
Inputs = Iterable[Path | str | None]


@dataclass(frozen=True)
class FolderKind:
    """A kind of folder that tfm writes."""

    name: str  # for messages: "run"
    files: tuple[str, ...]  # patterns of the files that are in its way, if they are not tfm's
    own_files: Callable[[Path], Iterable[str]]  # patterns of those that tfm wrote in this folder


def has_mark(path: Path, *marks: bytes) -> bool:
    """Whether one of `marks` is near the start of a file, so a damaged file is still known."""
    return any(mark in _start(path) for mark in marks)


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1 << 20)


def own_run_files(folder: Path) -> list[str]:
    """The names of the files in `folder` that tfm wrote as a part of a run."""
    marked = has_mark(folder / layout.CONFIG, f'"{layout.FORMAT}"'.encode())
    if not marked and not (folder / layout.UNSAVED).exists():
        return []
    listed = layout.read_data_list(folder)
    data = {*(_TEXT if listed is None else [*listed, layout.DATA_LIST]), layout.PRIVATE}
    own = [*_matching(folder, (*_DESCRIBED, *_RESUMING))]
    own += [p for p in (folder / layout.DATA).rglob("*") if _name(p, folder) in data]
    own += [snapshot_path(folder, step) for step in kept_steps(folder)]
    # Other programs' logs have the same names as ours, but do not measure bits per byte or speed.
    logs = _matching(folder, [_TENSORBOARD_LOGS])
    own += [log for log in logs if has_mark(log, b"bits_per_byte/", b"tokens_per_second")]
    own += _matching(folder, code.own_files(folder))
    return [_name(path, folder) for path in own]


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _own_peft_files(folder: Path) -> Iterable[str]:
    ours = has_mark(folder / "adapter_model.safetensors", b'"tfm_format_version"')
    base = [f"{PEFT_BASE}/{name}" for name in _own_export_files(folder / PEFT_BASE)]
    return (*_ADAPTED, *base) if ours else ()


def _own_export_files(folder: Path) -> Iterable[str]:
    # When transformers saves over an export, it keeps our key and adds its own.
    config = _start(folder / layout.CONFIG)
    ours = b'"tfm_format_version"' in config and b'"transformers_version"' not in config
    return _EXPORTED if ours else ()


def _own_ollama_files(folder: Path) -> Iterable[str]:
    marks = (MODELFILE_MARK.encode(), b"tfm.format_version")
    return [name for name in OLLAMA_EXPORT.files if has_mark(folder / name, *marks)]


_SYSTEM_FILES = ("lost+found", ".DS_Store")  # which a new disk or macOS puts in an empty folder
_DESCRIBED = (layout.CONFIG, layout.TOKENIZER, layout.BEST)
_EXPORTED = (*_DESCRIBED, "tokenizer_config.json", "generation_config.json")
# An export has none of these, but transformers would read them as a part of it.
_NOT_EXPORTED = (
    *("model.safetensors.index.json", "model-*-of-*.safetensors", "pytorch_model*.bin"),
    *("adapter_config.json", "adapter_model.*", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
)
PEFT_BASE = "base"  # the folder in a PEFT export for a base model that PEFT could not open
_ADAPTED = (
    *("adapter_config.json", "adapter_model.safetensors"),
    *(layout.TOKENIZER, "tokenizer_config.json", "generation_config.json"),
)
_BASE_FILES = tuple(f"{PEFT_BASE}/{name}" for name in _EXPORTED)
_RESUMING = (layout.ADAPTER, layout.LAST, layout.METRICS)
# What releases 1 and 2 may have put in data/. Later runs list their own.
_TEXT = (
    *("data/train.tokens", "data/valid.tokens", "data/train.mask", "data/valid.mask"),
    "data/questions.json",
)
_TENSORBOARD_LOGS = f"{layout.TENSORBOARD}/events.out.tfevents.*"

RUN = FolderKind(
    "run",
    (*_DESCRIBED, *_RESUMING, "data/train.tokens", "data/valid.tokens", layout.DATA_LIST),
    own_run_files,
)
PEFT_EXPORT = FolderKind("PEFT export", (*_EXPORTED, *_NOT_EXPORTED, *_BASE_FILES), _own_peft_files)
HF_EXPORT = FolderKind("Hugging Face export", _EXPORTED + _NOT_EXPORTED, _own_export_files)
OLLAMA_EXPORT = FolderKind("folder for Ollama", ("Modelfile", "model.gguf"), _own_ollama_files)
EXPORTS = {"hf": HF_EXPORT, "ollama": OLLAMA_EXPORT, "peft": PEFT_EXPORT}  # by --format
MODELFILE_MARK = "# Written by tfm export, format version"

# Published models have files that tfm neither writes nor reads, but other programs need.
_PUBLISHED = ("*.safetensors", "*.model", "modules.json", "sentence_*.json", "*pooling/config.json")
_MODEL_FILES = (
    *RUN.files,
    *_TEXT,
    layout.PRIVATE,
    _TENSORBOARD_LOGS,
    *HF_EXPORT.files,
    *_PUBLISHED,
)


def check_file(path: Path, force: bool, inputs: Inputs = ()) -> None:
    """Refuse to write the file `path` if that would lose something."""
    if path.is_dir():
        raise TfmError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists() and any(_is_read(path, source) for source in inputs if source):
        raise UsageError(
            f"{path} is an input of this command, which not even --force replaces. "
            "Give -o another name."
        )
    _check_outside_models(path)
    require_free(path, force)


def check_folder(folder: Path, kind: FolderKind, force: bool, inputs: Inputs = ()) -> None:
    """Refuse to write a folder of this `kind` if that would lose something."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise TfmError(f"{folder} is a file, and a {kind.name} is a folder. Choose another name.")
    _check_outside_models(folder)
    if not folder.exists():
        return
    for source in filter(None, inputs):
        if _holds(folder, kind, source):
            name = "Standard input" if str(source) == "-" else source
            raise TfmError(
                f"{name} is an input of this command and lies in its output, {folder}. "
                "Choose another folder: not even --force writes over an input."
            )
    own = set(_matching(folder, kind.own_files(folder)))
    if kind is RUN and (folder / layout.PREVIOUS).is_dir():  # a kill left two runs, both ours
        own |= set(_matching(folder, kind.files))
    if foreign := [path for path in _matching(folder, kind.files) if path not in own]:
        raise not_ours(foreign[0], kind.name)
    if not force and _is_in_use(folder):
        resumable = (folder / layout.LAST).exists()
        go_on = f"go on with it (tfm train --resume {folder}), " if resumable else ""
        what = f"replace the {kind.name}" if own else "write into it"
        raise TfmError(
            f"{folder} already exists and is not empty. Choose another folder, {go_on}"
            f"or {what} with --force."
        )


def not_ours(path: Path, kind: str) -> TfmError:
    return TfmError(
        f"{path} is not part of a {kind} that tfm wrote, so not even --force replaces it. "
        "Choose another folder, or move the file away."
    )


def _is_in_use(folder: Path) -> bool:
    """The files of a training that was killed before its first checkpoint are no loss."""
    names = {entry.name for entry in folder.iterdir()} - {
        layout.LOCK,
        layout.STAGING,
        *_SYSTEM_FILES,
    }
    abandoned = layout.UNSAVED in names and not names & {layout.LAST, layout.PREVIOUS}
    return not abandoned and not all(name.startswith(".tfm-") for name in names)


def _check_outside_models(path: Path) -> None:
    """Refuse a name that a run or model uses, even if that file is absent today."""
    in_place = _real(path.absolute().parent) / path.name  # `path` may itself be a link
    for place in (in_place, _real(path)):
        for folder in place.parents[:2]:
            name = place.relative_to(folder).as_posix()
            named = any(fnmatch.fnmatch(name.lower(), p) for p in _MODEL_FILES)
            cached = folder.name.startswith("models--") and name.startswith("blobs/")
            if cached or (named and _is_model(folder)):
                raise TfmError(
                    f"{path} is part of the model in {folder}, which not even --force changes. "
                    "Give -o another name."
                )


def _is_model(folder: Path) -> bool:
    signs = (layout.BEST, layout.LAST, layout.UNSAVED, "adapter_config.json")
    described = has_mark(folder / layout.CONFIG, b'"model_type"', b'"tfm-run"')
    return described or any((folder / name).exists() for name in signs)


def _is_read(path: Path, source: Path | str) -> bool:
    """Whether reading `source` reads the existing file `path`, under any name."""
    with contextlib.suppress(OSError, ValueError):  # no such input, or stdin is not a file
        if str(source) == "-":
            return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
        if not Path(source).is_dir():
            return path.samefile(source)
        return _is_within(path, source) or any(path.samefile(link) for link in _links(source))
    return False


def _holds(folder: Path, kind: FolderKind, source: Path | str) -> bool:
    """Whether `source` lies in `folder`, or leads to a file there that would be replaced."""
    if os.path.exists(source) and _is_within(Path(source), folder):  # noqa: PTH110 - never raises
        return True
    # A folder of text may hold the output: runs inside it are not read.
    routes = _links(source) if os.path.isdir(source) else [source]  # noqa: PTH112
    replaced = list(_matching(folder, (*kind.files, *kind.own_files(folder))))
    return bool(replaced) and any(_is_read(path, route) for route in routes for path in replaced)


def _is_within(path: Path, folder: Path | str) -> bool:
    """Compares the folders themselves and not their names, as many file systems ignore case."""
    return any(place.samefile(folder) for place in (_real(path), *_real(path).parents))


def _links(folder: Path | str) -> Iterator[Path]:
    return (path for path in Path(folder).rglob("*") if path.is_symlink() and path.is_file())


def _matching(folder: Path, patterns: Iterable[str]) -> Iterator[Path]:
    for pattern in patterns:
        found = sorted(folder.glob(pattern)) if "*" in pattern else [folder / pattern]
        yield from filter(os.path.lexists, found)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike `resolve`, it accepts links that form a circle
