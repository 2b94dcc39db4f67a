"""Write an export's folder: the files appear together, and only once all are complete."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tfm.model.storage.overwrite import FolderKind, check_folder
from tfm.tokenizer.common.files import atomic_path, copy_mode, delete, move


@contextlib.contextmanager
def export_folder(path: Path, kind: FolderKind) -> Iterator[Path]:
    """Yield an empty folder to write in. If the block succeeds, its files move to `path`.

    A folder that exists is filled, never swapped for another: it may be a link, a mount point or
    the current folder, and may hold the user's README or .git.
    """
    check_folder(path, kind, force=True)
    exists, complete = path.is_dir(), path / ".tfm-export"
    shutil.rmtree(complete, ignore_errors=True)  # a kill may have left it
    with atomic_path(complete if exists else path) as stage:
        stage.mkdir()
        yield stage
    if not exists:
        return
    names = [file.relative_to(complete) for file in complete.rglob("*") if file.is_file()]
    stale = {Path(name) for name in kind.own_files(path)}.difference(names)
    try:
        _move_in(complete, path, names)
    except KeyboardInterrupt:  # the renames take no time, and half of them would be no model
        _move_in(complete, path, names)
        raise
    finally:
        shutil.rmtree(complete, ignore_errors=True)
    for name in stale:
        delete(path / name)


def _move_in(source: Path, target: Path, names: list[Path]) -> None:
    for name in filter(lambda name: os.path.lexists(source / name), names):
        (target / name).parent.mkdir(exist_ok=True)
        copy_mode(target / name, source / name)
        move(source / name, target / name)
