"""The one way to write a file, so that no crash leaves half of one; and careful JSON reading."""

import contextlib
import errno
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_JSON_BYTES, MAX_JSON_DEPTH, MB

TOO_DEEP = f"its JSON is nested more than {MAX_JSON_DEPTH} levels deep"
_TEMPORARY = re.compile(r"\.tfm-partial-(?P<pid>\d{1,9})-[0-9a-f]{8}-(?P<name>.*)", re.DOTALL)
_NAME_KEPT = 50  # characters of the real name, which must leave room for the prefix
# Seconds between attempts on a file that is in use: 5 in all, which outlasts a virus scan.
_WAITS = (0.01, 0.04, 0.15, 0.3, 0.5, 1, 1, 1, 1)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WINDOWS_DISK_FULL = (39, 112, 1295)  # ERROR_HANDLE_DISK_FULL, _DISK_FULL, _DISK_QUOTA_EXCEEDED


@contextlib.contextmanager
def atomic_path(path: Path | str) -> Iterator[Path]:
    """Yield a place to write a file or make a folder, which then takes `path` in one step.

    The place does not exist yet, and has the same suffix as `path`. If the block fails,
    `path` stays as it was. A folder at `path` is never replaced.
    """
    target = Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would follow a link
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise TfmError(f"{path} is not an ordinary file. Choose another place to write to.")
    if blocker := next((parent for parent in target.parents if parent.is_file()), None):
        raise TfmError(f"{blocker} is a file, so {path} cannot be in it. Choose another place.")
    prefix = f".tfm-partial-{os.getpid()}-{os.urandom(4).hex()}-"
    temporary = target.parent / (prefix + target.name[-_NAME_KEPT:])
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(target.parent, of=target.name)
        yield temporary
        for written in [*temporary.rglob("*"), temporary]:
            _sync(written)
        if target.is_dir():
            raise TfmError(f"{path} is a folder. Give the name of a file to write.")
        copy_mode(target, temporary)
        move(temporary, target)
        _sync(target.parent)
    except Exception as error:
        if is_disk_full(error):
            raise TfmError(
                f"The disk is full, so {path} was not written. Free some space, then try again."
            ) from error
        if isinstance(error, OSError) and prefix in str(error.filename):
            error.filename = str(path)  # the user has never heard of the temporary name
        raise
    finally:
        _remove(temporary)


def write_file(path: Path | str, data: bytes | str) -> None:
    """Write a whole file atomically. Text is stored as UTF-8 with its line ends untouched."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(data.encode() if isinstance(data, str) else data)


def move(source: Path, target: Path) -> None:
    """Rename `source`, replacing any file at `target`."""
    _when_free(lambda: source.replace(target), source if source.is_dir() else target)


def copy_mode(old: Path, new: Path) -> None:
    """A file that only its owner could read stays so when it is replaced."""
    with contextlib.suppress(OSError):  # either may be absent, and some file systems have no modes
        shutil.copymode(old, new)


def delete(path: Path) -> None:
    """Delete a file, if it is there."""
    _when_free(lambda: path.unlink(missing_ok=True), path)


def _when_free(action: Callable[[], object], path: Path) -> None:
    """Windows does not rename or delete a file while a virus scanner or a reader has it open."""
    for wait in _WAITS:
        with contextlib.suppress(PermissionError):
            action()
            return
        time.sleep(wait)
    try:
        action()
    except PermissionError as error:
        raise TfmError(
            f"{path} is open in another program, or is read-only, so it was left as it is. "
            "Close that program or check the file's rights, then try again."
        ) from error


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _DISK_FULL or getattr(error, "winerror", 0) in _WINDOWS_DISK_FULL
    # Libraries written in Rust, such as safetensors, pass on the system's number inside a text.
    number = re.search(r"\(os error (\d+)\)", str(error))
    codes = _WINDOWS_DISK_FULL if sys.platform == "win32" else _DISK_FULL
    return not isinstance(error, TfmError) and number is not None and int(number[1]) in codes


def remove_leftovers(folder: Path | str, of: str | None = None) -> None:
    """Delete what killed writers left in `folder`, or only their attempts at the name `of`."""
    with contextlib.suppress(OSError):
        for entry in Path(folder).glob(".tfm-partial-*"):
            match = _TEMPORARY.fullmatch(entry.name)
            wanted = match and (of is None or match["name"] == of[-_NAME_KEPT:])
            if match and wanted and not _is_running(int(match["pid"])):
                _remove(entry)


def require_free(path: Path | str, force: bool) -> None:
    """Refuse to replace something that exists, unless the user said so."""
    if not force and os.path.lexists(path):
        raise TfmError(f"{path} already exists. Choose another name, or replace it with --force.")


def read_bytes(path: Path | str, max_bytes: int) -> bytes:
    """A whole ordinary file, refused unread if it is larger than its kind can honestly be."""
    path = Path(path)
    if not path.is_file():
        cause = "is not a file" if path.exists() else "does not exist"
        raise TfmError(f"{path} {cause}. Check the path.")
    if (size := path.stat().st_size) > max_bytes:
        raise TfmError(
            f"{path} is {size / MB:,.0f} MB, and the limit for such a file is "
            f"{max_bytes / MB:,g} MB. Check that it is the right file."
        )
    return path.read_bytes()


def read_json(path: Path | str, max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """The JSON object in a file. Anything else is refused with the file's name."""
    try:
        value = parse_json(read_bytes(path, max_bytes))
    except ValueError as error:
        raise TfmError(f"{path} is damaged: {error}. Restore it from a good copy.") from error
    if not isinstance(value, dict):
        raise TfmError(f"{path} is damaged: it is not a JSON object. Restore it from a good copy.")
    return value


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, raising ValueError also for nesting that could overflow a later reader."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_depth(value, text)
    return value


def check_depth(value: Any, spelled: str | bytes) -> None:
    """Raise ValueError if a JSON value, which was `spelled` so, is nested past the limit."""
    if isinstance(spelled, str) and spelled.count("[") + spelled.count("{") <= MAX_JSON_DEPTH:
        return
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(TOO_DEEP)


def _sync(path: Path) -> None:
    """Wait until the disk has it, so that a power cut cannot keep the name and lose the data."""
    if path.is_file():
        _when_free(lambda: _fsync(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR), path)
    else:
        with contextlib.suppress(OSError):  # not every system can sync a folder
            _fsync(path, os.O_RDONLY)


def _fsync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _is_running(pid: int) -> bool:
    import psutil

    return psutil.pid_exists(pid)
