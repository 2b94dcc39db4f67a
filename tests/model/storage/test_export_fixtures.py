"""Exports in format 1 must open for ever. Never write these files again; add a new version."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import llama_cpp
from tests.support.pretrained import load_reference
from tfm.model.storage.loading import load_model

FIXTURE = Path(__file__).parents[2] / "fixtures" / "export-v1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
LOGITS = pytest.approx(EXPECTED["first_logits"], abs=1e-3)


@torch.no_grad()
def test_the_folder_opens_in_tfm_and_in_transformers():
    model, ids = load_model(FIXTURE / "hf", "cpu"), torch.tensor([EXPECTED["ids"]])
    assert model.tokenizer.encode(EXPECTED["prompt"]) == EXPECTED["ids"]
    assert model.network(ids)[0, -1, :16].tolist() == LOGITS
    assert load_reference(FIXTURE / "hf")(ids).logits[0, -1, :16].tolist() == LOGITS


def test_the_gguf_file_opens_in_llama_cpp():
    path, prompt = FIXTURE / "model.gguf", EXPECTED["prompt"]
    assert llama_cpp.tokenize(path, prompt) == EXPECTED["ids"]
    assert llama_cpp.last_logits(path, prompt)[:16].tolist() == LOGITS


def test_todays_gguf_keeps_every_key_and_tensor_of_format_1(tmp_path):
    gguf = pytest.importorskip("gguf")
    from tfm.model.storage.gguf.export import export_gguf

    export_gguf(load_model(FIXTURE / "hf", "cpu"), tmp_path / "model.gguf", "f32")
    then, now = (gguf.GGUFReader(folder / "model.gguf") for folder in (FIXTURE, tmp_path))
    for key in then.fields.keys() - {"general.name", "GGUF.kv_count"}:
        assert now.fields[key].contents() == then.fields[key].contents(), key
    stored = [{t.name: t.data.tobytes() for t in file.tensors} for file in (then, now)]
    assert stored[0] == stored[1]


def test_a_folder_for_ollama_in_format_1_is_known_as_tfms_own(tfm, tmp_path):
    pytest.importorskip("gguf")
    for name in ("Modelfile", "model.gguf"):
        shutil.copy(FIXTURE / name, tmp_path)
    assert tfm("export", FIXTURE / "hf", "-o", tmp_path, "--format", "ollama", "--force").code == 0
    then, now = ((folder / "Modelfile").read_text().splitlines() for folder in (FIXTURE, tmp_path))
    assert set(then[1:]) <= set(now)
