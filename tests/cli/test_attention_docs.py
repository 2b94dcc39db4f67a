"""The guide's pictures belong to the commands that stand above them."""

import re
from pathlib import Path
from xml.etree import ElementTree

from docs.pictures import PICTURES

DOCS = Path(__file__).parents[2] / "docs"


def test_each_picture_was_drawn_by_its_command():
    for name, picture in PICTURES.items():
        title = ElementTree.parse(DOCS / "images" / f"{name}.svg").find("{*}title")
        assert title.text == picture.command


def test_each_picture_in_the_guide_follows_its_command():
    found = re.findall(
        r"^(tfm .*)$|\(images/([\w-]+)\.svg\)", (DOCS / "guide.md").read_text("utf-8"), re.M
    )
    assert len(found) > 10
    command = None
    for typed, name in found:
        command = typed or command
        assert not name or PICTURES[name].command == command
