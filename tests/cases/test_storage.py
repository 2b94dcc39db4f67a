"""Damaged, absurd and unsupported models, and a new tokenizer in GGUF, through the command line."""

import json
import shutil
import struct

import pytest
import torch

from tests.support import llama_cpp
from tests.support.checkpoints import edit_json, edit_tensors, refusal, tiny_checkpoint
from tests.support.models import TEXT, tiny_network, tiny_run
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import Model, save_model
from tfm.tokenizer.bpe import train_bpe

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
NORM = {"run": "decoder.norm.weight", "hf": "model.norm.weight"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    tiny_run(folder / "run")
    tiny_checkpoint(folder / "hf", "llama")
    tiny_checkpoint(folder / "sharded", "llama", shard_size="30KB")
    tiny_checkpoint(folder / "gpt2", "gpt2")
    tiny_checkpoint(folder / "bert", "bert")
    return folder


@pytest.fixture
def copy(originals, tmp_path):
    return lambda kind: shutil.copytree(originals / kind, tmp_path / kind)


@pytest.fixture
def refused(tfm, tmp_path):
    return lambda folder: refusal(tfm("export", folder, "-o", tmp_path / "out"))


@pytest.mark.parametrize("kind", NORM)
class TestATensorMissingOrATruncatedFile:
    def test_missing(self, copy, refused, kind):
        edit_tensors((folder := copy(kind)) / WEIGHTS, lambda t: t.pop(NORM[kind]))
        assert f"lacks the tensor {NORM[kind]}" in refused(folder)

    def test_unexpected(self, copy, refused, kind):
        edit_tensors((folder := copy(kind)) / WEIGHTS, lambda t: t.update(extra=torch.ones(1)))
        assert "unexpected tensor extra" in refused(folder)

    def test_wrong_shape(self, copy, refused, kind):
        edit_tensors(
            (folder := copy(kind)) / WEIGHTS, lambda t: t.update({NORM[kind]: torch.ones(3)})
        )
        assert f"{NORM[kind]} of shape [3]" in refused(folder)

    def test_not_a_number(self, copy, refused, kind):
        edit_tensors((folder := copy(kind)) / WEIGHTS, lambda t: t[NORM[kind]][:1].fill_(torch.nan))
        assert f"NaN or infinite values in {NORM[kind]}" in refused(folder)

    @pytest.mark.parametrize("kept", [0, 5, 100, -1])
    def test_truncated(self, copy, refused, kind, kept):
        path = copy(kind) / WEIGHTS
        path.write_bytes(path.read_bytes()[:kept])
        assert f"{path} is cut short or damaged" in refused(path.parent)

    @pytest.mark.parametrize("header_size", [None, 2**62])
    def test_a_header_that_promises_terabytes(self, copy, refused, kind, header_size):
        entry = {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}
        header, path = json.dumps({NORM[kind]: entry}).encode(), copy(kind) / WEIGHTS
        path.write_bytes(struct.pack("<Q", header_size or len(header)) + header)
        assert f"{path} is cut short or damaged" in refused(path.parent)

    def test_cloned_without_git_lfs(self, copy, refused, kind):
        path = copy(kind) / WEIGHTS
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
        assert "git lfs pull" in refused(path.parent)

    @pytest.mark.parametrize("name", ["config.json", "tokenizer.json", WEIGHTS])
    def test_a_link_out_of_the_folder(self, copy, refused, tmp_path, kind, name):
        path = copy(kind) / name
        path.symlink_to(path.rename(tmp_path / name))
        assert f"{path} is a link that leads out" in refused(path.parent)


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module.", "module._orig_mod."])
def test_compiled_or_distributed_weights_loaded_plainly(tfm, copy, originals, tmp_path, wrapper):
    def wrap(tensors):
        tensors.update({wrapper + name: tensors.pop(name) for name in list(tensors)})

    edit_tensors((folder := copy("hf")) / WEIGHTS, wrap)
    assert tfm("export", folder, "-o", tmp_path / "wrapped").code == 0
    assert tfm("export", originals / "hf", "-o", tmp_path / "plain").code == 0
    assert (tmp_path / "wrapped" / WEIGHTS).read_bytes() == (
        tmp_path / "plain" / WEIGHTS
    ).read_bytes()


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("hf", {"model_type": "bart"}, "model_type 'bart' is not supported. tfm supports: gpt2"),
        ("hf", {"model_type": None}, "model_type 'null' is not supported"),
        ("hf", {"model_type": ["llama"]}, "model_type"),
        ("hf", {"architectures": ["LlamaForTokenClassification"]}, "supports: LlamaForCausalLM"),
        ("hf", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "no remote code"),
        ("hf", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("hf", {"hidden_act": "mish"}, "hidden_act 'mish' is not supported. tfm supports: relu"),
        (
            "hf",
            {"rope_scaling": {"type": "yarn"}},
            "'yarn' is not supported. tfm supports: default",
        ),
        ("hf", {"rope_parameters": {"rope_type": "llama3"}}, "lacks factor"),
        ("hf", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("hf", {"rope_parameters": 3}, "rope_parameters"),
        ("hf", {"use_sliding_window": True}, "use_sliding_window"),
        ("hf", {"layer_types": ["sliding_attention"]}, "layer_types 'sliding_attention'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("bert", {"position_embedding_type": "relative_key"}, "tfm supports: absolute"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("hf", {"hidden_size": None}, "hidden_size is missing"),
        ("hf", {"hidden_size": "wide"}, "hidden_size"),
        ("hf", {"num_attention_heads": 0}, "num_attention_heads"),
        ("hf", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("hf", {"vocab_size": 10**12}, "vocab_size"),
        ("hf", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("gpt2", {"n_positions": 16_000_000, "n_embd": 65_536}, "GB of memory"),
        ("hf", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ("hf", {"tfm_format_version": 2}, "Upgrade tfm"),
        ("hf", {"tfm_format_version": "1"}, "tfm_format_version"),
    ],
)
def test_an_unsupported_or_absurd_config(copy, refused, kind, changes, words):
    edit_json((folder := copy(kind)) / "config.json", **changes)
    message = refused(folder)
    assert words in message and str(folder) in message


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000], ids=len)
@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", INDEX],
)
def test_a_damaged_json_file(copy, refused, name, text):
    (path := copy("sharded") / name).write_text(text)
    assert f"{path} is damaged" in refused(path.parent)


@pytest.mark.parametrize(
    "shard", ["../hf/model.safetensors", "ABSOLUTE", "..\\x.safetensors", "x.bin", 7]
)
def test_an_index_cannot_name_a_file_outside_the_folder(copy, refused, shard):
    outside, folder = copy("hf") / WEIGHTS, copy("sharded")
    edit_json(folder / INDEX, weight_map={"x": str(outside) if shard == "ABSOLUTE" else shard})
    assert "not a .safetensors file in the same folder" in refused(folder)


def test_a_shard_that_is_missing_or_doubled_or_a_link(copy, refused, tmp_path):
    folder = copy("sharded")
    first, second, *_ = sorted(folder.glob("model-*"))
    moved = second.rename(tmp_path / "moved")
    assert f"{second} is missing" in refused(folder)
    second.symlink_to(moved)
    assert f"{second} is a link that leads out" in refused(folder)
    second.unlink()
    shutil.copy(first, second)
    assert "is in both" in refused(folder)


def test_a_link_that_leads_round_in_a_circle(copy, refused):
    (path := copy("hf") / WEIGHTS).unlink()
    path.symlink_to(path)
    assert f"{path.parent} has no {WEIGHTS}" in refused(path.parent)


def test_quantised_numbers(copy, refused):
    whole = {NORM["hf"]: torch.ones(32, dtype=torch.int8)}
    edit_tensors((folder := copy("hf")) / WEIGHTS, lambda t: t.update(whole))
    assert f"stores {NORM['hf']} as I8. tfm supports: F32, F16, BF16" in refused(folder)


def test_pickled_weights_are_never_opened(copy, refused):
    (path := copy("hf") / WEIGHTS).rename(path.with_name("pytorch_model.bin"))
    assert "does not open pytorch_model.bin" in refused(path.parent)


def test_a_tokenizer_that_is_missing_or_too_large(copy, refused):
    folder = copy("hf")
    train_bpe([TEXT, "other words entirely, with quite unusual pairs"], 400).save(
        folder / "tokenizer.json"
    )
    assert "tokens and the model knows" in refused(folder)
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in refused(folder)


def test_an_absurd_model_is_refused_under_a_cap_on_memory_and_time(tfm_process, copy, tmp_path):
    resource = pytest.importorskip("resource")
    edit_json((folder := copy("gpt2")) / "config.json", n_embd=8192, n_layer=512)
    result = tfm_process(
        *("export", folder, "-o", tmp_path / "out", "--format", "hf"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
        timeout=120,
    )
    assert "GB of memory" in refusal(result)


def test_a_newly_trained_tokenizer_exported_to_gguf(tfm, tmp_path):
    pytest.importorskip("gguf")
    text = TEXT + "  It's 1999; DON'T\r\n\r\n\tmow the (grass)!  Привет 草地 🙂 <|endoftext|> \\n  "
    tokenizer = train_bpe([text], 400)
    network = tiny_network(vocab_size=tokenizer.vocab_size, width=32, context=256)
    save_model(Model(network, tokenizer), tmp_path / "run")
    assert tfm("export", tmp_path / "run", "-o", tmp_path / "m.gguf", "--dtype", "f32").code == 0
    unseen = text + "Zebras\u00a0graze…  \x00\x1b[0m 12345 ñ\n"
    assert llama_cpp.tokenize(tmp_path / "m.gguf", unseen) == tokenizer.encode(unseen)

    ids, network = tokenizer.encode("The grass was"), load_model(tmp_path / "run", "cpu").network
    for _ in range(8):
        ids.append(int(network(torch.tensor([ids]))[0, -1].argmax()))
    assert "The grass was" + llama_cpp.greedy(
        tmp_path / "m.gguf", "The grass was", 8
    ) == tokenizer.decode(ids)
