"""Claiming a run folder, so that nothing is overwritten unasked and only one trainer writes."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from tfm.model.storage import layout
from tfm.model.training.data.tokens import SPLITS, tokens_name
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import remove_leftovers, write_file

LOCK = ".lock"
STAGING = ".preparing"
UNSAVED = ".unsaved"  # marks a run that has not reached its first checkpoint
TENSORBOARD = "tensorboard"
_PREPARED = (*map(tokens_name, SPLITS), layout.TOKENIZER, layout.CONFIG)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its holder dies, so a crash never leaves it stuck."""
    if folder.exists() and not folder.is_dir():
        raise TfmError(f"{folder} is a file, and a run is a folder. Choose another name for -o.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(layout.member(folder, LOCK)).acquire(timeout=0)
    except Timeout:
        raise TfmError(
            f"Another tfm is training in {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        with held:
            remove_leftovers(folder)
            yield
    finally:
        if is_new and {entry.name for entry in folder.iterdir()} <= {LOCK}:
            shutil.rmtree(folder, ignore_errors=True)


def require_unused(folder: Path, force: bool) -> None:
    """What a killed attempt left before its first checkpoint does not count as use."""
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    abandoned = UNSAVED in names and layout.LAST not in names
    if force or abandoned or all(n in (LOCK, STAGING) or n.startswith(".tfm-") for n in names):
        return
    go_on = f"go on with it (tfm train --resume {folder}), " if layout.LAST in names else ""
    raise TfmError(
        f"{folder} already exists and is not empty. Choose another folder, {go_on}"
        "or replace the run with --force."
    )


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to prepare a run. Only when that succeeds does it replace the folder's old run."""
    stage = layout.member(folder, STAGING)
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    try:
        yield stage
        write_file(folder / UNSAVED, "")
        for name in (layout.LAST, layout.CONFIG, layout.BEST, layout.METRICS):
            (folder / name).unlink(missing_ok=True)
        for log in layout.member(folder, TENSORBOARD).glob("events.out.tfevents.*"):
            log.unlink()
        layout.member(folder, layout.DATA).mkdir(exist_ok=True)
        for name in _PREPARED:  # config.json last: with it, the others are complete
            (stage / name).replace(folder / name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
