"""Claim a run folder for one trainer, and replace its old run only once the new one is ready."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from tfm.model.storage import layout
from tfm.model.storage.overwrite import RUN
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import delete, move, remove_leftovers, write_file

TENSORBOARD = "tensorboard"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its holder dies, so a crash never leaves it stuck."""
    if folder.exists() and not folder.is_dir():
        raise TfmError(f"{folder} is a file, and a run is a folder. Choose another name for -o.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(layout.member(folder, layout.LOCK)).acquire(timeout=0)
    except Timeout:
        raise TfmError(
            f"Another tfm is training in {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        with held:
            remove_leftovers(folder)
            yield
    finally:
        if is_new and {entry.name for entry in folder.iterdir()} <= {layout.LOCK}:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to prepare a run. Only when that succeeds does it replace the folder's old run."""
    stage = layout.member(folder, layout.STAGING)
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    try:
        yield stage
        write_file(folder / layout.UNSAVED, "")
        delete(folder / layout.LAST)  # first, so that it is never resumed
        for pattern in RUN.files:
            for old in folder.glob(pattern):
                delete(layout.member(folder, str(old.parent.relative_to(folder))) / old.name)
        layout.member(folder, layout.DATA).mkdir(exist_ok=True)
        data = [f"{layout.DATA}/{file.name}" for file in (stage / layout.DATA).iterdir()]
        # config.json goes last: once it is there, the others are complete.
        for name in (*data, layout.TOKENIZER, layout.CONFIG):
            move(stage / name, folder / name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
