"""Files written with -o, read back by other programs."""

import csv
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support.browser import chromium
from tests.support.explaining import SENTENCE, VIEWS, explain, explain_json, make_runs
from tfm.cli.output import files
from tfm.cli.output.flags import FORMATS

LONG = " the dog bites" * 50


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return make_runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture
def run(runs):
    return runs["decoder"]


def test_json_csv_and_npz_hold_the_same_unpooled_values(tfm, run, tmp_path):
    for suffix in (".json", ".csv", ".npz"):
        assert explain(tfm, run, LONG, "--head", "1.2", "-o", tmp_path / f"map{suffix}") == ""
    data = json.loads((tmp_path / "map.json").read_text())
    assert data == explain_json(tfm, run, LONG, "--head", "1.2")
    weights = np.array(data["heads"]["1.2"], dtype=np.float32)
    assert weights.shape == (150, 150)
    with np.load(tmp_path / "map.npz", allow_pickle=False) as arrays:
        np.testing.assert_array_equal(arrays["1.2"], weights)
        assert (arrays["version"], arrays["1.2/columns"].tolist()) == (1, data["keys"])
    with (tmp_path / "map.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 150 * 151 // 2  # masked cells have no row
    assert rows[0]["matrix"] == "head 1.2"
    assert all(np.float32(r["value"]) == weights[int(r["row"]), int(r["column"])] for r in rows)


def test_an_svg_map_is_not_pooled(tfm, run, tmp_path):
    explain(tfm, run, LONG, "--head", "1.2", "-o", tmp_path / "map.svg")
    words = " ".join(ElementTree.parse(tmp_path / "map.svg").getroot().itertext())
    assert "pooled" not in words
    assert words.count("dog") >= 100  # a row and a column for each


@pytest.mark.parametrize("view", VIEWS)
def test_every_view_can_be_written_in_every_format(tfm, runs, tmp_path, view):
    arguments = runs["encoder-decoder"], SENTENCE, "--target", "The man", "--view", view
    for suffix in FORMATS:
        explain(tfm, *arguments, "-o", tmp_path / f"view{suffix}")
    assert json.loads((tmp_path / "view.json").read_text())["view"] == view
    assert ElementTree.parse(tmp_path / "view.svg").getroot().tag.endswith("svg")
    with (tmp_path / "view.csv").open(newline="", encoding="utf-8") as file:
        names = {row["matrix"].removeprefix("head ") for row in csv.DictReader(file)}
    with np.load(tmp_path / "view.npz") as arrays:
        assert names == {name for name in arrays if "/" not in name} - {"version"} != set()
    page = (tmp_path / "view.html").read_text(encoding="utf-8")
    assert set(re.findall(r"https?://[^\"]*", page)) == {"http://www.w3.org/2000/svg"}


def test_an_existing_file_is_replaced_only_with_force(tfm, run, tmp_path):
    path = tmp_path / "map.json"
    path.write_text("mine")
    refused = tfm("explain-attention", run, "-o", path)
    assert (refused.code, path.read_text()) == (1, "mine")
    assert "--force" in refused.err
    explain(tfm, run, "-o", path, "--force")
    assert "heads" in json.loads(path.read_text())


def test_a_page_too_large_to_open_is_refused(tfm, run, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_DRAWN_VALUES", 100)
    refused = tfm("explain-attention", run, "-o", tmp_path / "all.html")
    assert refused.code == 1 and ".npz" in refused.err
    assert not list(tmp_path.iterdir())


def test_the_page_works_in_a_real_browser_without_a_network(tfm, run, tmp_path):
    text = "The dog bites </script><script>window.ran=1</script><img src=//x.invalid/y>"
    page, data = tmp_path / "page.html", explain_json(tfm, run, text)
    explain(tfm, run, text, "--view", "map", "-o", page)
    with chromium(tmp_path / "profile") as browser:

        def centre(element):
            box = browser.evaluate(f"{element}.getBoundingClientRect().toJSON()")
            return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

        def hover(row, column):
            box = browser.evaluate("byId('map').getBoundingClientRect().toJSON()")
            cell, margin = browser.evaluate("[cell, margin]")
            x, y = (margin + (index + 0.5) * cell for index in (column, row))
            browser.mouse("mouseMoved", box["x"] + x, box["y"] + y)
            return browser.evaluate("byId('tip').hidden ? '' : byId('tip').textContent")

        browser.open(page)
        link, weight = hover(2, 1).split(": ")
        assert link == "bites (2) → dog (1)"
        assert float(weight) == pytest.approx(data["heads"]["0.0"][2][1], rel=1e-3)
        assert hover(1, 2).endswith("masked")
        for kind in ("mousePressed", "mouseReleased"):
            where = centre("byId('thumbnails').children[6]")
            browser.mouse(kind, *where, button="left", clickCount=1)
        assert browser.evaluate("byId('name').textContent") == "Head 1.2"
        weight = hover(2, 1).split(": ")[1]
        assert float(weight) == pytest.approx(data["heads"]["1.2"][2][1], rel=1e-3)
        assert text in browser.evaluate("document.title")
        assert browser.evaluate("window.ran") is None
        assert not browser.heard("Runtime.exceptionThrown")
        requested = [
            event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")
        ]
        assert requested == [page.as_uri()]


def test_a_sentences_map_fits_the_room_that_the_page_has(tfm, run, tmp_path):
    page = tmp_path / "page.html"
    explain(tfm, run, "The dog bites the man, and the man bites the dog.", "-o", page)
    with chromium(tmp_path / "profile") as browser:
        browser.open(page)
        browser.evaluate("byId('frame').style.width = '480px'; dispatchEvent(new Event('resize'))")
        assert browser.evaluate("byId('map').clientWidth") <= 480
