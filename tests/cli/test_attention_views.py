"""What holds for every view, at any width, on any text."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.explaining import ARCHITECTURES, SENTENCE, VIEWS, prose
from tests.support.models import tiny_model
from tfm.cli.views.explanation import explain as explain_view
from tfm.cli.views.explanation import report
from tfm.cli.views.heatmap import Matrix, heat_map, max_pool
from tfm.cli.views.ramps import DARK, LIGHT, Scale, brightness, colours
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Screen
from tfm.model.inspection.attention.record import raw_weights
from tfm.model.inspection.heads import Head, kinds_of
from tfm.model.inspection.settings import AttentionSettings, TextSettings
from tfm.model.inspection.view import ViewInput

FLAGS = [{"view": view} for view in VIEWS] + [
    {},
    {"head": ["0.1"]},
    {"head": ["0.0", "1.1", "1.3"], "words": True, "measure": "norm"},
    {"layer": 1, "window": "0:5"},
    {"token": "#0", "head": ["1.0"]},
    {"to": "#0"},
    {"token": "#0", "to": "#0"},
    {"simple": True},
    {"view": "heads", "head": ["1.1"]},
]
PIECES = [
    " the",
    " grass",
    "\n",
    "  ",
    " мир",
    "你好",
    "👩‍🔬",
    "\x1b[2J",
    "e\u0301",
    "[MASK]",
    "x" * 45,
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), min_size=1, max_size=12).map(
    "".join
)


@functools.cache
def model(architecture, **sizes):
    return tiny_model(architecture=architecture, context=150, **sizes)


def reading(model, text):
    target = text[::-1] if model.config.architecture == "encoder-decoder" else None
    given = ViewInput(model, text, TextSettings(target=target))
    raw_weights(given, kinds_of(model.config)[0])
    return given


def build(inputs, asked):
    return report(explain_view(inputs, asked))


def assert_fits(view, screen):
    for line in view.draw(screen):
        assert line.cell_len <= screen.width, line.plain
        assert visible(line.plain) == line.plain


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@settings(max_examples=8)
@given(text=TEXTS.filter(str.strip), width=st.integers(40, 140), colour=st.booleans())
@example(text=SENTENCE, width=40, colour=True)
@example(text=SENTENCE * 9, width=41, colour=False)
@example(text="a", width=40, colour=False)
def test_no_line_is_wider_than_the_terminal(architecture, text, width, colour):
    inputs, screen = reading(model(architecture), text), Screen(width, DARK if colour else None)
    kinds = kinds_of(inputs.model.config)
    for flags, kind in zip(FLAGS * len(kinds), itertools.cycle(kinds)):
        assert_fits(build(inputs, AttentionSettings(kind=kind, **flags)), screen)
    assert_fits(build(inputs, AttentionSettings(measure="rollout", kind=kinds[-1])), screen)
    assert_fits(build(inputs, AttentionSettings(ablate=["0.0", "1.1"])), screen)
    assert_fits(build(inputs, AttentionSettings(compare="The dog")), screen)


@pytest.mark.parametrize(("layers", "heads"), [(12, 12), (30, 9), (2, 40), (1, 1)])
def test_models_of_any_shape_fit_too(layers, heads):
    inputs = reading(model("decoder", layers=layers, heads=heads, width=2 * heads), SENTENCE)
    for view, width in itertools.product(("overview", "map", "heads"), (40, 57, 80)):
        assert_fits(build(inputs, AttentionSettings(view)), Screen(width))


@pytest.mark.parametrize(("palette", "direction"), [(DARK, 1), (LIGHT, -1)])
def test_brightness_moves_steadily_away_from_the_page(palette, direction):
    steps = np.diff([brightness(colour) for colour in [palette.page, *colours(palette.weights)]])
    assert (direction * steps > 0).all()


@pytest.mark.parametrize("palette", [DARK, None])
@pytest.mark.parametrize("columns", [5, 30, 100])
def test_a_masked_cell_differs_from_a_zero(palette, columns):
    def drawn(allowed):
        values = np.zeros((1, columns))
        matrix = Matrix("m", values, ["a"], ["a"] * columns, np.full(values.shape, allowed))
        return heat_map(matrix, Scale(), Screen(40, palette), range(columns)).lines

    assert drawn(True) != drawn(False)


def test_pooling_keeps_a_lone_strong_link():
    values = np.zeros((5, 5))
    values[0, 1], values[4, 4], values[:3, 3:] = 0.9, 0.2, np.nan
    np.testing.assert_array_equal(max_pool(values, 3, 3), [[0.9, np.nan], [0, 0.2]])


def test_a_sink_is_drawn_apart_at_its_true_value():
    inputs = reading(model("decoder"), "The dog bites man")
    weights = [[1, 0, 0, 0], [0.9, 0.1, 0, 0], [0.8, 0.15, 0.05, 0], [0.7, 0.2, 0.04, 0.06]]
    raw_weights(inputs, "decoder").weights[Head(0, 0)] = np.array(weights)
    lines = build(inputs, AttentionSettings(head=["0.0"])).draw(Screen(80, None))
    assert ["man", "20", "4", "6", "70"] in [line.plain.split() for line in lines]


@pytest.mark.parametrize("width", range(40, 52))
def test_signed_numbers_never_run_together(width):
    matrix = Matrix("m", np.full((12, 12), -0.12), ["a"] * 12, ["a"] * 12, signed=True)
    drawn = heat_map(matrix, Scale(signed=True), Screen(width, None), range(12))
    assert "-12-12" not in drawn.lines[-1].plain
    assert drawn.has_numbers == ("-12 -12" in drawn.lines[-1].plain)


@pytest.mark.parametrize("palette", [DARK, None])
def test_a_short_translation_of_a_long_source_keeps_every_row(palette):
    matrix = Matrix("m", np.full((5, 200), 0.005), list("abcde"), ["x"] * 200)
    drawn = heat_map(matrix, Scale(), Screen(80, palette), range(200))
    assert [line.plain[0] for line in drawn.lines[1:]] == list("abcde")
    assert (drawn.rows_in_line, drawn.columns_in_cell) == (1, 3)


@pytest.mark.parametrize(("width", "numbers"), [(40, False), (200, True)])
def test_a_maps_caption_speaks_of_numbers_only_if_it_has_them(width, numbers):
    inputs = reading(model("decoder"), SENTENCE)
    record = raw_weights(inputs, "decoder")
    record.weights[Head(0, 0)] = np.eye(len(record.rows))  # which has no sink
    lines = build(inputs, AttentionSettings(head=["0.0"])).draw(Screen(width, None))
    assert any("percentages" in line.plain for line in lines) == numbers


def test_the_overview_says_which_occurrence_a_link_joins():
    inputs = reading(model("decoder"), "The dog bites the man and the dog")
    record = raw_weights(inputs, "decoder")
    (query,), (key,) = record.rows.find("dog#2")[0], record.rows.find("bites")[0][-1:]
    record.weights[Head(0, 0)][query] = np.eye(len(record.rows))[key]
    lines = build(inputs, AttentionSettings()).draw(Screen(200, None))
    assert "Head 0.0 links 'dog#2' to 'bites' with a weight of 100%" in prose(
        " ".join(line.plain for line in lines)
    )


@pytest.mark.parametrize(("height", "whole"), [(24, False), (40, True)])
def test_the_overview_cuts_the_sentence_only_on_a_short_screen(height, whole):
    lines = build(reading(model("decoder"), SENTENCE), AttentionSettings()).draw(
        Screen(50, None, height)
    )
    assert any(line.plain.endswith("not start.") for line in lines) == whole


@pytest.mark.parametrize(
    ("settings", "said", "unsaid"),
    [
        ({"norm_position": "pre"}, "through 1 layer, and are normalised", "group"),
        ({"norm_position": "post", "kv_heads": 2}, "group of 2 heads", "are normalised"),
        ({"architecture": "encoder-decoder", "positions": "rotary"}, "self-attention", "next step"),
    ],
)
def test_the_lesson_tells_what_this_model_does_before_q_k_and_v(settings, said, unsaid):
    view = build(
        reading(tiny_model(**settings), "The dog"), AttentionSettings("steps", head=["1.2"])
    )
    lesson = " ".join(line.plain for line in view.draw(Screen(80, None)))
    assert said in lesson
    assert unsaid not in lesson
    assert "numbers 8 to 11" in lesson


@pytest.mark.parametrize(
    ("text", "equal"), [("man, the dog, the man", True), ("The dog and the man", False)]
)
def test_two_copies_are_said_to_start_equal_only_if_they_do(text, equal):
    view = build(reading(model("decoder"), text), AttentionSettings("embeddings", token="the"))
    drawn = " ".join(line.plain for line in view.draw(Screen(80, None)))
    assert ("They start equal" in drawn) == equal


@pytest.mark.parametrize(
    "flags", [{}, {"head": ["0.1"]}, {"view": "map"}, {"to": "#0"}, {"token": "#1", "to": "#0"}]
)
def test_every_view_says_when_its_weights_are_rescaled(flags):
    view = build(reading(model("decoder"), SENTENCE), AttentionSettings(measure="norm", **flags))
    assert any("Norm-weighted" in line.plain for line in view.draw(Screen(80, None)))
