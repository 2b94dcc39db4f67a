"""Labels stand over their own columns, and captions say what the map shows."""

import json
import re

import numpy as np
import pytest

from tests.support.browser import chromium
from tests.support.explaining import SENTENCE, explain, explain_json, make_runs, prose
from tests.support.models import tiny_model
from tfm.cli.views.explanation import explain as explain_view
from tfm.cli.views.explanation import report
from tfm.cli.views.heatmap import Matrix, heat_map
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import Screen
from tfm.model.inspection.attention.record import raw_weights
from tfm.model.inspection.heads import Head
from tfm.model.inspection.settings import AttentionSettings
from tfm.model.inspection.view import ViewInput

WORDS = [
    f"{letter}{letter.lower() * (i % 7)}" for i, letter in enumerate("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
]
SIX = "The dog bites the man and"
# GPT-2's head 4.3 on "The cat sat on the mat". Its mean on the token before is 42%.
ON_THE_SECOND = [
    [1, 0, 0, 0, 0, 0],
    [0.91, 0.09, 0, 0, 0, 0],
    [0.03, 0.96, 0.01, 0, 0, 0],
    [0.05, 0.89, 0.05, 0.01, 0, 0],
    [0.19, 0.57, 0.19, 0.04, 0.01, 0],
    [0.40, 0.30, 0.12, 0.07, 0.09, 0.02],
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return make_runs(tmp_path_factory.mktemp("runs"))


def drawn_lines(weights, screen=None, text=SIX, **flags):
    """The view of a model whose heads have been given these weights."""
    model = tiny_model()
    given = ViewInput(model, text)
    raw_weights(given, "decoder").weights.update({h: np.array(x) for h, x in weights.items()})
    return report(explain_view(given, AttentionSettings(**flags))).draw(screen or Screen(80, None))


def drawn(*arguments, **flags):
    return "\n".join(line.plain for line in drawn_lines(*arguments, **flags))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("count", [4, 9, 16, 26])
@pytest.mark.parametrize("width", [40, 80, 200])
def test_each_column_label_stands_over_its_own_cells(causal, count, width):
    names, allowed = WORDS[:count], np.tri(count, dtype=bool) if causal else None
    for column in (0, count // 2, count - 1):
        values = np.zeros((count, count))
        values[-1, column] = 0.99
        matrix = Matrix("m", values, ["-"] * count, names, allowed)
        *above, last = (x.plain for x in heat_map(matrix, Scale(), Screen(width, None), []).lines)
        cell = re.search("99|█+", last)
        (label,) = [
            m
            for x in above
            if (m := re.search(f"↓?{names[column][0]}[{names[column][0].lower()}…]*", x))
        ] or [None]
        if label is None:  # the last column may leave room for its arrow only
            assert above[-1].index("↓") in range(cell.start() - 1, cell.end())
        elif label[0].startswith("↓"):
            assert label.start() in range(cell.start() - 1, cell.end())
        else:
            assert label.end() == cell.end()


def test_a_column_is_not_called_the_token_before():
    shown = drawn({Head(0, 0): ON_THE_SECOND}, head=["0.0"])
    assert "Head 0.0 looks at 'dog'  in 3 of 4 rows, mean 68%" in shown


@pytest.mark.parametrize("width", [2, 4])
def test_the_cell_that_a_caption_speaks_of_is_marked(width):
    weights = np.tri(6) / np.arange(1, 7)[:, None]
    weights[2], weights[5] = [0.02, 0.95, 0.03, 0, 0, 0], [0.1, 0.1, 0.6, 0.1, 0.05, 0.05]
    lines = drawn_lines({Head(0, 0): weights}, Screen(15 + 6 * width), head=["0.0"])
    assert "links 'and' to 'bites'" in prose("\n".join(line.plain for line in lines))
    underlined = [
        (line.plain.split()[0], line.plain[span.start : span.end].strip())
        for line in lines
        for span in line.spans
        if getattr(span.style, "underline", False)
    ]
    assert underlined == [("and", "60")]


def test_a_links_caption_owns_up_to_a_column_on_punctuation():
    weights = np.zeros((7, 7))
    weights[[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 2, 2, 2, 1]] = 1
    shown = prose(drawn({Head(0, 0): weights}, text="The dog, the man and bites", head=["0.0"]))
    assert "links 'bites' to 'dog' with a weight of 100%; most rows look at ','" in shown


def test_a_caption_speaks_of_the_window_that_is_drawn():
    weights = np.eye(6)
    weights[:4] = np.eye(6, k=-1)[:4]
    weights[0, 0] = 1
    assert "looks at the token before" in drawn({Head(0, 0): weights}, head=["0.0"])
    assert "looks at itself  in 2 of 2" in drawn({Head(0, 0): weights}, head=["0.0"], window="4:6")


def test_a_caption_owns_up_to_a_sink_that_has_more():
    weights = 0.4 * np.eye(6, k=-1)
    weights[:, 0] = 1 - weights[:, 1:].sum(axis=1)
    shown = prose(drawn({Head(0, 0): weights}, head=["0.0"]))
    assert "the token before in 4 of 4 rows (sinks aside), mean 40%" in shown


@pytest.mark.parametrize("screen", [Screen(80, None, 24), Screen(200, None, 50)])
@pytest.mark.parametrize("flags", [{}, {"layer": 1}])
def test_the_head_that_shows_something_comes_first_with_its_words(screen, flags):
    previous = np.eye(6, k=-1)
    previous[0, 0] = 1
    lines = drawn({Head(1, 3): previous}, screen, **flags).splitlines()
    first = next(i for i, line in enumerate(lines) if line.startswith("Head "))
    assert first <= 3 and lines[first].startswith("Head 1.3 looks at the token before")
    assert {"dog", "bites"} <= set(re.findall("[a-z]+", " ".join(lines[first + 1 : first + 6])))


def test_a_long_map_gets_a_close_up_of_its_finding():
    model = tiny_model(context=64)
    text = "The" + " dog" * 29 + " bites the man and"
    given = ViewInput(model, text)
    weights = raw_weights(given, "decoder").weights
    count = len(weights[0, 0])
    weights[0, 0] = np.tri(count) / np.arange(1, count + 1)[:, None]
    weights[0, 0][-1] = np.eye(count)[-4]
    view = report(explain_view(given, AttentionSettings(head=["0.0"])))
    whole, near = view.deck(Screen(88, None, slide=True))
    assert whole.title == near.title == "Head 0.0 links 'and' to 'bites'"
    assert f"tokens {count - 18} to {count - 1} of {count}" in near.detail
    assert len(whole.lines) - len(near.lines) == count - 18


def test_an_overview_without_findings_still_has_a_labelled_map():
    even = np.tri(6) / np.arange(1, 7)[:, None]
    shown = drawn({Head(layer, head): even for layer in range(2) for head in range(4)})
    assert "No head shows a clear pattern" in shown and "\nbites " in shown


def test_a_layers_thumbnails_grow_with_the_screen():
    def tall(width):
        shown = drawn({}, Screen(width, None), SENTENCE, view="map")
        return len(shown.splitlines())

    assert tall(200) > 1.5 * tall(80)


@pytest.mark.parametrize("architecture", ["decoder", "encoder", "encoder-decoder"])
def test_an_ablations_headline_has_the_answer_before_and_after(tfm, runs, architecture):
    arguments = runs[architecture], "The dog bites [MASK]", "--ablate", "0.1,1.2"
    if architecture == "encoder-decoder":
        arguments += ("--target", "The man")
    result = explain_json(tfm, *arguments)["ablation"]
    found = re.search(
        r"With 0.1 1.2 off, '.+' goes from (\S+)% to (\S+)%", explain(tfm, *arguments)
    )
    for shown, outcome in zip(found.groups(), ("intact", "ablated"), strict=True):
        assert float(shown) == pytest.approx(100 * result[outcome]["answer_probability"], rel=0.06)
    if architecture != "encoder-decoder":
        assert result["intact"]["top"][0] == [
            result["answer"],
            result["intact"]["answer_probability"],
        ]


def test_a_page_opens_on_the_word_that_was_asked_for_or_on_a_telling_one(tfm, runs, tmp_path):
    text, page = "The dog bites the man.", tmp_path / "page.html"
    with chromium(tmp_path / "profile") as browser:

        def opens_on(*flags):
            explain(tfm, runs["encoder"], text, *flags, "-o", page, "--force")
            browser.open(page)
            assert not browser.heard("Runtime.exceptionThrown")
            return browser.evaluate("[byId('name').textContent, byId('row').textContent]")

        assert opens_on("--token", "bites", "--head", "1.2") == ["Head 1.2", "Row 2: bites"]
        assert opens_on("--view", "steps", "--token", "dog") == ["weights", "Row 1: dog"]
        followed = explain_json(tfm, runs["encoder"], text, "--view", "steps")["followed"]
        assert opens_on("--view", "steps")[1] == f"Row {followed}: {text[:-1].split()[followed]}"

        showing = "[...byId('slides').children].filter((x) => x.getBoundingClientRect().width)"
        titles = f"{showing}.map((x) => x.querySelector('title').textContent)"
        assert browser.evaluate(titles) == ["1. Tokens"]
        for _ in range(2):
            browser.call("Input.dispatchKeyEvent", type="keyDown", key=".")
        assert browser.evaluate(titles) == ["3. Q, K and V"]
        data = json.loads(browser.evaluate("byId('data').textContent"))
        assert browser.evaluate("byId('thumbnails').children.length") == len(data["matrices"])
