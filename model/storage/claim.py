"""Claim a run folder for one trainer, and keep its old run until the new one has weights.

    with locked(folder):
        with staging(folder) as stage:
            ...                    # write the data, the tokenizer and config.json into `stage`
        ...                        # train; the old run waits in folder/.previous
        mark_saved(folder)         # after each checkpoint; the first one ends the old run

If training ends before its first checkpoint, `locked` puts the old run back. After a kill, the
old run opens from where it waits (see `locate`), and the next training puts it back.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from tfm.model.storage import layout
from tfm.model.storage.overwrite import not_ours, own_run_files
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import copy_mode, delete, move, remove_leftovers, write_file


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
            try:
                yield
            finally:
                _keep_one_run(folder)
    finally:
        if is_new and {entry.name for entry in folder.iterdir()} <= {layout.LOCK}:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to prepare a run, which moves into `folder` if the block succeeds."""
    _keep_one_run(folder)  # a killed training may have left two
    stage = layout.member(folder, layout.STAGING)
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    try:
        yield stage
        layout.write_data_list(stage)
        old, new = own_run_files(folder), _files_in(stage)
        for name in new:
            if name not in old and layout.member(folder, name).exists():
                raise not_ours(folder / name, "run")
        if (folder / layout.UNSAVED).exists() and layout.LAST not in old:
            _delete(folder, old)  # that run never had weights
        elif old:
            _move(folder, layout.member(folder, layout.PREVIOUS), _config_last(old))
        write_file(folder / layout.UNSAVED, "")
        _move(stage, folder, _config_last(new))
        _copy_modes(folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def mark_saved(folder: Path) -> None:
    """The run has a checkpoint, so the run that it replaces can go."""
    delete(folder / layout.UNSAVED)
    _keep_one_run(folder)


def _keep_one_run(folder: Path) -> None:
    """Delete the old run if the new one has a checkpoint, and otherwise put the old one back.

    config.json is the last file to leave and the first to return. So while it waits in .previous,
    the other files in `folder` are the new run's, wherever a kill interrupted the moving.
    """
    previous = layout.member(folder, layout.PREVIOUS)
    if not previous.is_dir():
        return
    if (previous / layout.CONFIG).exists():
        if (folder / layout.LAST).exists():
            _copy_modes(folder)
            move(previous, stale := folder / layout.STAGING)  # in one step, so never half deleted
            shutil.rmtree(stale)
            return
        _delete(folder, own_run_files(folder))
        delete(folder / layout.UNSAVED)
    _move(previous, folder, _config_last(_files_in(previous))[::-1])
    shutil.rmtree(previous)


def _copy_modes(folder: Path) -> None:
    previous = folder / layout.PREVIOUS
    for name in _files_in(previous):
        copy_mode(previous / name, folder / name)


def _files_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _config_last(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: name == layout.CONFIG)


def _move(source: Path, target: Path, names: list[str]) -> None:
    for name in names:
        _inside(target, name).parent.mkdir(parents=True, exist_ok=True)
        move(_inside(source, name), _inside(target, name))


def _delete(folder: Path, names: list[str]) -> None:
    for name in names:
        delete(_inside(folder, name))


def _inside(folder: Path, name: str) -> Path:
    """The file may itself be a link, but the folders on the way to it may not lead out."""
    return layout.member(folder, str(Path(name).parent)) / Path(name).name
