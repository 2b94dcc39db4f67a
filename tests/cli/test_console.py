"""Notices on a terminal."""

import io

from rich.console import Console
from rich.live import Live

from tfm.cli.console import note


def test_a_notice_is_printed_above_a_live_display():
    terminal = Console(file=io.StringIO(), force_terminal=True, width=20)
    with Live("Reading…", console=terminal, auto_refresh=False):
        note("A notice that is wider than the terminal")
    assert "A notice that is \nwider than the \nterminal\nReading…" in terminal.file.getvalue()
