"""Fixtures that every test may use."""

import io
import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from tfm.cli.app import main

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On Windows, skip the tests that need something that it lacks."""
    if os.name == "nt" and item.get_closest_marker("posix"):
        pytest.skip("needs Linux or macOS")
    try:
        return (yield)
    except OSError as error:
        if getattr(error, "winerror", None) == 1314:  # ERROR_PRIVILEGE_NOT_HELD
            pytest.skip("needs Windows' developer mode, to make a symlink")
        raise


pytest_runtest_setup = pytest_runtest_call  # fixtures make symlinks too


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def tfm(capsys, monkeypatch):
    """Run the real entry point in this process, which spares importing torch for each call."""

    def run(*arguments, stdin=b"", columns=80):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))
        monkeypatch.setenv("COLUMNS", str(columns))
        capsys.readouterr()
        code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def text(tmp_path):
    """A small book to train on."""
    from tests.support.training import write_text  # which imports torch

    return write_text(tmp_path)


@pytest.fixture
def run(tmp_path):
    """Where to train. A module that needs a trained run has a fixture of its own."""
    return tmp_path / "run"


@pytest.fixture(scope="session")
def tfm_process():
    """Run tfm as a process of its own, for signals, pipes, limits and the environment."""

    def run(*arguments, env=None, **options):
        done = subprocess.run(
            [sys.executable, "-m", "tfm.cli", *map(str, arguments)],
            capture_output=True,
            env=os.environ | (env or {}),
            **{"timeout": 300, **options},
        )
        out, err = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
        return Result(done.returncode, out, err)

    return run
