"""A LoRA run: what it stores, how it finds its base, and its export for PEFT."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.model.storage.test_classifiers import LABELS, classifier_on
from tests.support.checkpoints import edit_tensors, refusal, tiny_checkpoint
from tests.support.models import tiny_run
from tests.support.pretrained import load_reference
from tfm.model.storage import layout
from tfm.model.storage.loading import describe_base, load_model, merge_adapter
from tfm.model.storage.run import save_weights

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FIXTURES = Path(__file__).parents[2] / "fixtures"
IDS = torch.randint(5, 250, (1, 12), generator=torch.Generator().manual_seed(0))


def paused_run(folder, base_folder, classifier=False):
    """With a random adapter on every matrix of the blocks."""
    base = load_model(base_folder, "cpu")
    model = classifier_on(base) if classifier else base
    trained, weights = {}, model.network.state_dict()
    torch.manual_seed(1)
    for name, weight in weights.items():
        if ".blocks." in name and weight.ndim == 2:
            layer = name.removesuffix(".weight")
            trained[f"{layer}.lora_up"] = 0.2 * torch.randn(weight.size(0), 2)
            trained[f"{layer}.lora_down"] = 0.2 * torch.randn(2, weight.size(1))
        elif name.startswith("classifier."):
            trained[name] = weight
    folder.mkdir()
    about = (model.config, model.tokenizer, None, {}, model.family, describe_base(base))
    layout.write_description(folder, *about)
    save_weights(folder, trained)
    return folder


@torch.no_grad()
def logits(name):
    network = load_model(name, "cpu").network
    if network.config.architecture == "encoder-decoder":
        return network(IDS, memory=network.encode(IDS))
    return network(IDS)


@torch.no_grad()
def logits_in_peft(folder, base=None):
    options = json.loads((folder / "adapter_config.json").read_text())
    if options["task_type"] == "SEQ_CLS":
        kind = peft.AutoPeftModelForSequenceClassification
        model = kind.from_pretrained(folder, num_labels=len(LABELS))
    elif base or options["task_type"] is None:
        base = load_reference(base or options["base_model_name_or_path"])
        model = peft.PeftModel.from_pretrained(base, folder)
    else:
        head = {"CAUSAL_LM": "CausalLM", "SEQ_2_SEQ_LM": "Seq2SeqLM"}[options["task_type"]]
        model = getattr(peft, f"AutoPeftModelFor{head}").from_pretrained(folder)
    target = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=IDS, **target).logits


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "classifier"),
    [
        *((name, False) for name in ("llama", "gpt2", "gpt_neox", "t5", "bert", "run")),
        *((name, True) for name in ("llama", "bert", "roberta", "distilbert", "run")),
    ],
)
def test_peft_gives_the_same_logits(tfm, tmp_path, model_type, classifier):
    base, out = tmp_path / "base", tmp_path / "out"
    if model_type == "run":
        tiny_run(base, embedding_scale=4.0)
    else:
        tiny_checkpoint(base, model_type)
    run = paused_run(tmp_path / "run", base, classifier)
    for force in ([], ["--force"]):
        done = tfm("export", run, "-o", out, "--format", "peft", *force)
        assert done.code == 0, done.err
    assert_same(logits_in_peft(out), logits(run))
    assert_same(logits(out), logits(run))
    assert load_model(out).config.labels == load_model(run).config.labels
    assert classifier or not torch.allclose(logits(run), logits(base), atol=0.01)


def test_a_paused_run_needs_its_unchanged_base_and_a_finished_one_does_not(tfm, tmp_path):
    (tmp_path / "here").mkdir()
    paused_run(tmp_path / "here/run", tiny_checkpoint(tmp_path / "here/base", "llama"))
    expected = logits(tmp_path / "here/run")
    (tmp_path / "here").rename(tmp_path / "there")
    run, base = tmp_path / "there/run", tmp_path / "there/base"
    assert logits(run).equal(expected)
    finished = shutil.copytree(run, tmp_path / "there/finished")
    merge_adapter(finished)
    edit_tensors(base / "model.safetensors", lambda tensors: tensors["model.norm.weight"].add_(1))
    assert "changed" in refusal(tfm("generate", run, "The"))
    shutil.rmtree(base)
    assert "needs its base" in " ".join(refusal(tfm("generate", run, "The")).split())
    assert logits(finished).equal(expected)


def test_only_a_lora_run_has_an_adapter_to_export(tfm, tmp_path):
    for model in (tiny_run(tmp_path / "run"), tiny_checkpoint(tmp_path / "hf", "gpt2")):
        assert "--lora" in refusal(
            tfm("export", model, "-o", tmp_path / "x", "--format", "peft"), 2
        )


def test_an_adapter_export_in_format_1_opens_in_tfm_and_in_peft(monkeypatch):
    monkeypatch.chdir(FIXTURES)  # it names its base from there
    assert_same(logits("peft-v1"), logits_in_peft(Path("peft-v1"), "export-v1/hf"))
    assert not torch.allclose(logits("peft-v1"), logits("export-v1/hf"), atol=0.1)


def test_the_adapter_of_a_run_that_stored_merged_weights(tfm, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES / "run-v1")  # it names its base from there
    done = tfm("export", "lora@last", "-o", tmp_path / "out", "--format", "peft")
    assert done.code == 0, done.err
    assert_same(logits_in_peft(tmp_path / "out"), logits("lora@last"))


def test_a_paused_run_in_format_1_opens_resumes_and_then_stands_alone(tfm, tmp_path):
    run = shutil.copytree(FIXTURES / "lora-v1", tmp_path / "run")
    base = shutil.copytree(FIXTURES / "export-v1/hf", tmp_path / "base")
    written = tfm("generate", run, "The dog", "--beam", 2, "--max-tokens", 4, "--json").out
    assert json.loads(written)["score"] == pytest.approx(-10.3729, rel=1e-4)
    resumed = tfm("train", "--resume", run, "--json")
    assert resumed.code == 0, resumed.err
    assert json.loads(resumed.out)["step"] == 8
    names = load_file(run / "checkpoint.safetensors")
    assert all(".lora_" in name for name in names if "/" in name)
    assert tfm("export", run, "-o", tmp_path / "out", "--format", "peft").code == 0
    expected = logits_in_peft(tmp_path / "out")
    shutil.rmtree(base)
    assert_same(logits(run), expected)
