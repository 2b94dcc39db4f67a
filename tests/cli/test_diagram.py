"""`tfm info --diagram`: its counts against the network's own parameters."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.support.checkpoints import refusal
from tests.support.explaining import prose, widest
from tests.support.models import tiny_model, tiny_run

LAYOUTS = {
    "own": {},
    "gpt2": {"positions": "learned", "norm": "layer", "bias": True, "qkv_bias": True},
    "qwen": {"kv_heads": 2, "qk_norm": True, "gated": True, "tie_embeddings": False},
    "pythia": {"parallel_blocks": True, "rotary_share": 0.5},
    "bert": {"architecture": "encoder", "norm_position": "post", "positions": "learned"}
    | {"segments": 2, "embedding_norm": True, "prediction_layer": True},
    "classifier": {"architecture": "encoder", "output_head": "classifier", "labels": ("a", "b")}
    | {"prediction_layer": True},
    "t5": {"architecture": "encoder-decoder", "positions": "relative", "encoder_layers": 3},
    "2017": {"architecture": "encoder-decoder", "positions": "sinusoidal", "norm_position": "post"},
}


def size(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_drawn_counts_add_up_to_the_networks_parameters(tfm, tmp_path, name):
    run, network = tiny_run(tmp_path, **LAYOUTS[name]), tiny_model(**LAYOUTS[name]).network
    total = layers = 0
    for line in tfm("info", run, "--diagram").out.splitlines():
        if line.startswith(("╭", "╰")):
            layers = int(found[1]) if (found := re.search(r"(\d+) blocks", line)) else 0
        elif count := re.search(r"\] .*  ([\d,]+) *│?$", line[:77]):
            total += int(count[1].replace(",", "")) * (layers or 1) * (count.end(1) > 70)
    assert (
        total
        == size(network)
        == json.loads(tfm("info", run, "--diagram", "--json").out)["parameters"]
    )
    for columns in (40, 60):
        assert widest(tfm("info", run, "--diagram", columns=columns).out) <= columns


def test_the_diagram_shows_where_the_norms_stand_and_the_real_shapes(tfm, tmp_path):
    def names(layout):
        shown = tfm("info", tiny_run(tmp_path / layout, **LAYOUTS[layout]), "--diagram").out
        return shown, [name.strip() for name in re.findall(r"│.*\[(.*)\]", shown)]

    shown, pre = names("qwen")
    assert pre[:2] == ["RMSNorm", "Q, K, V with RoPE"] and "16 → 4 × 4; K, V 2 × 4" in prose(shown)
    post = names("bert")[1]
    assert post[:4] == ["Q, K, V", "Attention", "Join the heads", "RMSNorm"]


@pytest.mark.parametrize("lack", [{"residual": False}, {"norm": "none"}, {"mixer": "lstm"}])
def test_a_model_without_the_diagrams_parts_is_refused(tfm, tmp_path, lack):
    run = tiny_run(tmp_path, **lack)
    said = prose(refusal(tfm("info", run, "--diagram"), 2))
    assert "residual stream" in said and "Leave out --diagram" in said
    assert tfm("info", run).code == 0


def test_an_encoder_decoder_is_two_slides(tfm, tmp_path):
    run = tiny_run(tmp_path / "run", **LAYOUTS["t5"])
    assert tfm("info", run, "--diagram", "-o", tmp_path / "a.svg").code == 0
    first, second = (
        " ".join(ElementTree.parse(tmp_path / name).getroot().itertext())
        for name in ("a.svg", "a-2.svg")
    )
    assert "3 blocks" in first and "Cross-attention" not in first
    assert "2 blocks" in second and "Cross-attention" in second
    assert tfm("info", run, run, "--diagram").code == 2
