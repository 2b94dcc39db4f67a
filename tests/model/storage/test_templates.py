"""The token that a chat template puts after an answer ends generation, in tfm and its exports."""

import json

import pytest
import tokenizers

from tests.support.checkpoints import tiny_checkpoint
from tests.support.models import tiny_tokenizer
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import save_model

END = tiny_tokenizer().vocab_size


def base_model(folder, after_answer, special=True):
    """Its configs name only <|endoftext|> as an end."""
    tiny_checkpoint(folder, "llama", vocab_size=END + 2)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken(t, special=special) for t in ("<done>", "<turn>")])
    backend.save(str(folder / "tokenizer.json"))
    turns = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}AFTER{% endfor %}"
    template = turns + "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    (folder / "chat_template.jinja").write_text(template.replace("AFTER", after_answer))
    return folder


@pytest.mark.parametrize(
    ("after_answer", "special", "ends"),
    [
        ("<done>\n", True, (END,)),
        (" <done>", False, (END,)),
        ("{{ eos_token }}<done>", True, ()),
        ("\n\n", True, ()),
        ("{{ 1 / 0 }}", True, ()),
    ],
)
def test_which_token_ends_a_turn(tmp_path, after_answer, special, ends):
    model = load_model(base_model(tmp_path, after_answer, special), "cpu")
    assert (model.tokenizer.specials.eos, model.tokenizer.specials.extra_eos) == (0, ends)


def test_an_adapter_for_peft_says_where_its_answers_end(tfm, tmp_path):
    chats = tmp_path / "chats.jsonl"
    chats.write_text("".join(f'{{"prompt": "{n}?", "completion": "No {n}."}}\n' for n in range(20)))
    base, run, out = base_model(tmp_path / "base", "<done>\n"), tmp_path / "run", tmp_path / "out"
    trained = tfm("train", chats, "--from", base, "--lora", 2, "--steps", 1, "-o", run)
    assert trained.code == 0, trained.err
    shown = tfm("export", run, "-o", out, "--format", "peft", columns=200).out
    ends = json.loads((out / "generation_config.json").read_text())["eos_token_id"]
    assert END in ends and f"eos_token_id={ends}" in shown


def test_a_run_that_did_not_record_it_stops_in_every_export(tfm, tmp_path):
    gguf = pytest.importorskip("gguf")
    run = tmp_path / "run"
    save_model(load_model(base_model(tmp_path / "base", "<done>\n"), "cpu"), run)
    config = json.loads((run / "config.json").read_text())
    config["special_tokens"]["extra_eos"] = []
    (run / "config.json").write_text(json.dumps(config))
    for format in ("hf", "ollama"):
        assert tfm("export", run, "-o", tmp_path / format, "--format", format).code == 0
    assert END in json.loads((tmp_path / "hf/generation_config.json").read_text())["eos_token_id"]
    assert 'stop """<done>"""' in (tmp_path / "ollama/Modelfile").read_text()
    fields = gguf.GGUFReader(tmp_path / "ollama/model.gguf").fields
    assert fields["tokenizer.ggml.eot_token_id"].contents() == END
