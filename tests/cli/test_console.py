"""Notices on a terminal."""

import io

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tfm.cli.console import note, report_error


def test_a_notice_is_printed_above_a_live_display():
    terminal = Console(file=io.StringIO(), force_terminal=True, width=20)
    with Live("Reading…", console=terminal, auto_refresh=False):
        note("A notice that is wider than the terminal")
    assert "A notice that is \nwider than the \nterminal\nReading…" in terminal.file.getvalue()


def test_a_long_error_breaks_between_words_and_keeps_paths_and_commands_whole(monkeypatch, capsys):
    path, command = "/some/long-folder/with/a/file-name.txt", 'tfm train "a b.txt" -o run --force'
    message = f"The well-known file {path} could not be replaced at this time. Run: {command}"
    report_error(message)
    assert capsys.readouterr().err == f"Error: {message}\n"  # one line in a pipe, for grep

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "24")
    report_error(message)
    lines = Text.from_ansi(capsys.readouterr().err).plain.splitlines()
    assert " ".join(lines) == f"Error: {message}"
    assert [line for line in lines if len(line) > 24] == [path, command]
