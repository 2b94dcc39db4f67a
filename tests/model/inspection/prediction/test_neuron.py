"""The neuron view, against hooks on transformers' model and through the command line."""

import gc
import json

import numpy as np
import pytest
import torch
from rich.cells import cell_len

from tests.support.checkpoints import refusal, tiny_checkpoint
from tests.support.explaining import prose
from tests.support.models import TEXT, tiny_model, tiny_run
from tests.support.pretrained import load_reference
from tfm.cli.explorer.cursor import cursor_at
from tfm.model import api
from tfm.model.inspection import passages
from tfm.model.kernels.switch import no_kernels

INDEX = 7
# The projection that reads the neurons of layer 0.
DOWN = {
    "gpt2": "transformer.h.0.mlp.c_proj",
    "llama": "model.layers.0.mlp.down_proj",
    "gpt_neox": "gpt_neox.layers.0.mlp.dense_4h_to_h",
    "bert": "bert.encoder.layer.0.output.dense",
}
LINES = ["The dog bites the man.", "A man is mowing.", "It would not start, but it was old."]


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT, encoding="utf-8", newline="")
    return tmp_path / "corpus.txt"


def twins(folder, family, **settings):
    tiny_checkpoint(folder, family, pad_token_id=0, **settings)
    return api.load(folder, "cpu"), load_reference(folder)


@torch.no_grad()
def activations(reference, down, ids, **others):
    seen = []
    with reference.get_submodule(down).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        reference(torch.tensor([ids]), **others)
    return seen[0][0, :, INDEX].tolist()


def assert_same(data, expected):
    ranked = sorted(expected, reverse=True)
    assert [x["activation"] for x in data["examples"]] == pytest.approx(ranked[:20], abs=1e-4)
    assert [x["activation"] for x in data["lowest"]] == pytest.approx(ranked[::-1][:20], abs=1e-4)
    assert data["tokens_read"] == len(expected)
    assert data["firing_rate"] == pytest.approx(np.mean(np.array(expected) > 0))
    for example in data["examples"]:
        assert example["text"][example["start"] :].lstrip().startswith(example["token"].strip())


@pytest.mark.parametrize("family", DOWN)
def test_a_long_text_equals_hooks_on_transformers(tmp_path, corpus, family, monkeypatch):
    monkeypatch.setattr(passages, "CHARACTERS_AT_ONCE", 100)
    model, reference = twins(tmp_path / "model", family)
    found = api.explain_prediction(model, neuron=f"0.{INDEX}", input=corpus)
    ids = model.tokenizer.encode(TEXT)
    windows = [ids[start : start + 64] for start in range(0, len(ids), 64)]
    expected = [x for window in windows for x in activations(reference, DOWN[family], window)]
    assert len(windows) > 2
    assert_same(found.data, expected)
    best = model.tokenizer.decode([ids[np.argmax(expected)]], continues=True)
    assert found.data["examples"][0]["token"] == best


def test_each_record_is_read_alone(tmp_path):
    model, reference = twins(tmp_path / "model", "bert")
    file, down = tmp_path / "rows.jsonl", "bert.encoder.layer.1.output.dense"
    file.write_text("".join(json.dumps({"text": line}) + "\n" for line in LINES))
    expected = [
        x for ids in map(model.tokenizer.encode, LINES) for x in activations(reference, down, ids)
    ]
    assert_same(api.explain_prediction(model, neuron=f"1.{INDEX}", input=file).data, expected)


def test_a_table_is_read_by_the_named_field(tfm, tmp_path):
    (file := tmp_path / "rows.csv").write_text(f"text,other\nA,{LINES[0]}\nA,{LINES[1]}\n")
    arguments = "explain-prediction", tiny_run(tmp_path / "run"), "--neuron", "0.1", "--json"
    data = json.loads(tfm(*arguments, "--input", file, "--field", "other").out)
    assert data["tokens_read"] == sum(len(tiny_model().tokenizer.encode(x)) for x in LINES[:2])


@pytest.mark.parametrize(("stack", "place"), [("encoder", 1), ("decoder", 2)])
def test_a_translator_reads_each_line_and_its_own_translation(tmp_path, stack, place):
    model, reference = twins(tmp_path / "model", "t5")
    file, expected = tmp_path / "lines.txt", []
    file.write_text("\n".join(LINES))
    for line in LINES:
        target = [0, *api.generate(model, line, beam=1).ids] if stack == "decoder" else [0]
        down, ids = f"{stack}.block.1.layer.{place}.DenseReluDense.wo", model.tokenizer.encode(line)
        found = activations(reference, down, [*ids, 0], decoder_input_ids=torch.tensor([target]))
        expected += found if stack == "decoder" else found[:-1]
    data = api.explain_prediction(model, neuron=f"{stack}.1.{INDEX}", input=file).data
    assert [x["activation"] for x in data["examples"]] == pytest.approx(
        sorted(expected, reverse=True)[:20], abs=1e-4
    )
    assert bool(data["promotes"]) == (stack == "decoder")


@torch.no_grad()
def test_promoted_tokens_are_its_output_weights_through_the_head(tmp_path, corpus):
    model, reference = twins(tmp_path / "model", "gpt2")
    data = api.explain_prediction(model, neuron=f"0.{INDEX}", input=corpus).data
    written = reference.get_submodule(DOWN["gpt2"]).weight[INDEX]
    logits = reference.lm_head((written - written.mean()) * reference.transformer.ln_f.weight)
    best = (logits - logits.mean()).topk(10)
    assert [x["effect"] for x in data["promotes"]] == pytest.approx(best.values.tolist(), abs=1e-5)
    assert data["suppresses"][0]["effect"] == pytest.approx(float(logits.min() - logits.mean()))


@torch.no_grad()
def test_a_post_norm_classifier_is_measured_by_ablation(tmp_path):
    model, reference = twins(tmp_path / "model", "bert", head="ForSequenceClassification")
    (file := tmp_path / "line.txt").write_text(LINES[0])
    data = api.explain_prediction(model, neuron=f"0.{INDEX}", input=file).data
    ids = model.tokenizer.encode(LINES[0])
    peak, before = (
        np.argmax(activations(reference, DOWN["bert"], ids)),
        reference(torch.tensor([ids])),
    )

    def silence(_, given):
        given[0][0, peak, INDEX] = 0

    reference.get_submodule(DOWN["bert"]).register_forward_pre_hook(silence)
    lost = (before.logits - reference(torch.tensor([ids])).logits)[0]
    lost = (lost - lost.mean()).tolist()  # raising all labels alike would promote none
    found = {x["token"]: x["effect"] for x in data["promotes"] + data["suppresses"]}
    assert found == pytest.approx(dict(zip(model.config.labels, lost, strict=True)), abs=1e-5)


def test_the_model_is_left_whole_and_kernels_change_nothing(corpus):
    model = tiny_model(gated=True, activation="silu")
    shapes = [weight.shape for weight in model.network.parameters()]
    fast = api.explain_prediction(model, neuron="0.3", input=corpus).data["examples"]
    with no_kernels():
        plain = api.explain_prediction(model, neuron="0.3", input=corpus).data["examples"]
    assert [x["activation"] for x in fast] == pytest.approx(
        [x["activation"] for x in plain], abs=1e-5
    )
    assert [weight.shape for weight in model.network.parameters()] == shapes


def test_only_a_few_passages_are_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "SORTED_AT_ONCE", 32)
    (file := tmp_path / "long.txt").write_text(TEXT * 50)
    alive = []

    def count(doing, done, total):
        if not alive and done > 0.8 * total:
            alive.append(sum(type(x) is passages.Passage for x in gc.get_objects()))

    gc.collect()
    found = api.explain_prediction(tiny_model(), neuron="0.3", input=file, progress=count)
    assert found.data["tokens_read"] > 250 * 32 and 0 < alive[0] <= 2 * 32 + 2 * 20


@pytest.mark.parametrize("columns", [40, 80])
def test_the_terminal_marks_the_token(tfm, tmp_path, corpus, columns):
    run = tiny_run(tmp_path / "run", gated=True, activation="silu")
    arguments = "explain-prediction", run, "--neuron", "1.3", "--input"
    drawn = tfm(*arguments, corpus, columns=columns).out
    data = json.loads(tfm(*arguments, "-", "--json", stdin=TEXT).out)
    assert f"[{data['examples'][0]['token']}]" in drawn and "is lowest at" in drawn
    assert f"{data['firing_rate']:.0%} of {data['tokens_read']} tokens" in prose(drawn)
    assert max(map(cell_len, drawn.splitlines())) <= columns


def test_slides_a_notebook_and_the_explorer(tmp_path, corpus):
    found = api.explain_prediction(tiny_model(), neuron="1.3", input=corpus)
    for suffix in ("svg", "html", "csv"):
        assert "the" in found.save(tmp_path / f"neuron.{suffix}")[0].read_text(encoding="utf-8")
    assert "Neuron 1.3" in found._repr_mimebundle_()["image/svg+xml"]
    assert cursor_at(found).explanation().data == found.data


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--neuron", "2.0"], "a layer from 0 to 1"),
        (["--neuron", "0.9999"], "an index from 0 to"),
        (["--neuron", "five"], "LAYER.INDEX"),
        (["--neuron", "encoder.0.1"], "--neuron 0.1"),
        (["--view", "neuron"], "--neuron"),
        (["--neuron", "0.1", "--answer", "dog"], "Leave them out"),
        (["--neuron", "0.1", "--compare", "dog"], "Leave them out"),
        (["--neuron", "0.1", "The dog"], "Leave the text out"),
    ],
)
def test_refusals(tfm, tmp_path, corpus, flags, said):
    result = tfm("explain-prediction", tiny_run(tmp_path / "run"), "--input", corpus, *flags)
    assert said in prose(refusal(result, 2))


def test_a_missing_or_empty_corpus_is_refused(tfm, tmp_path):
    arguments = "explain-prediction", tiny_run(tmp_path / "run"), "--neuron", "0.1"
    (tmp_path / "empty.txt").touch()
    assert "--input" in refusal(tfm(*arguments), 2)
    assert "empty" in refusal(tfm(*arguments, "--input", tmp_path / "empty.txt"))
    assert "none.txt" in refusal(tfm(*arguments, "--input", tmp_path / "none.txt"))
