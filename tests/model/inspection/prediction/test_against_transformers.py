"""Every number of explain-prediction, against the same experiment on transformers' model."""

import math

import numpy as np
import pytest
import torch

from tests.support import prompt_pairs
from tests.support.checkpoints import tiny_checkpoint
from tests.support.pretrained import GPT2, load_reference, pretrained_model, reference_model
from tests.support.referee import Referee, TranslatorReferee
from tfm.model import api

TEXT, COMPARE = "The dog bites the man and the", "The dog bites the dog and the"
DECODERS = ["gpt2", "llama", "qwen3", "gpt_neox"]
ENCODERS = ["bert", "roberta", "distilbert"]
PAD = {"pad_token_id": 0}  # RoBERTa's default, 1, is the tiny tokenizer's mask


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    made = {}

    def twin(family):
        if family not in made:
            folder = tiny_checkpoint(tmp_path_factory.mktemp(family), family, **PAD)
            made[family] = api.load(folder, "cpu"), load_reference(folder)
        return made[family]

    return twin


def explained(model, reference, text, compare, answer="man", versus="dog"):
    found = api.explain_prediction(model, text, answer=answer, versus=versus, compare=compare)
    referee = Referee(reference, found.answer.id, found.versus.id, found.case.prompt.place)
    return found, referee, found.case.prompt.text.ids, found.case.compare.text.ids


def direction(found):
    """The referee's shares run from the comparison to the text, and tfm's towards the answer."""
    return np.sign(found.logit_difference - found.patching.compare_score)


def check_lens(found, referee, text):
    for layer, expected in zip(found.lens.layers, referee.lens(text), strict=True):
        assert [x.id for x in layer.top] == expected.topk(5).indices.tolist()
        assert layer.answer_probability == pytest.approx(float(expected[found.answer.id]), abs=1e-4)


def check_attribution(found, referee, text):
    parts, whole = dict(found.attribution), referee.difference(referee.run(text))
    assert sum(parts.values()) == pytest.approx(whole, abs=1e-3)
    del parts["bias"]
    assert parts == pytest.approx(referee.attribution(text), abs=1e-3)


@pytest.mark.parametrize("family", DECODERS)
def test_lens_and_attribution(twins, family):
    found, referee, text, _ = explained(*twins(family), TEXT, COMPARE)
    check_lens(found, referee, text)
    check_attribution(found, referee, text)


@pytest.mark.parametrize("family", DECODERS + ENCODERS)
@pytest.mark.parametrize("compare", [COMPARE, "A dog bites the man and the"])
def test_patching(twins, family, compare):
    blank = " [MASK] bites" * (family in ENCODERS)
    found, referee, *ids = explained(*twins(family), TEXT + blank, compare + blank)
    heads = {f"{x}.{h}": referee.patch_head(*ids, x, h) for x in range(2) for h in range(4)}
    residual = [[referee.patch_residual(*ids, x, i) for i in range(len(ids[0]))] for x in range(2)]
    heads = {name: direction(found) * share for name, share in heads.items()}
    assert found.patching.heads == pytest.approx(heads, rel=1e-3, abs=2e-3)
    np.testing.assert_allclose(
        found.patching.residual, direction(found) * np.array(residual), rtol=1e-3, atol=2e-3
    )


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_faithfulness_on_prompts_of_different_lengths(twins, family):
    (model, reference), blank = twins(family), " [MASK]" * (family == "bert")
    rows = [
        {"text": start + TEXT + blank, "compare": start + COMPARE + blank}
        | {"answer": "man", "versus": "dog"}
        for start in ("", "It", "The grass was tall", "old", "A man is", "but the mower", "not")
    ]
    circuit = api.explain_prediction(model, input=rows).circuit
    totals = np.zeros(3)
    for case in circuit.held_out:
        referee = Referee(reference, case.answer.id, case.versus.id, case.prompt.place)
        text, compare = case.prompt.text.ids, case.compare.text.ids
        whole = [referee.difference(referee.run(ids)) for ids in (text, compare)]
        totals += [referee.keeping(text, compare, circuit.heads), *whole]
    kept, high, low = totals
    assert circuit.faithfulness == pytest.approx((kept - low) / (high - low), abs=2e-3)


def test_a_translators_three_kinds_of_heads(twins):
    model, reference = twins("t5")
    asked = {"answer": "man", "versus": "dog", "target": "The grass"}
    found = api.explain_prediction(model, TEXT, compare=COMPARE, **asked)
    prompt, ids = found.case.prompt, (found.case.prompt.text.ids, found.case.compare.text.ids)
    referee = TranslatorReferee(reference, found.answer.id, found.versus.id, prompt.target.ids)
    whole = referee.difference(referee.run(ids[0]))
    assert sum(found.attribution.values()) == pytest.approx(whole, abs=1e-4)
    assert found.lens.layers[-1].score == pytest.approx(whole, abs=1e-4)
    heads = {
        f"{name}.{head}": referee.patch_head(*ids, number, head)
        for number, name in enumerate(referee.names)
        for head in range(4)
    }
    heads = {name: direction(found) * share for name, share in heads.items()}
    assert found.patching.heads == pytest.approx(heads, abs=2e-3)
    residual = [referee.patch_residual(*ids, 1, i) for i in range(len(ids[0]))]
    np.testing.assert_allclose(
        found.patching.residual[1], direction(found) * np.array(residual), atol=2e-3
    )


@pytest.mark.parametrize("family", ENCODERS)
def test_a_classifiers_label(tmp_path, family):
    labels = {"id2label": dict(enumerate(["man", "dog", "other"]))}
    folder = tiny_checkpoint(tmp_path, family, head="ForSequenceClassification", **labels, **PAD)
    model = api.load(folder, "cpu")
    found, referee, text, compare = explained(model, load_reference(folder), TEXT, COMPARE)
    logits = referee.run(text)
    assert found.answer.probability == pytest.approx(float(logits.softmax(dim=0)[0]), abs=1e-5)
    assert found.patching.heads["0.2"] == pytest.approx(
        direction(found) * referee.patch_head(text, compare, 0, 2), abs=5e-3
    )
    masked = referee.run([text[0], model.tokenizer.specials.mask, *text[2:]])
    found_by_word = api.explain_prediction(model, TEXT, answer="man", versus="dog").data[
        "word_effects"
    ]
    lost = referee.difference(logits) - referee.difference(masked)
    assert found_by_word[1] == pytest.approx(lost, abs=1e-4)


def test_a_post_norm_model_gets_real_ablations(twins):
    found, referee, text, _ = explained(*twins("bert"), TEXT + " [MASK]", COMPARE + " [MASK]")
    effects = api.explain_prediction(
        found.given.model, found.given.text, answer="man", versus="dog"
    ).data["ablation"]
    assert len(effects) == 8
    for name, effect in effects.items():
        layer, head = map(int, name.split("."))
        off = referee.projections[layer], lambda x, h=head: referee.with_head(x, 0 * x, h)
        expected = referee.difference(referee.run(text)) - referee.difference(
            referee.run(text, [off])
        )
        assert effect == pytest.approx(expected, abs=1e-4)


def test_surprise_and_sampling(twins):
    transformers = pytest.importorskip("transformers")
    model, reference = twins("llama")
    found = api.explain_prediction(model, TEXT, temperature=0.7, top_k=4, top_p=0.3)
    ids = torch.tensor([found.case.prompt.text.ids])
    with torch.no_grad():
        output = reference(ids, labels=ids)
    assert np.isnan(found.surprise[0])
    assert found.surprise[1:].mean() == pytest.approx(float(output.loss) / math.log(2), abs=1e-4)
    warpers = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(4),
        transformers.TopPLogitsWarper(0.3),
    ]
    for ours, warper in zip(found.result.sampling, warpers, strict=True):
        expected = warper(ids, output.logits[:, -1])[0].softmax(dim=0)
        assert ours.kept == expected.count_nonzero()
        listed = expected[[x.id for x in found.next]].tolist()
        assert ours.probabilities == pytest.approx(listed, abs=1e-5)


def test_an_encoder_is_surprised_by_each_token_hidden_in_turn(twins):
    model, reference = twins("bert")
    found = api.explain_prediction(model, "The dog [MASK] the man", view="next")
    ids, mask = found.case.prompt.text.ids, model.tokenizer.specials.mask
    for i in (0, len(ids) - 1):
        logits = Referee(reference, 0, 0, i).run([*ids[:i], mask, *ids[i + 1 :]])
        expected = -logits.log_softmax(dim=0)[ids[i]] / math.log(2)
        assert found.surprise[i] == pytest.approx(float(expected), abs=1e-4)


@pytest.mark.pretrained
def test_gpt2_on_the_indirect_object_sentence():
    model, texts = pretrained_model(GPT2), (prompt_pairs.TEXT, prompt_pairs.COMPARE)
    found, referee, text, compare = explained(model, reference_model(GPT2), *texts, "Mary", "John")
    assert (found.answer.token, round(found.answer.probability, 4)) == (" Mary", 0.5633)
    assert found.logit_difference == pytest.approx(2.873, abs=1e-3)
    assert found.patching.compare_score == pytest.approx(-2.803, abs=1e-3)
    assert found.lens.leads_from == 9
    direct = {"9.9": 1.685, "9.6": 1.299, "10.0": 0.591, "10.7": -0.982, "11.10": -0.660}
    assert {x: found.attribution[x] for x in direct} == pytest.approx(direct, abs=1e-3)
    shares = {"8.10": 0.221, "9.9": 0.210, "8.6": 0.142, "5.5": 0.137, "10.7": -0.218}
    assert {x: found.patching.heads[x] for x in shares} == pytest.approx(shares, abs=1e-3)
    check_lens(found, referee, text)
    check_attribution(found, referee, text)
    expected = referee.patch_head(text, compare, 7, 3), referee.patch_residual(text, compare, 8, 9)
    ours = found.patching.heads["7.3"], found.patching.residual[8, 9]
    assert ours == pytest.approx(expected, abs=1e-3)
    started = api.explain_prediction(model, texts[0], view="next", start_token=True)
    assert started.answer.probability == pytest.approx(0.6993, abs=1e-4)


@pytest.mark.pretrained
def test_gpt2s_indirect_object_circuit_is_the_published_one():
    pairs = prompt_pairs.indirect_object_pairs(12)
    circuit = api.explain_prediction(pretrained_model(GPT2), input=pairs).circuit
    roles = circuit.to_dict()["roles"]
    assert len(circuit.heads) <= 30 and 0.8 <= circuit.faithfulness <= 1.2
    assert abs(circuit.random_faithfulness) < 0.3
    expected = {"9.9": "mover", "8.6": "inhibition", "5.5": "induction", "10.7": "negative mover"}
    assert {head: roles.get(head) for head in expected} == expected
