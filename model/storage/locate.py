"""From what the user typed as MODEL to a folder on this machine. No torch."""

import difflib
import os
import re
from pathlib import Path

from tfm.model.storage import layout
from tfm.model.storage.hf import folder as hf_folder
from tfm.model.storage.hf import hub
from tfm.model.storage.hf.adapter import ADAPTER_CONFIG, Adapter, is_adapter
from tfm.model.storage.hf.pretrained import Pretrained
from tfm.model.storage.hf.tokenizer import has_tokenizer
from tfm.model.storage.snapshots import check_snapshot, kept_steps
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.tokenizer import Tokenizer

_WHAT = "a run folder, a Hugging Face folder or a hub name such as openai-community/gpt2"


def existing_folder(name: str | Path) -> Path | None:
    """The folder of this name, if there is one. `Path` would raise for ~nobody or a long name."""
    folder = os.path.expanduser(name)  # noqa: PTH111
    return Path(folder) if os.path.isdir(folder) else None  # noqa: PTH112


def split_checkpoint(name: str | Path) -> tuple[str, layout.Checkpoint]:
    """The name without `@best`, `@last` or `@STEP`, and which of a run's weights it asks for.

    >>> split_checkpoint("runs/book@last"), split_checkpoint(".@50")
    (('runs/book', 'last'), ('.', 50))
    """
    base, at, which = str(name).rpartition("@")
    if at and not os.path.lexists(name):
        if which in ("best", "last"):
            return base, "last" if which == "last" else "best"
        # Only a folder has steps. After a hub name, digits are a revision.
        if re.fullmatch("[0-9]{1,18}", which) and existing_folder(base):
            return base, int(which)
    return str(name), "best"


def locate(
    name: str | Path, notify: Notify | None = None, *, weights: bool = True, bytes_each: float = 4
) -> Path:
    """The model's folder. A hub model is downloaded if need be, without `weights` if so asked.

    Weights that would not fit in memory at `bytes_each` are refused before the download.
    """
    name, checkpoint = split_checkpoint(name)
    weights = weights and checkpoint == "best"  # only a run has the others
    folder = _find(name, notify, weights, bytes_each)
    if checkpoint != "best" and not is_run(folder):
        raise UsageError(f"{name} is not a run, so it has no checkpoints. Leave off @{checkpoint}.")
    if isinstance(checkpoint, int):
        check_snapshot(folder, checkpoint)
    return folder


def _find(name: str, notify: Notify | None, weights: bool, bytes_each: float) -> Path:
    if not name:
        raise UsageError(f"MODEL is empty. Give {_WHAT}.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path's own fails on an unknown ~user
    if os.path.lexists(path):
        return _check_folder(layout.with_weights(path))
    repository = name.partition("@")[0]
    if not os.path.lexists(repository) and hub.is_hub_name(name):
        # If there is a folder "runs", then "runs/bok" is a mistyped path: do not ask the hub.
        is_typo = repository not in hub.SHORT_NAMES and Path(repository).parent.is_dir()
        if not is_typo or hub.cached_config(name):
            return hub.fetch(name, weights, bytes_each, notify or ignore)
    raise TfmError(f"{name} does not exist. {_suggest(path)}")


def is_run(folder: Path) -> bool:
    """`layout.is_run`, once it is certain that config.json does not lead out of the folder."""
    hf_folder.member(folder, layout.CONFIG)
    return layout.is_run(folder)


def open_pretrained(
    folder: Path, notify: Notify | None = None, weights: bool = True, bytes_each: float = 4
) -> Pretrained:
    """The model in a Hugging Face folder. For an adapter, the base model is located too."""
    if not is_adapter(folder):
        return Pretrained(folder)
    adapter = Adapter(folder)
    try:
        base = locate(adapter.base, notify, weights=weights, bytes_each=bytes_each)
        if is_run(base) or is_adapter(base):
            raise TfmError(f"{base} is not a whole Hugging Face model.")
    except TfmError as error:
        raise TfmError(
            f"{folder} is an adapter, whose base model is base_model_name_or_path in "
            f"{ADAPTER_CONFIG}. {error}"
        ) from error
    return Pretrained(base, adapter)


def folders_read(name: str | Path) -> list[str]:
    """The folders that opening a MODEL reads, which no output may replace. It never goes online."""
    name = split_checkpoint(name)[0]
    if (folder := existing_folder(name)) is None:
        return [name]
    if is_adapter(folder):
        return [str(folder), str(existing_folder(base := Adapter(folder).base) or base)]
    frozen = layout.read_config(folder).base if is_run(folder) else None
    return [str(folder), split_checkpoint(frozen.name)[0]] if frozen else [str(folder)]


def load_tokenizer(name: str | Path, notify: Notify | None = None) -> Tokenizer:
    """The tokenizer of any MODEL, or the one in a tokenizer.json."""
    path = Path(name)
    is_file = os.path.isfile(path) or (path.suffix == ".json" and not path.is_dir())  # noqa: PTH113
    if is_file and path.suffix != ".safetensors" and not _is_gguf(path):  # `locate` refuses those
        return Tokenizer.from_file(path)
    only_tokenizer = existing_folder(path) == path and has_tokenizer(path)
    folder = path if only_tokenizer else locate(name, notify, weights=False)
    if is_run(folder):
        return layout.read_tokenizer(folder, layout.read_config(folder))
    tokenizer = open_pretrained(folder, notify, weights=False).tokenizer()
    if not only_tokenizer:
        tokenizer.name = str(name)  # which says more than a path deep in the cache
    return tokenizer


def _check_folder(path: Path) -> Path:
    if (path / "experiment.json").is_file():
        runs = sorted(path.glob(f"*/*/{layout.CONFIG}"))
        example = f", such as {runs[0].parent}" if runs else ""
        raise TfmError(f"{path} is an experiment. Name one of its runs{example}.")
    for_ollama = (path / "Modelfile").is_file() and not (path / layout.CONFIG).exists()
    if _is_gguf(path) or for_ollama:
        raise TfmError(
            f"{path} is for llama.cpp or Ollama; tfm only writes GGUF. Give the run or model that "
            "it was exported from."
        )
    if path.parent.name == layout.SNAPSHOTS and path.suffix == ".safetensors":
        raise TfmError(f"{path} is a snapshot. Open it as {path.parent.parent}@{path.stem}.")
    if not path.is_dir():
        wanted = f"its folder, {path.parent}" if (path.parent / layout.CONFIG).exists() else _WHAT
        raise TfmError(f"{path} is not a folder. Give {wanted}.")
    if not (os.path.lexists(path / layout.CONFIG) or is_adapter(path)):
        inside = next(iter(sorted(path.glob(f"*/{layout.CONFIG}"))), None)
        remedy = f"Did you mean '{inside.parent}'?" if inside else f"Give {_WHAT}."
        raise TfmError(f"{path} has no {layout.CONFIG}, so it is not a model. {remedy}")
    return path


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(4) == b"GGUF"


def _suggest(path: Path) -> str:
    if "@" in path.name and os.path.lexists(run := str(path).rpartition("@")[0]):
        steps = ", ".join(map(str, kept_steps(Path(run))))
        named = f"{run}@STEP, for these steps: {steps}" if steps else f"with snapshots, {run}@STEP"
        return f"A run's weights are {run}@best, {run}@last and {named}."
    try:
        known = [entry.name for entry in path.parent.iterdir() if entry.is_dir()]
    except OSError:
        known = []
    known += list(hub.SHORT_NAMES) if path.parent == Path() else []
    nearest = difflib.get_close_matches(path.name, known, n=1, cutoff=0.7)
    return f"Did you mean '{path.with_name(nearest[0])}'?" if nearest else f"Give {_WHAT}."
