"""The project's tasks on every platform. The Makefile calls this file; Windows runs it directly.

    py .ci/tasks.py demo
    py .ci/tasks.py quick
    py .ci/tasks.py test

Each task first installs tfm into .venv. TORCH in the environment chooses another torch.
"""

import argparse
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = os.environ.get("TORCH") or "torch==2.13.0"  # the torch that tfm is developed on
QUICK_TESTS = (
    *("model/test_*.py", "model/objectives", "model/inspection", "model/inference"),
    *("cli/test_train_examples.py", "cli/test_labels.py", "cli/test_new_view.py"),
    *("cli/test_explain_*.py", "cli/test_attention_views.py"),
)


def demo() -> None:
    install(".", stamp=".installed")
    run("-m", "tfm.cli", "demo")


def develop() -> None:
    install(".[dev]", stamp=".developing")


def test() -> None:
    develop()
    run("-m", "ruff", "check", ".")
    run("-m", "ruff", "format", "--check", ".")
    types()
    pytest()


def quick() -> None:
    """The model, the objectives and the views, in about two minutes and with no download."""
    develop()
    run("-m", "ruff", "check", ".")
    paths = [str(path) for name in QUICK_TESTS for path in sorted((ROOT / "tests").glob(name))]
    pytest("-m", "not slow and not pretrained", *paths)


def pytest(*arguments: str) -> None:
    # The tests' models are too small to use a second thread, so each core gets a process instead.
    # A worker holds torch and a pretrained model, so more than four would strain a laptop's memory.
    workers = ["--numprocesses", "auto", "--maxprocesses", "4", "--dist", "loadfile"]
    run("-m", "pytest", *workers, *arguments, OMP_NUM_THREADS="1", PYTHONUTF8="1")


def types() -> None:
    """Run mypy. It cannot follow `package-dir`, so it reads a copy laid out as tfm is installed."""
    develop()
    copy = ROOT / "build" / "types"
    shutil.rmtree(copy, ignore_errors=True)
    for package in ("cli", "model", "tokenizer"):
        compiled = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / package, copy / "tfm" / package, ignore=compiled)
    run("-m", "mypy", MYPYPATH=str(copy))


def install(requirement: str, stamp: str) -> None:
    """Install into .venv, unless that was done since pyproject.toml last changed."""
    done = VENV / stamp
    if done.exists() and done.stat().st_mtime >= (ROOT / "pyproject.toml").stat().st_mtime:
        return
    print("Installing. torch is large, so the first time takes a few minutes.", flush=True)
    if not shutil.which("pip", path=PYTHON.parent):  # a failed attempt leaves a Python without pip
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    run("-m", "pip", "install", "--quiet", TORCH, "--editable", requirement)
    done.touch()


def run(*arguments: str, **environment: str) -> None:
    """Run the Python of .venv in the checkout, and stop if it fails."""
    if code := subprocess.call([PYTHON, *arguments], cwd=ROOT, env=os.environ | environment):
        sys.exit(code)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            "tfm needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12\n"
            "On Windows: py -3.12 .ci/tasks.py demo"
        )
    tasks = {task.__name__: task for task in (demo, quick, test, types, develop)}
    parser = argparse.ArgumentParser(description="Install tfm into .venv, then run a task.")
    parser.add_argument("task", choices=tasks)
    try:
        tasks[parser.parse_args().task]()
    except KeyboardInterrupt:
        sys.exit(130)
