import errno
import json
import os
import subprocess
import sys
import time

import pytest

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import (
    atomic_path,
    is_disk_full,
    read_json,
    remove_leftovers,
    require_free,
    write_file,
)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_file_is_written_exactly_and_its_folder_is_made(tmp_path):
    write_file(tmp_path / "new" / "é a.txt", "one\r\ntwo\n")
    assert (tmp_path / "new" / "é a.txt").read_bytes() == b"one\r\ntwo\n"
    assert names(tmp_path / "new") == ["é a.txt"]


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, "full"), TfmError),
        (Exception(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)"), TfmError),
    ],
)
def test_a_failure_keeps_the_old_file(tmp_path, failure, expected):
    write_file(path := tmp_path / "weights", "old")
    with pytest.raises(expected) as caught, atomic_path(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert expected is not TfmError or f"full, so {path} was not written" in str(caught.value)
    assert (path.read_text(), names(tmp_path)) == ("old", ["weights"])


def test_a_file_never_replaces_a_folder_or_a_pipe(tmp_path):
    write_file(tmp_path / "out" / "precious", "")
    os.mkfifo(tmp_path / "pipe")
    for name in ("out", "pipe"):
        with pytest.raises(TfmError, match=name):
            write_file(tmp_path / name, "text")
    assert names(tmp_path / "out") == ["precious"] and (tmp_path / "pipe").is_fifo()


def test_only_a_dead_writers_leftovers_are_removed(tmp_path):
    script = (
        "import os, sys; from tfm.tokenizer.common.files import atomic_path\n"
        "with atomic_path(sys.argv[1]) as path: path.write_text('half'); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "killed"], check=False)
    assert len(names(tmp_path)) == 1 and not (tmp_path / "killed").exists()
    with atomic_path(tmp_path / "alive") as temporary:
        temporary.write_text("whole")
        remove_leftovers(tmp_path)
    assert names(tmp_path) == ["alive"]


def test_existing_output_needs_force(tmp_path):
    require_free(tmp_path / "new", force=False)
    require_free(tmp_path, force=True)
    with pytest.raises(TfmError, match="--force"):
        require_free(tmp_path, force=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_up_to_the_nesting_limit(tmp_path, encoding):
    text = '{"é":' * 100 + "1" + "}" * 100
    (tmp_path / "a.json").write_text(text, encoding)
    assert read_json(tmp_path / "a.json") == json.loads(text)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a": ', "damaged"),
        (b"\xff\xff\xff", "damaged"),
        (b"[1]", "not a JSON object"),
        (b'{"a":' * 101 + b"1" + b"}" * 101, "nested more than 100"),
        (b"[" * 100_000, "nested more than 100"),
        (b" " * 1_000_001, "limit"),
    ],
    ids=range(6),
)
def test_bad_json_is_refused_by_name(tmp_path, data, cause):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(TfmError, match=rf"a\.json.*{cause}"):
        read_json(tmp_path / "a.json", max_bytes=1_000_000)


def held_open(monkeypatch, times):
    """Make renaming fail as it does on Windows while another program has the file open."""
    replace, attempts = os.replace, iter(range(times))

    def refusing(source, target):
        if next(attempts, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_a_file_that_is_held_open_is_waited_for_and_never_lost(tmp_path, monkeypatch):
    write_file(tmp_path / "a", "old")
    held_open(monkeypatch, 3)
    write_file(tmp_path / "a", "new")
    held_open(monkeypatch, 1000)
    with pytest.raises(TfmError, match="open in another program"):
        write_file(tmp_path / "a", "newer")
    assert (tmp_path / "a").read_text() == "new" and names(tmp_path) == ["a"]


def test_a_full_disk_as_windows_reports_it(monkeypatch):
    error = OSError(errno.EINVAL, "The disk is full")
    assert not is_disk_full(error)
    error.winerror = 39
    assert is_disk_full(error)
    monkeypatch.setattr(sys, "platform", "win32")
    assert is_disk_full(Exception("There is not enough space on the disk. (os error 112)"))
    assert not is_disk_full(Exception("The printer is out of paper. (os error 28)"))
