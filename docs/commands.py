"""Writes docs/commands.md from the same definitions as `--help`. A test fails if they differ."""

from collections import Counter
from pathlib import Path
from typing import Any

import typer

from tfm.cli.app import build_app
from tfm.cli.views.help import meaning, spelling

PAGE = Path(__file__).with_name("commands.md")
INTRODUCTION = """\
# Commands

<!-- Written by docs/commands.py. Change a command's help, then run: make docs -->

MODEL is a run folder, a Hugging Face folder or a hub name. `RUN@last` is a run's last checkpoint
instead of its best. Layers and heads count from 0, so `7.10` is layer 7, head 10.

Results go to stdout; progress and warnings go to stderr. `-` is stdin. Existing output is replaced
only with `--force`. The exit code is 0 for success, 2 for wrong usage, 1 for other failures and 130
for Ctrl-C. `tfm --version` prints the version, and `tfm --install-completion` sets up the shell.
"""


def reference() -> str:
    group: Any = typer.main.get_command(build_app())
    counts = Counter(_row(flag) for command in group.commands.values() for flag in command.params)
    shared = [row for row, count in counts.items() if count > 1]
    sections = [_section(name, command, shared) for name, command in group.commands.items()]
    return "\n".join([INTRODUCTION, *sections, "## Shared flags", *_table("Flag", shared), ""])


def _section(name: str, command: Any, shared: list[str]) -> str:
    """A flag that means the same in several commands is only named here."""
    examples = command.epilog.split("\n\n")[1:]
    lines = [f"## tfm {name}", "", command.help, "", "```sh", *examples, "```"]
    panels: dict[str, list[str]] = {}
    named = []
    for parameter in command.params:
        if _row(parameter) in shared:
            named.append(f"`{spelling(parameter).split()[0].rstrip(',')}`")
        else:
            panels.setdefault(parameter.rich_help_panel or "Arguments", []).append(_row(parameter))
    for panel, rows in panels.items():
        lines += _table(panel, rows)
    return "\n".join([*lines, "", f"[Shared](#shared-flags): {', '.join(named)}.", ""])


def _table(title: str, rows: list[str]) -> list[str]:
    return ["", f"| {title} | |", "| --- | --- |", *rows]


def _row(parameter: Any) -> str:
    return f"| `{_cell(spelling(parameter))}` | {_cell(meaning(parameter))} |"


def _cell(text: str) -> str:
    return text.replace("|", "\\|").replace("<", "&lt;")


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
