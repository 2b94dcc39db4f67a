"""A PEFT adapter folder gives the logits that peft gives."""

import shutil

import pytest
import torch

from tests.support import fake_hub
from tests.support.checkpoints import edit_json, edit_tensors, refusal, tiny_checkpoint
from tests.support.pretrained import load_reference
from tfm.model.storage.loading import load_model

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.randint(5, 300, (2, 20), generator=torch.Generator().manual_seed(0))
ALL = {"target_modules": "all-linear"}
TIED = {"ensure_weight_tying": True}
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.self_attn.v_proj": 30}}
ADAPTERS = [
    ("llama", {}, {}),
    ("llama", {}, ALL | PATTERNS | {"use_rslora": True}),
    ("llama", {}, {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
    ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "q_proj"]}),
    ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
    ("gpt2", {}, ALL | {"bias": "all", "use_dora": True}),
    ("gpt_neox", {}, {"modules_to_save": ["lm_head", "embed_out"]}),
    ("t5", {"feed_forward_proj": "gated-gelu"}, ALL),
    ("llama", {}, {"velora_config": {"num_groups": 2, "init_type": "random"}}),
    ("llama", {}, {"monteclora_config": peft.MontecloraConfig()}),
    ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]} | TIED),
    ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]} | TIED),
    ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]}),
    ("llama", {"pad_token_id": 0}, {"task_type": "SEQ_CLS"}),
    ("roberta", {}, {"task_type": "SEQ_CLS"}),
    ("distilbert", {}, {"task_type": "TOKEN_CLS", "target_modules": ["q_lin"]}),
]


def tiny_adapter(folder, base, options, more_tokens=0):
    """Returns peft's own model."""
    head = {"SEQ_CLS": "Sequence", "TOKEN_CLS": "Token"}.get(options.get("task_type"))
    model = load_reference(base)
    if head:
        kind = getattr(transformers, f"AutoModelFor{head}Classification")
        model = kind.from_pretrained(base, num_labels=3)
    if more_tokens:
        model.resize_token_embeddings(model.config.vocab_size + more_tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    with torch.no_grad():
        for weight in model.parameters():  # as made, an adapter changes nothing
            weight.add_(0.1 * torch.randn_like(weight) * weight.requires_grad)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def assert_same(name, reference):
    network = load_model(name, "cpu").network
    if network.config.architecture == "encoder-decoder":
        ours = network(IDS, memory=network.encode(IDS))
        theirs = reference(input_ids=IDS, decoder_input_ids=IDS)
    else:
        ours, theirs = network(IDS), reference(input_ids=IDS)
    torch.testing.assert_close(ours, theirs.logits, atol=5e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "settings", "options"), ADAPTERS)
def test_logits_equal_those_of_peft(tmp_path, model_type, settings, options):
    base = tiny_checkpoint(tmp_path / "base", model_type, **settings)
    assert_same(tmp_path / "adapter", tiny_adapter(tmp_path / "adapter", base, options))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["shared", "q"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["shared"]},
    ],
    ids=str,
)
def test_an_adapter_on_one_use_of_t5s_table_is_refused(tfm, tmp_path, options):
    tiny_adapter(tmp_path / "adapter", tiny_checkpoint(tmp_path / "base", "t5"), options)
    assert "token table" in " ".join(refusal(tfm("generate", tmp_path / "adapter", "The")).split())


@pytest.fixture
def adapter(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", "llama", tie_word_embeddings=True)
    return tmp_path / "adapter", tiny_adapter(tmp_path / "adapter", base, {}, more_tokens=2)


def test_its_own_tokens_and_template_reach_every_command(tfm, adapter, tmp_path):
    folder, reference = adapter
    tokenizer = load_model(tmp_path / "base").tokenizer
    tokenizer.backend.add_tokens(["zebra", "yak"])
    tokenizer.save(folder / "tokenizer.json")
    (folder / "chat_template.jinja").write_text("own")
    assert tfm("export", folder, "-o", tmp_path / "merged").code == 0
    assert_same(tmp_path / "merged", reference)
    assert load_model(tmp_path / "merged").chat_template == "own"
    zebra = tfm("tokenize", "--tokenizer", folder, "--text", "zebra", "--ids").out
    assert int(zebra) == tokenizer.vocab_size
    assert "Llama" in tfm("info", folder).out
    assert tfm("generate", folder, "The", "--max-tokens", 2).code == 0


def test_an_adapter_and_its_base_on_the_hub(adapter, tmp_path, monkeypatch):
    folder, reference = adapter
    edit_json(folder / "adapter_config.json", base_model_name_or_path="someone/base")
    with fake_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.models |= {"someone/base": tmp_path / "base", "someone/tuned": folder}
        assert_same("someone/tuned", reference)
        hub.requests.clear()
        assert_same("someone/tuned", reference)
        assert hub.requests == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3' is not supported"),
        ({"init_lora_weights": "pissa"}, "merge_and_unload"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone/away"}, "/gone/away does not exist"),
        ({"lora_alpha": "much"}, "damaged lora_alpha"),
        ({"task_type": "TOKEN_CLS"}, "makes Llama a tagger"),
        ({"peft_type": "PROMPT_TUNING"}, "cannot be merged"),
        ({"alora_invocation_tokens": [1]}, "cannot be merged"),
        ({"without": ["peft_type"], "lora_parameters": {"rank": 2}}, "mlx_lm.fuse"),
    ],
)
def test_an_unsupported_adapter(tfm, adapter, changes, words):
    edit_json(adapter[0] / "adapter_config.json", **changes)
    assert words in refusal(tfm("generate", adapter[0], "The"))


def test_weights_that_do_not_fit(tfm, adapter, tmp_path):
    folder, weights = adapter[0], adapter[0] / "adapter_model.safetensors"
    edit_tensors(weights, lambda t: [t.pop(name) for name in list(t) if "lora" not in name])
    for settings, words in [
        ({"hidden_size": 16}, "another size"),
        ({"num_hidden_layers": 1}, "which the base model does not have"),
    ]:
        shutil.rmtree(tmp_path / "base")
        tiny_checkpoint(tmp_path / "base", "llama", **settings)
        assert words in refusal(tfm("generate", folder, "The"))
    edit_tensors(weights, lambda tensors: tensors.popitem())
    assert "no matching lora_A and lora_B" in refusal(tfm("generate", folder, "The"))
    weights.rename(folder / "adapter_model.bin")
    assert "pickle" in refusal(tfm("generate", folder, "The"))
