"""Programs written for the last release keep working. test_run_format.py opens stored runs."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from tfm.cli.app import build_app

FIXTURES = Path(__file__).parent / "fixtures"
# Recorded from release 2: each command's flags, and the JSON keys that some command lines printed.
RECORDED = json.loads((FIXTURES / "released" / "commands.json").read_text(encoding="utf-8"))


def key_paths(value, path=""):
    """Such as "blanks[][].word". A key that names a head becomes "L.H"."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path + "[]")}
    if not isinstance(value, dict):
        return set()
    inner = {
        f"{path}.{re.sub(r'^[0-9.]+$', 'L.H', key)}".lstrip("."): v for key, v in value.items()
    }
    return {found for name, item in inner.items() for found in (name, *key_paths(item, name))}


def test_a_script_written_against_its_docs_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(FIXTURES / "released" / "program.py"))
    assert capsys.readouterr().out.endswith("All of it ran.\n")


@pytest.mark.parametrize("name", RECORDED["flags"])
def test_a_command_keeps_its_flags(name):
    parameters = typer.main.get_command(build_app(name)).commands[name].params
    flags = {
        flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    assert set(RECORDED["flags"][name].split()) <= flags


@pytest.mark.parametrize("line", RECORDED["keys"])
def test_json_keeps_its_keys(tfm, monkeypatch, line):
    monkeypatch.chdir(FIXTURES / "run-v1")
    done = tfm(*shlex.split(line), "--json", stdin="The dog\tDer Hund\n")
    assert done.code == 0, done.err
    assert set(RECORDED["keys"][line].split()) <= key_paths(json.loads(done.out.splitlines()[0]))
