"""What a checkout holds, and what setuptools makes of it."""

import ast
import re
import subprocess
from pathlib import Path

import pytest
from setuptools import Distribution

ROOT = Path(__file__).parent.parent
PACKAGES = ("cli", "model", "tokenizer")


def test_setuptools_finds_every_package(monkeypatch):
    monkeypatch.chdir(ROOT)
    distribution = Distribution()
    distribution.parse_config_files()
    distribution.set_defaults()
    folders = {path.parent for name in PACKAGES for path in Path(name).rglob("*.py")}
    assert {".".join(("tfm", *folder.parts)) for folder in folders} <= set(distribution.packages)
    assert all(name.startswith("tfm.") for name in distribution.packages)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_checkout_needs_nothing_that_windows_lacks():
    listing = subprocess.check_output(["git", "ls-files", "--stage", "-z"], cwd=ROOT, text=True)
    files = dict(entry.split("\t")[::-1] for entry in listing.split("\0")[:-1])
    assert not [name for name, mode in files.items() if mode.startswith("120000")], "symlinks"
    assert not [name for name in files if set(name) & set('<>:"|?*\\')]
    assert len({name.lower() for name in files}) == len(files), "names that differ only in case"


def test_no_text_file_is_opened_in_the_systems_code_page():
    """Without `encoding`, Windows reads and writes in a code page such as cp1252."""
    for path in (path for name in PACKAGES for path in (ROOT / name).rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            source = ast.unparse(call) if isinstance(call, ast.Call) else ""
            if re.search(r"""\.(read_text\(\)|open\(('[rwax]\+?')?\))$""", source) or (
                source and getattr(call.func, "attr", "") == "write_text" and "utf-8" not in source
            ):
                assert "encoding=" in source, f"{path}:{call.lineno}"
