"""Answers of several tokens, averages over prompts and neurons, against transformers' model."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import tiny_checkpoint
from tests.support.models import tiny_model
from tests.support.pretrained import load_reference
from tests.support.referee import Referee
from tfm.model import api

TEXT, COMPARE = "The dog bites the man and the", "The dog bites the dog and the"
ASKED = {"answer": " tall grass and", "versus": " old man"}
ROWS = [
    {"text": start + TEXT, "compare": start + COMPARE, "answer": answer, "versus": "dog"}
    for start, answer in [("", "man"), ("It was tall. ", " tall grass"), ("but ", "grass")]
]


def twins(folder, family):
    folder = tiny_checkpoint(folder, family, pad_token_id=0)
    return api.load(folder, "cpu"), load_reference(folder)


def log_probability(run, ids, answer):
    return sum(
        float(run([*ids, *answer[:known]]).log_softmax(dim=0)[id])
        for known, id in enumerate(answer)
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_decoders_answer_is_scored_whole_in_every_view(tmp_path, family):
    model, reference = twins(tmp_path, family)
    found, referee = (
        api.explain_prediction(model, TEXT, compare=COMPARE, **ASKED),
        Referee(reference, 0, 0),
    )
    text, compare = found.case.prompt.text.ids, found.case.compare.text.ids
    assert (len(found.answer.ids), len(found.versus.ids)) == (3, 2)

    def score(run, ids):
        return log_probability(run, ids, found.answer.ids) - log_probability(
            run, ids, found.versus.ids
        )

    high, low = score(referee.run, text), score(referee.run, compare)
    whole = np.exp(log_probability(referee.run, text, found.answer.ids))
    assert found.answer.probability == pytest.approx(whole, rel=1e-3)
    assert found.lens.layers[-1].answer_probability == pytest.approx(whole, rel=1e-3)
    ours = found.logit_difference, found.lens.layers[-1].score, sum(found.attribution.values())
    assert ours == pytest.approx([high] * 3, abs=1e-3)

    def with_head_patched(ids):
        (source,) = referee.inputs(text + ids[len(text) :], [referee.projections[0]])
        return referee.run(
            ids, [(referee.projections[0], lambda x: referee.with_head(x, source, 2))]
        )

    share = (score(with_head_patched, compare) - low) / abs(high - low)
    assert found.patching.heads["0.2"] == pytest.approx(share, abs=5e-3)
    assert found.patching.residual.shape == (2, len(text))
    assert found.patching.residual[0].sum() == pytest.approx(np.sign(high - low), abs=1e-3)


def test_a_blank_grows_to_hold_the_answer(tmp_path):
    model, reference = twins(tmp_path, "bert")
    asked = {"answer": " tall grass", "versus": " man", "compare": "The [MASK] bites the dog"}
    found = api.explain_prediction(model, "The [MASK] bites the man", **asked)
    ids, place, (tall, grass) = (
        found.case.prompt.text.ids,
        found.case.prompt.place,
        found.answer.ids,
    )

    def at(position, blanks):
        filled = [*ids[:place], *blanks, *ids[place + 1 :]]
        return Referee(reference, 0, 0, position).run(filled).log_softmax(dim=0)

    mask = ids[place]
    expected = at(place, [mask, mask])[tall] + at(place + 1, [tall, mask])[grass]
    expected -= at(place, [mask])[found.versus.id]
    assert found.logit_difference == pytest.approx(float(expected), abs=1e-3)
    assert abs(found.patching.residual[0]).round(3).tolist() == [0] * (len(ids) - 1) + [1]


def test_a_translators_answer_is_scored_whole(tmp_path):
    model, reference = twins(tmp_path, "t5")
    found = api.explain_prediction(model, TEXT, target="The", answer=" tall grass")
    prompt, (tall, grass) = found.case.prompt, found.answer.ids
    written = torch.tensor([[*prompt.target.ids, tall]])
    logits = reference(torch.tensor([prompt.text.ids]), decoder_input_ids=written).logits[0]
    chances = logits.detach().softmax(dim=-1).numpy()
    assert found.answer.probability == pytest.approx(
        chances[-2, tall] * chances[-1, grass], rel=1e-3
    )
    assert sum(found.attribution.values()) == pytest.approx(found.logit_difference, abs=1e-3)


def test_a_neurons_part_is_its_column_of_the_mlp(tmp_path):
    model, reference = twins(tmp_path, "llama")
    found = api.explain_prediction(model, TEXT, answer="man", versus="dog", view="attribution")
    referee, ids = Referee(reference, found.answer.id, found.versus.id), found.case.prompt.text.ids
    downs = [block.mlp.down_proj for block in referee.blocks]
    *neurons, stream = (x[0, -1] for x in referee.inputs(ids, [*downs, referee.norm]))
    table = reference.get_output_embeddings().weight
    direction = (table[found.answer.id] - table[found.versus.id]) * referee.norm.weight
    direction = direction / (stream.square().mean() + referee.norm.variance_epsilon).sqrt()
    expected = {
        f"{layer}.{index}": part
        for layer, (down, active) in enumerate(zip(downs, neurons, strict=True))
        for index, part in enumerate((active * (direction @ down.weight)).tolist())
    }
    ranked = sorted(expected, key=expected.get)
    strongest = {name: expected[name] for name in ranked[:10] + ranked[-10:]}
    assert found.data["neurons"] == pytest.approx(strongest, abs=1e-4)


@pytest.mark.parametrize(
    ("view", "key"),
    [("next", "entropy"), ("overview", "attribution"), ("patching", "patching"), ("lens", "lens")],
)
def test_a_file_gives_the_mean_and_spread_of_its_prompts(view, key):
    def numbers(data):
        if key == "lens":
            return [layer["score"] for layer in data[key]]
        values = data[key]
        return [values[x] for x in ("0.1", "1.3")] if isinstance(values, dict) else values

    model = tiny_model(context=64)
    together = api.explain_prediction(model, input=ROWS, view=view).to_dict()
    alone = [api.explain_prediction(model, **row, view=view).to_dict() for row in ROWS]
    assert together["prompts"] == 3 and "spread" not in alone[0]
    for pick in (numbers, lambda data: data["logit_difference"]):
        each = [pick(data) for data in alone]
        np.testing.assert_allclose(pick(together), np.mean(each, axis=0), atol=1e-5)
        np.testing.assert_allclose(
            pick(together["spread"]), np.std(each, axis=0, ddof=1), atol=1e-5
        )


@pytest.mark.parametrize(("architecture", "pooling"), [("encoder", "mean"), ("decoder", "last")])
def test_a_classifier_is_explained_where_it_reads(architecture, pooling):
    labels = {"output_head": "classifier", "labels": ("man", "dog"), "pooling": pooling}
    model = tiny_model(architecture=architecture, **labels)
    found = api.explain_prediction(model, TEXT, answer="man", compare=COMPARE)
    texts = found.case.prompt.text.ids, found.case.compare.text.ids
    high, low = (-model.network(torch.tensor(texts)).diff()).flatten().tolist()
    ours = found.logit_difference, found.lens.layers[-1].score, sum(found.attribution.values())
    assert (*ours, found.patching.compare_score) == pytest.approx([high] * 3 + [low], abs=1e-4)
    generated = {x.label: x.probability for x in api.generate(model, TEXT).labels}
    assert found.answer.probability == pytest.approx(generated["man"], abs=1e-4)
