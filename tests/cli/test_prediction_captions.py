"""No sentence or bar of a prediction's views says more than its numbers."""

import dataclasses

import numpy as np
import pytest

from tests.support.models import tiny_model
from tfm.cli.views.prediction import attribution, next_token, patching
from tfm.cli.views.prediction.parts import for_and_against
from tfm.cli.views.screen import Screen
from tfm.model import api
from tfm.model.inspection.prediction.averages import Averages

TEXTS = "The dog bites the man and the", "The dog bites the dog and the"
SCREEN = Screen(100, None)


def blocks(lines):
    return max(line.plain.count("█") for line in lines)


@pytest.fixture(scope="module")
def both_ways():
    """The same pair patched in each direction, the right one first, with any notices."""
    found = []
    for text, compare in (TEXTS, TEXTS[::-1]):
        asked, notices = {"compare": compare, "answer": "man", "versus": "dog"}, []
        found.append(
            (api.explain_prediction(tiny_model(), text, notify=notices.append, **asked), notices)
        )
    return sorted(found, key=lambda x: -x[0].logit_difference)


def test_a_comparison_that_favours_the_answer_is_pointed_out(both_ways):
    (right, silence), (wrong, notices) = both_ways
    assert not silence and "higher on the comparison" in notices[0]
    titles = [patching.slides(x.result, SCREEN)[0].title for x in (right, wrong)]
    assert "comparison favours" in titles[1] and "comparison favours" not in titles[0]


def test_a_head_is_listed_for_the_answer_only_if_patching_it_raises_the_answer(both_ways):
    for found, _ in both_ways:
        head = max(found.patching.heads, key=lambda x: abs(found.patching.heads[x]))
        (layer, number), model = map(int, head.split(".")), found.given.model
        point = f"decoder.{layer}.attention.mixed"
        source = api.run_with_hooks(model, found.given.text, record=point).activations[point]

        def patch(mixed, source=source, number=number):
            mixed[:, number] = source[:, number]

        logits = api.run_with_hooks(model, found.settings.compare, {point: patch}).logits[-1]
        rise = logits[found.answer.id] - logits[found.versus.id] - found.patching.compare_score
        assert np.sign(float(rise)) == np.sign(found.patching.heads[head]) != 0


@pytest.mark.parametrize(("share", "moved"), [(0.27, False), (0.8, True)])
def test_the_difference_has_moved_only_if_most_of_it_has(both_ways, share, moved):
    result = both_ways[0][0].result
    residual = np.zeros_like(result.residual)
    residual[0, 4], residual[1, -1] = 1, share
    title = patching.slides(dataclasses.replace(result, residual=residual), SCREEN)[-1].title
    assert ("has moved" in title) == moved and ("27%" in title) != moved


def test_a_small_part_of_the_whole_gets_a_small_bar():
    def bars(value):
        return blocks(for_and_against(Averages({"0.1": value}, {}), 9.06, 4, SCREEN))

    assert (bars(-0.05), bars(4.53), bars(9.06)) == (0, 12, 24)


def test_an_unlikely_favourite_gets_a_short_bar():
    case = api.explain_prediction(tiny_model(), TEXTS[0], view="next").case
    drawn = blocks(next_token.distribution([case], 5, 40, SCREEN).lines)
    assert drawn == int(40 * case.answer.probability + 1 / 16) < 40


def test_a_word_or_head_that_costs_next_to_nothing_is_not_named():
    labels = {"output_head": "classifier", "labels": ("man", "dog"), "norm_position": "post"}
    found = api.explain_prediction(tiny_model(architecture="encoder", **labels), TEXTS[0])
    words, heads, whole = found.result.labels, found.result.effects, found.logit_difference
    for share, is_named in ((0.01, False), (0.5, True)):
        masked = dataclasses.replace(words, word_effects=words.word_effects * 0 + share * whole)
        off = dataclasses.replace(heads, parts=Averages({"0.1": share * whole}, {}))
        slides = (
            next_token.masked_words(masked, SCREEN)[0],
            attribution.strongest_parts(off, 4, SCREEN),
        )
        assert ["costs" in slide.title for slide in slides] == [is_named] * 2
