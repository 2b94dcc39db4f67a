"""The words view, against Captum on transformers' models and through the command line."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from rich.cells import cell_len

from tests.support.checkpoints import refusal, tiny_checkpoint
from tests.support.explaining import prose
from tests.support.models import tiny_model, tiny_run
from tests.support.pretrained import GPT2, load_reference, pretrained_model
from tfm.cli.explorer.cursor import cursor_at
from tfm.cli.views.prediction import words as drawing
from tfm.cli.views.screen import Screen
from tfm.model import api
from tfm.model.inspection.prediction import words

TEXT = "The dog bites the mowers and the"
LABELS = {"output_head": "classifier", "labels": ("good", "bad", "odd")}
CLASSIFIER = {"head": "ForSequenceClassification", "num_labels": 3}


def explain(model, text=TEXT, **settings):
    return api.explain_prediction(model, text, view="words", **settings)


def twins(folder, family, **settings):
    tiny_checkpoint(folder, family, pad_token_id=0, **settings)
    return api.load(folder, "cpu"), load_reference(folder)


def assert_equals_captum(found, reference, score, extra=()):
    """`score` takes transformers' logits. The `extra` ids follow the text, and do not move."""
    captum = pytest.importorskip("captum.attr")
    prompt, table = found.case.prompt, reference.get_input_embeddings().weight.detach()
    real = table[[*prompt.text.ids, *extra]]
    baseline, spans = real.clone(), [word["positions"] for word in found.data["words"]]
    uses_a_token = reference.config.model_type in ("t5", "llama")
    baseline[np.concatenate(spans)] = table[0] if uses_a_token else table.mean(dim=0)

    def run(embeddings):
        others = {}
        if prompt.target is not None:
            others["decoder_input_ids"] = torch.tensor([prompt.target.ids] * len(embeddings))
        return score(reference(inputs_embeds=embeddings, **others).logits)

    by_token = captum.IntegratedGradients(run).attribute(real[None], baseline[None], n_steps=300)
    expected = np.array([float(by_token[0, span].sum()) for span in spans])
    effects = [word["effect"] for word in found.data["words"]]
    np.testing.assert_allclose(effects, expected, atol=0.03 * np.abs(expected).max())
    with torch.no_grad():
        high, low = run(torch.stack([real, baseline])).tolist()
    assert found.data["logit_difference"] == pytest.approx(high, abs=1e-3)
    assert found.data["baseline_logit_difference"] == pytest.approx(low, abs=1e-3)
    assert sum(effects) == pytest.approx(high - low, rel=0.02)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_a_token_equals_captum(tmp_path, family):
    model, reference = twins(tmp_path, family)
    text = TEXT + " [MASK] bites" if family == "bert" else TEXT
    found = explain(model, text, answer="man", versus="dog")
    place, answer, versus = found.case.prompt.place, found.answer.id, found.versus.id
    assert_equals_captum(found, reference, lambda x: x[:, place, answer] - x[:, place, versus])
    assert [x["word"] for x in found.data["words"]] == text.replace("[MASK]", "").split()
    assert len(found.data["words"][4]["positions"]) > 1


def test_a_label_equals_captum(tmp_path):
    model, reference = twins(tmp_path, "distilbert", **CLASSIFIER)
    found = explain(model)
    assert_equals_captum(found, reference, lambda x: x[:, found.answer.id] - x.mean(dim=1))


def test_an_answer_of_two_tokens_equals_captum(tmp_path):
    model, reference = twins(tmp_path, "gpt2")
    found = explain(model, answer=" man bites", versus="dog")
    (first, second), versus = found.answer.ids, found.versus.id

    def score(logits):
        return (
            logits[:, -2, first] - logits[:, -2, versus] + logits[:, -1].log_softmax(1)[:, second]
        )

    assert_equals_captum(found, reference, score, extra=[first])


def test_steps_go_where_the_score_leaps():
    def line(places):
        height = np.tanh(300 * (places - 0.31))
        return 3 * height + places, np.c_[900 * (1 - height**2), np.ones_like(places)]

    effects, baseline, steps = words.integrate(line)
    assert effects == pytest.approx([6, 1], rel=0.02) and baseline == pytest.approx(-3)
    assert steps < 60  # even steps would need several hundred


def test_a_sum_that_never_settles_is_reported(monkeypatch):
    monkeypatch.setattr(words, "MOST_STEPS", 9)
    monkeypatch.setattr(words, "_allowed_error", lambda change: 0)
    notices = []
    explain(tiny_model(), notify=notices.append)
    assert "do not add up" in notices[0]


@pytest.mark.parametrize(
    ("settings", "text", "asked"),
    [
        ({}, TEXT, {"answer": " man bites"}),
        ({"mixer": "lstm"}, TEXT, {}),
        ({"architecture": "encoder"}, "The dog [MASK] the man and", {"answer": " man bites"}),
        ({"architecture": "encoder", "pooling": "mean", **LABELS}, TEXT, {}),
        ({"architecture": "encoder-decoder"}, TEXT, {"target": "A man"}),
    ],
)
def test_removing_words_equals_typing_the_text_without_them(settings, text, asked):
    model = tiny_model(**settings)
    found = explain(model, text, **asked)
    (effects,), ids = found.result.texts, found.case.prompt.text.ids
    assert effects.adds_up and effects.without_top
    assert effects.without_top[0].words == [max(effects.words, key=lambda word: word.effect)]
    for removal in filter(None, [*effects.without_top, effects.without_weakest]):
        gone = [i for word in removal.words for i in word.positions]
        kept = [id for i, id in enumerate(ids) if i not in gone + found.case.prompt.text.markers]
        shorter = b"".join(model.tokenizer.pieces(kept)).decode()
        if 0 in gone and "target" in asked:  # a typed source loses the space that it starts with
            continue
        again = api.explain_prediction(
            model, shorter, view="next", **asked | {"answer": found.answer.token}
        )
        probability, score = again.answer.probability, again.logit_difference
        if again.answer.ids != found.answer.ids:  # "a" was read as " a", which is now likelier
            logits, id = again.case.logits, found.answer.id
            probability, score = float(logits.softmax(0)[id]), float(logits[id] - logits.mean())
        assert removal.probability == pytest.approx(probability, rel=1e-3)
        assert removal.score == pytest.approx(score, abs=1e-3)


def test_deciding_words_are_the_views_strongest():
    model = tiny_model(architecture="encoder", pooling="mean", **LABELS)
    ranked = sorted(explain(model).data["words"], key=lambda word: -word["effect"])
    with torch.inference_mode():
        deciding = words.deciding_words(model, TEXT, count=2)
    assert [x.word for x in deciding] == [x["word"] for x in ranked[:2]]
    assert words.deciding_words(model, " ") == []


def test_a_word_of_next_to_no_effect_does_not_decide(monkeypatch):
    effects = {"how": 5.25, "many": 0.06, "live": 0.35, "in": -0.5}
    found = [words.Word(word, effect, [0]) for word, effect in effects.items()]
    monkeypatch.setattr(words, "integrated_gradients", lambda *_: (found, 0, 9))
    deciding = words.deciding_words(tiny_model(architecture="encoder", **LABELS), TEXT)
    assert [x.word for x in deciding] == ["how", "live"]


def test_the_check_over_a_file_compares_the_same_prompts():
    rows = [{"text": text} for text in (TEXT, "A dog", "the mowers", "old man")]
    found = explain(tiny_model(), None, input=rows).result
    long, *short = found.texts
    assert long.without_weakest and any(text.without_top for text in short)
    short = [dataclasses.replace(text, without_weakest=None) for text in short]
    together = drawing.slides(dataclasses.replace(found, texts=[long, *short]), Screen(80))[1]
    assert "1 prompt " in together.detail and "±" not in "".join(x.plain for x in together.lines)


def test_the_headline_says_which_of_two_equal_words_it_means():
    found = explain(tiny_model()).result
    (text,) = found.texts
    last = [dataclasses.replace(x, effect=float(x is text.words[-1])) for x in text.words]
    made = dataclasses.replace(found, texts=[dataclasses.replace(text, words=last)])
    assert 'Occurrence 2 of "the"' in drawing.slides(made, Screen(80))[0].title


def test_a_file_gives_means_that_add_up_and_their_spread(tfm, tmp_path):
    run, file, texts = tiny_run(tmp_path / "run"), tmp_path / "a.csv", [TEXT, "A dog is", "grass"]
    file.write_text("text,answer\n" + "".join(f"{text},man\n" for text in texts))
    arguments = "explain-prediction", run, "--input", file, "--view", "words"
    data = json.loads(tfm(*arguments, "--json").out)
    alone = [explain(tiny_model(), text, answer="man").data["words"] for text in texts]
    dog = [sum(x["effect"] for x in each if x["word"] == "dog") for each in alone]
    at = [x["word"] for x in data["words"]].index("dog")
    assert data["words"][at] == {"word": "dog", "effect": pytest.approx(np.mean(dog)), "prompts": 2}
    assert data["spread"]["words"][at] == pytest.approx(np.std(dog, ddof=1))
    change = data["logit_difference"] - data["baseline_logit_difference"]
    assert sum(x["effect"] for x in data["words"]) == pytest.approx(change, rel=0.02)
    assert "mean of 3 prompts" in tfm(*arguments).out


@pytest.mark.parametrize("columns", [40, 80])
def test_the_terminal_names_the_top_word_and_the_baseline(tfm, tmp_path, columns):
    arguments = "explain-prediction", tiny_run(tmp_path / "run"), TEXT, "--view", "words"
    drawn = tfm(*arguments, columns=columns).out
    top = max(json.loads(tfm(*arguments, "--json").out)["words"], key=lambda x: x["effect"])
    assert f'"{top["word"]}" speaks most' in prose(drawn) and "The baseline has" in prose(drawn)
    assert max(map(cell_len, drawn.splitlines())) <= columns


def test_slides_a_notebook_and_the_explorer(tmp_path):
    found = explain(tiny_model())
    for suffix in ("svg", "html", "csv"):
        assert "mowers" in found.save(tmp_path / f"words.{suffix}")[0].read_text(encoding="utf-8")
    assert "speaks most" in found._repr_mimebundle_()["image/svg+xml"]
    cursor = cursor_at(found)
    cursor.move_answer(1)
    assert cursor.explanation().data["words"] != found.data["words"]


def test_a_text_without_words_is_refused(tfm, tmp_path):
    run = tiny_run(tmp_path / "run", architecture="encoder")
    assert "only blanks" in refusal(tfm("explain-prediction", run, "[MASK]", "--view", "words"), 2)


@pytest.mark.slow
@pytest.mark.pretrained
def test_gpt2_finds_paris_in_eiffel():
    data = explain(pretrained_model(GPT2), "The Eiffel Tower is in the city of").to_dict()
    assert max(data["words"], key=lambda word: word["effect"])["word"] == "Eiffel"
    assert data["without_top"][0]["answer_probability"] < data["answer"]["probability"] / 3


def test_only_a_classifier_has_deciding_words():
    with pytest.raises(api.UsageError, match="--view words"):
        words.deciding_words(tiny_model(), TEXT)
