"""Programs written for release 1 keep working. test_run_format.py opens its stored runs."""

import runpy
from pathlib import Path


def test_a_script_written_against_release_1s_docs_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parent / "fixtures" / "script-v1.py"))
    assert capsys.readouterr().out.endswith("All of it ran.\n")
