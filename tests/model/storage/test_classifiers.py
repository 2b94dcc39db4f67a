"""A classifier on any model gives the same labels and probabilities in transformers' pipeline."""

import dataclasses

import pytest
import torch

from tests.support.checkpoints import refusal, tiny_checkpoint
from tests.support.models import tiny_model
from tests.support.pretrained import pretrained_model
from tfm.model.storage.hf.classifiers import as_classifier
from tfm.model.storage.hf.export import export_hf
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import save_model
from tfm.model.transformer import Transformer

transformers = pytest.importorskip("transformers")

LABELS = ("dog", "grass", "mower")
TEXTS = ["The dog bites.", "The grass was tall and it needed cutting"]


def classifier_on(base):
    torch.manual_seed(0)
    network = Transformer(as_classifier(base.config, LABELS, base.family)).eval()
    network.load_state_dict(base.network.state_dict(), strict=False)
    return dataclasses.replace(base, network=network)


@torch.no_grad()
def assert_same_in_a_pipeline(model, folder):
    export_hf(model, folder)
    pipeline = transformers.pipeline("text-classification", str(folder), top_k=None, device="cpu")
    again = load_model(folder, "cpu")
    for text, scores in zip(TEXTS, pipeline(TEXTS, batch_size=2), strict=True):
        theirs = {score["label"]: score["score"] for score in scores}
        for ours in (model, again):
            probabilities = ours.network(ours.encode(text))[0].softmax(dim=0).tolist()
            assert dict(zip(LABELS, probabilities, strict=True)) == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("architecture", ["encoder", "decoder"])
def test_a_classifier_on_a_model_that_tfm_made(tmp_path, architecture):
    base = tiny_model(architecture=architecture, embedding_scale=4.0)
    assert_same_in_a_pipeline(classifier_on(base), tmp_path / "out")


@pytest.mark.parametrize(
    ("model_type", "head"),
    [("bert", ""), ("roberta", None), ("distilbert", None), ("gpt2", None), ("llama", None)],
)
def test_a_classifier_on_a_published_model(tmp_path, model_type, head):
    base = tiny_checkpoint(tmp_path / "base", model_type, head=head, pad_token_id=0)
    assert_same_in_a_pipeline(classifier_on(load_model(base, "cpu")), tmp_path / "out")


@pytest.mark.parametrize("architecture", ["encoder", "decoder"])
@torch.no_grad()
def test_padding_on_either_side_changes_nothing(architecture):
    network = classifier_on(tiny_model(architecture=architecture)).network
    ids = torch.tensor([[0, 0, 7, 8, 9], [7, 8, 9, 0, 0]])
    alone = network(torch.tensor([[7, 8, 9]]))
    torch.testing.assert_close(network(ids, ids > 0), alone.expand(2, -1))


def test_gguf_holds_no_classifier(tfm, tmp_path):
    pytest.importorskip("gguf")
    save_model(classifier_on(tiny_model()), tmp_path / "run")
    assert "classifier" in refusal(tfm("export", tmp_path / "run", "-o", tmp_path / "out.gguf"))


@pytest.mark.pretrained
@torch.no_grad()
def test_the_network_of_a_published_classifier_on_the_ids_that_the_model_encodes():
    model = pretrained_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    logits = model.network(model.encode("Not bad."))
    assert model.config.labels[logits.argmax()] == "POSITIVE"
