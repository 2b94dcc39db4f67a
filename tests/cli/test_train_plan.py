"""Before the first step, tfm shows what will be learned, or refuses what cannot be."""

import json

import pytest
import tokenizers

from tests.support.labels import write_table
from tests.support.models import tiny_network
from tests.support.training import write_text
from tfm.model.storage.run import Model, save_model
from tfm.tokenizer.tokenizer import SpecialTokens, Tokenizer


def chat(*texts, **last):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


@pytest.fixture
def dry_run(tfm, tmp_path):
    def run(records, *flags):
        path = tmp_path / "records.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return tfm("train", path, "--dry-run", "--steps", 1, *flags)

    return run


def scored(done):
    assert done.code == 0, done.err
    return [piece["text"] for piece in json.loads(done.out)["example"] if piece["scored"]]


def test_a_dry_run_shows_the_fields_and_an_example_and_writes_nothing(dry_run, tmp_path):
    records = [{"id": n, "question": f"Who is guest {n}?", "answer": "Ada."} for n in range(20)]
    done = dry_run(records, "-o", tmp_path / "run")
    rows = {line[:12].strip(): line[12:] for line in done.out.splitlines()}
    assert "learns to answer" in done.out and "[[Ada.<|endoftext|>]]" in done.out
    assert "question" in rows["Fields"] and "answer" in rows["Fields"] and "id" in rows["Left out"]
    assert done.code == 0 and not (tmp_path / "run").exists()


def test_a_dry_run_leaves_an_old_run_alone(tfm, tmp_path):
    command = ("train", write_text(tmp_path), "-o", tmp_path / "run", "--steps", 1, "--width", 16)
    tfm(*command)
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}
    assert tfm(*command, "--dry-run", "--force", "--seed", 1).code == 0
    assert {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")} == before


def test_an_answer_that_is_marked_bad_is_read_but_not_learned(dry_run):
    records = [chat(f"Hello {n}", "Go away.", "Again?", "Welcome.") for n in range(20)]
    for record in records:
        record["messages"][1]["weight"] = 0
    done = dry_run(records, "--json")
    assert scored(done) == ["Welcome.<|endoftext|>"] and "Go away." in done.out


def test_an_end_marker_in_an_answer_is_learned_as_one_end_token(dry_run):
    records = [{"prompt": f"Hello {n}", "completion": "Hi.<|endoftext|>"} for n in range(20)]
    done = dry_run(records, "--json")
    data = json.loads(done.out)["data"]
    assert scored(done) == ["Hi.<|endoftext|>"] and data["train_bytes"] == 4 * data["documents"]


def test_a_conversation_that_is_marked_bad_is_left_out_and_counted(dry_run):
    records = [chat(f"Hello {n}", "Hi.") | {"label": True} for n in range(20)]
    records += [chat(f"Help {n}", "Go away.") | {"label": False} for n in range(30)]
    done = dry_run(records, "--json")
    data = json.loads(done.out)["data"]
    assert data["documents"] + data["valid_documents"] == 20 and "30 conversations" in done.err


def test_empty_cells_of_a_sheet_cost_only_their_rows(tfm, tmp_path):
    rows = [(n, f"Who is guest {n}?", "Ada.") for n in range(20)]
    rows += [(20, "Who else?", ""), (21, "", "Nobody."), (22, "", "")]
    sheet = write_table(tmp_path / "faq.csv", rows, ("id", "question", "answer"))
    done = tfm("train", sheet, "--dry-run", "--steps", 1, "--json", columns=300)
    data = json.loads(done.out)["data"]
    assert data["documents"] + data["valid_documents"] == 20
    assert all(fact in done.err for fact in ("2 conversations", "record 21", "record 22"))


def test_reasoning_that_the_template_would_drop_is_refused(dry_run):
    records = [chat(f"Hello {n}", "Hi.", reasoning_content="They greet me.") for n in range(20)]
    assert "--ignore-fields reasoning_content" in dry_run(records).err
    done = dry_run(records, "--ignore-fields", "reasoning_content", "--json")
    assert scored(done) == ["Hi.<|endoftext|>"]


def test_a_tool_call_that_the_template_cannot_lay_out_is_skipped_and_counted(dry_run):
    call = {"type": "function", "function": {"name": "clock", "arguments": {}}}
    records = [chat(f"Hello {n}", "Hi.") for n in range(20)] + [
        chat("Time?", "", tool_calls=[call])
    ]
    done = dry_run(records, "--json")
    data = json.loads(done.out)["data"]
    assert data["documents"] + data["valid_documents"] == 20 and "tools" in done.err


def test_targets_that_the_tokenizer_cannot_spell_are_refused(tfm, tmp_path):
    pieces = ["<unk>", "</s>", "▁", *"abc0123456789"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.add_special_tokens(pieces[:2])
    network = tiny_network(architecture="encoder-decoder", vocab_size=len(pieces), context=32)
    save_model(Model(network, Tokenizer(backend, SpecialTokens(bos=1, eos=1))), tmp_path / "base")
    command = ("train", "--pairs", tmp_path / "a.tsv", "--from", tmp_path / "base", "--dry-run")
    (tmp_path / "a.tsv").write_text("".join(f"a {n}\t{{b < {n}}}\n" for n in range(30)))
    done = tfm(*command, "--steps", 1)
    assert done.code == 1 and "{ < }" in done.err
    (tmp_path / "a.tsv").write_text("".join(f"a < {n}\tb {n}\n" for n in range(30)))
    done = tfm(*command, "--steps", 1)
    assert done.code == 0 and "sources: <" in done.err


@pytest.mark.parametrize(
    ("line", "code", "named"),
    [("scale_scores = false", 0, ""), ("norm_eps = 0.1", 2, "cannot set it")],
)
def test_a_models_setting_in_toml_is_taken_or_explained(tfm, tmp_path, line, code, named):
    (tmp_path / "a.toml").write_text(line)
    flags = ("--config", tmp_path / "a.toml", "--dry-run", "--steps", 1, "--json")
    done = tfm("train", write_text(tmp_path), *flags)
    assert done.code == code and named in done.err
    assert code or json.loads(done.out)["model"]["scale_scores"] is False
