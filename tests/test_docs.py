"""The docs against the product."""

import re
from pathlib import Path

import pytest
import typer

from docs.commands import PAGE, reference
from tfm.cli.app import COMMANDS, build_app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"


def test_the_reference_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run: python docs/commands.py"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_the_references_flags(tfm, command):
    shown = tfm(command, "--help-all" if command == "train" else "--help", columns=200).out
    section = PAGE.read_text(encoding="utf-8").split(f"## tfm {command}\n")[1].split("\n## ")[0]
    assert f"tfm {command}" in shown.partition("Examples:")[2]
    listed = set(re.findall(f"^  ({FLAG})", shown, re.MULTILINE)) - {"--help"}
    assert listed and listed <= set(re.findall(FLAG, section))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_use_real_flags(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    commands = typer.main.get_command(build_app()).commands
    for command, rest in re.findall(r"(?:^|`)tfm ([a-z-]+) ([^`\n|]*)", text, re.MULTILINE):
        if command in commands:
            known = [flag for p in commands[command].params for flag in p.opts + p.secondary_opts]
            assert set(re.findall(FLAG, rest)) <= {*known, "--help"}, rest
