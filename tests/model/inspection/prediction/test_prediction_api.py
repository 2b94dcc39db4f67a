"""explain_prediction and run_with_hooks, as a program or a notebook uses them."""

import json
import random
from types import SimpleNamespace

import pytest
import torch

from tests.support.models import tiny_model
from tfm.model import api
from tfm.model.hooks import HookPoints
from tfm.model.inspection.prediction.case import read_case
from tfm.model.inspection.prediction.circuit import _prune, _split
from tfm.model.inspection.settings import TextSettings

TEXT, COMPARE = "The dog bites the man and the", "The dog bites the dog and the"
STARTS = ("", "It was tall. ", "A man is mowing. ", "The grass. ", "but ", "old ")
ROWS = [
    {"text": start + TEXT, "compare": start + COMPARE, "answer": "man", "versus": "dog"}
    for start in STARTS
]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"architecture": "encoder", "positions": "learned", "norm_position": "post"},
        {"architecture": "encoder-decoder", "positions": "relative"},
        {"parallel_blocks": True},
    ],
)
def test_hook_points_lists_just_what_the_pass_offers(settings, monkeypatch):
    model, offered, call = tiny_model(**settings), [], HookPoints.__call__

    def spy(self, name, value):
        offered.append(self.prefix + name)
        return call(self, name, value)

    monkeypatch.setattr(HookPoints, "__call__", spy)
    target = {"target": "man"} if model.config.architecture == "encoder-decoder" else {}
    recorded = api.run_with_hooks(model, TEXT, record="*", **target).activations
    assert offered == list(recorded) == api.hook_points(model)


def test_patching_by_hand_with_hooks_gives_the_views_number():
    model, point = tiny_model(), "decoder.1.attention.mixed"
    found = api.explain_prediction(model, TEXT, compare=COMPARE, answer="man", versus="dog")
    text = api.run_with_hooks(model, TEXT, record=point)

    def patch(mixed):
        mixed[:, 2] = text.activations[point][:, 2]

    passes = text, *(api.run_with_hooks(model, COMPARE, hooks) for hooks in ({}, {point: patch}))
    high, low, patched = (
        x.logits[-1, found.answer.id] - x.logits[-1, found.versus.id] for x in passes
    )
    assert found.patching.heads["1.2"] == pytest.approx(
        float((patched - low) / abs(high - low)), 1e-3
    )
    with pytest.raises(api.UsageError, match="no hook point"):
        api.run_with_hooks(model, TEXT, record="decoder.2.resid_pre")


def test_a_record_is_a_copy_and_a_hook_may_not_change_the_shape():
    model, point = tiny_model(), "decoder.0.resid_post"
    plain = api.run_with_hooks(model, TEXT, record=point)
    hooked = api.run_with_hooks(
        model, TEXT, {"decoder.1.resid_pre": torch.Tensor.zero_}, record=point
    )
    assert torch.equal(hooked.activations[point], plain.activations[point])
    assert not torch.allclose(hooked.logits, plain.logits)
    with pytest.raises(api.UsageError, match="shape"):
        api.run_with_hooks(model, TEXT, {point: lambda x: x[:, :1]}, record=point)


@pytest.mark.parametrize("switch", [{"norm": "none"}, {"causal_mask": False}, {"residual": False}])
def test_a_model_with_a_part_switched_off_is_explained_rightly(switch):
    model = tiny_model(**switch)
    found = api.explain_prediction(model, TEXT, answer="man", versus="dog", compare=COMPARE)
    logits = model.network(torch.tensor([found.case.compare.text.ids]))[0, -1].tolist()
    expected = logits[found.answer.id] - logits[found.versus.id]
    assert found.patching.compare_score == pytest.approx(expected, abs=1e-4)
    if model.config.residual:
        assert sum(found.attribution.values()) == pytest.approx(found.logit_difference, abs=1e-4)
    else:
        assert "ablation" in api.explain_prediction(model, TEXT).data
    record = api.attention(model, TEXT)
    assert record.allowed.all() == (record.weights[0, 0] > 0).all()
    assert api.explain_attention(model, TEXT, view="steps").data["check"]["agrees"]


def test_an_lstm_has_a_lens_and_no_heads():
    model = tiny_model(mixer="lstm")
    assert len(api.explain_prediction(model, TEXT, view="lens").lens.layers) == 2
    assert list(api.run_with_hooks(model, TEXT, record="*").activations) == api.hook_points(model)
    for explain in (api.explain_attention, api.explain_prediction):
        with pytest.raises(api.UsageError, match="LSTM"):
            explain(model, TEXT)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_circuit_of_a_model_with_one_working_head_is_that_head(mode):
    model = tiny_model(context=64)
    with torch.no_grad():
        for layer, block in enumerate(model.network.decoder.blocks):
            columns = block.attention.output.weight.unflatten(1, (4, -1))
            columns[:, [0, 1, 3] if layer == 1 else [0, 1, 2, 3]] = 0
    with mode():
        circuit = api.explain_prediction(model, input=ROWS).circuit
    assert circuit.heads == ["1.2"]
    assert (circuit.faithfulness, circuit.empty_faithfulness) == pytest.approx((1, 0), abs=1e-3)
    assert all(weight.grad is None for weight in model.network.parameters())


def test_a_tail_of_weak_heads_goes_with_the_minor_head_that_it_offsets():
    effects = {"mover": 1.3, "negative": -0.7, "helper": 0.4, "minor": -0.3}
    effects |= {f"weak {i}": 0.01 for i in range(30)}

    def pruned(effects):
        task = SimpleNamespace(faithfulness=lambda heads: sum(effects[x] for x in heads))
        return _prune(task, list(effects), lambda *_: None)

    assert pruned(effects) == pytest.approx({"mover": 1.3, "negative": -0.7, "helper": 0.4})
    # Where only a major head would balance the tail's loss, both stay.
    kept = pruned({"mover": 1.0, "negative": -0.6} | {f"weak {i}": 0.012 for i in range(50)})
    assert "negative" in kept and sum(kept.values()) == pytest.approx(1, abs=0.05)


def test_no_held_out_prompt_was_searched_even_as_a_comparison():
    model = tiny_model(context=64)
    both = [(row["text"], row["compare"]) for row in ROWS]
    both += [(second, first) for first, second in both] + both
    cases = [read_case(model, first, TextSettings(), compare=second) for first, second in both]
    for seed in range(5):
        sides = _split(cases, random.Random(seed))
        seen = [{tuple(p.text.ids) for c in side for p in (c.prompt, c.compare)} for side in sides]
        assert [len(side) for side in sides] == [12, 6] and not seen[0] & seen[1]


def test_the_result_draws_itself_and_is_plain_data(tmp_path):
    found = api.explain_prediction(tiny_model(), TEXT, view="lens", answer="man")
    bundle = found._repr_mimebundle_()
    assert bundle["image/svg+xml"].startswith("<svg") and "The logit lens" in bundle["text/plain"]
    assert json.loads(json.dumps(found.to_dict()))["answer"]["token"] == " man"
    assert [path.name for path in found.save(tmp_path / "a.svg")] == ["a.svg", "a-2.svg"]


def test_a_trailing_space_is_pointed_out():
    notices = []
    for text in (TEXT, TEXT + " "):
        api.explain_prediction(tiny_model(), text, notify=notices.append)
    assert len(notices) == 1 and "ends in a space" in notices[0]


def test_patching_a_long_text_warns_and_reports_its_progress():
    model, tail, notices, steps = tiny_model(context=128), " and the" * 52, [], {}

    def progress(stage, done, total):
        steps.setdefault(stage, []).append((done, total))

    asked = {"compare": "The man" + tail, "notify": notices.append, "progress": progress}
    api.explain_prediction(model, "The dog" + tail, **asked)
    assert "105 tokens" in notices[-1]
    assert list(steps.values()) == [[(done, 107) for done in range(107)]]  # the heads, 106 tokens


@pytest.mark.parametrize(
    "settings", [{"answer": 5}, {"view": "lense"}, {"versu": "dog"}, {"input": ["text"]}]
)
def test_wrong_settings_are_usage_errors(settings):
    with pytest.raises(api.UsageError):
        api.explain_prediction(tiny_model(), TEXT, **settings)
