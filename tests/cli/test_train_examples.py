"""Training on conversations and on lists."""

import json
import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.support.models import tiny_network
from tests.support.pretrained import SMOL_INSTRUCT, pretrained_folder
from tests.support.training import TINY, config, same_files, write_text
from tfm.model import api
from tfm.model.data.batches import IGNORED
from tfm.model.data.conversations import conversation_rows
from tfm.model.data.examples import Examples
from tfm.model.data.items import Items
from tfm.model.inference.chat import ChatTemplate, simple_template
from tfm.model.storage.locate import load_tokenizer
from tfm.model.training.loss import Loss
from tfm.tokenizer.bpe import train_bpe
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.conversations import Conversation

ANIMALS = {"cow": "Moo.", "dog": "Woof.", "cat": "Miaow.", "duck": "Quack."}


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def chats(tmp_path):
    exchanges = [(f"Say {n}, {a}?", sound) for a, sound in ANIMALS.items() for n in range(20)]
    return write_records(tmp_path / "chats.jsonl", [{"messages": turns(*e)} for e in exchanges])


@pytest.fixture
def names(tmp_path):
    draw = random.Random(0)
    items = [
        "".join(draw.choice("бвгд") + draw.choice("аоу") for _ in range(draw.randint(2, 3)))
        for _ in range(600)
    ]
    (tmp_path / "names.txt").write_text("\n".join(items), encoding="utf-8")
    return tmp_path / "names.txt"


@pytest.mark.slow
def test_from_a_text_file_to_a_model_that_chats(tfm, tmp_path, chats, run):
    base = tmp_path / "base"
    tfm("train", write_text(tmp_path), "-o", base, "--steps", 10, "--context", 64, "--width", 32)
    flags = ("--steps", 120, "--batch-tokens", 256, "--lr", 0.01, "--system", "Be a {{ farm }}.")
    done = tfm("train", chats, "-o", run, "--from", base, *flags)
    assert done.code == 0 and "gets a simple one" in done.err
    assert "Be a {{ farm }}." in done.err and ".<|endoftext|>]]" in done.err
    assert done.out.count("Given") == done.out.count("Before") == done.out.count("After") == 3
    answer = tfm("generate", run, "Say 7, duck?", "--chat", "--temperature", 0)
    assert answer.out.strip() == "Quack."


def test_what_conversations_teach_is_kept_though_validation_gets_worse(tfm, tmp_path, chats, run):
    base = tmp_path / "base"
    tfm("train", chats, "-o", base, "--steps", 60, "--batch-tokens", 256, "--width", 32)
    new = [{"messages": turns(f"Say {n}, cow?", "Quack.")} for n in range(20)]
    flags = ("--from", base, "--valid", chats, "--steps", 40, "--lr", 0.01)
    done = tfm("train", write_records(tmp_path / "new.jsonl", new), "-o", run, *flags)
    assert "Overfitted" in done.out and "best weights" not in done.out
    answers = [tfm("generate", m, "Say 7, cow?", "--chat", "--temperature", 0) for m in (base, run)]
    assert [answer.out.strip() for answer in answers] == ["Moo.", "Quack."]
    shown = json.loads(tfm("info", run, "--json").out)["bits_per_byte"]
    assert shown == pytest.approx(float(done.out.partition("Result")[2].split()[0]), abs=1e-3)


def test_validation_loss_is_that_of_the_answers_each_conversation_alone(tfm, tmp_path, chats, run):
    held = [turns("Say 1, cow?", "Moo.", "And a cat?", "Miaow."), turns("Hm?", "Woof woof.")]
    valid = write_records(tmp_path / "valid.jsonl", [{"messages": m} for m in held])
    flags = ("--valid", valid, "--steps", 5, "--precision", "float32", "--json", *TINY)
    end = json.loads(tfm("train", chats, "-o", run, *flags).out)
    model, losses = api.load(run, "cpu"), []
    for messages in held:
        ids, scored = [], []
        for question, answer in zip(messages[::2], messages[1::2], strict=True):
            gap = "\n" * bool(ids)
            prompt = model.tokenizer.encode(f"{gap}User:\n{question['content']}\nAssistant:\n")
            reply = [*model.tokenizer.encode(answer["content"]), model.tokenizer.specials.eos]
            ids, scored = ids + prompt + reply, scored + [False] * len(prompt) + [True] * len(reply)
        logits = model.network(torch.tensor([ids[:-1]]))[0]
        each = F.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
        losses += each[torch.tensor(scored[1:])].tolist()
    assert end["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize("layout", [{}, {"positions": "learned", "kv_heads": 1}])
def test_regrouping_rows_changes_neither_the_loss_nor_the_gradients(layout):
    network, start = tiny_network(context=64, **layout), list(range(30))
    rows = [([*start, n, *range(n)], [False] * 32 + [True] * (n - 1)) for n in [3, 4, 5] * 3 + [30]]
    batch, results = next(Examples.of(rows).in_order(999)), []
    regrouped = [part.with_shared_prefix() for part in batch.by_length()]
    for parts in ([batch], regrouped):
        loss = sum(map(Loss(network, kernels=False), parts))
        gradients = torch.autograd.grad(loss, list(network.parameters()))
        results.append(torch.cat([loss[None], *(gradient.flatten() for gradient in gradients)]))
    assert [(*part.ids.shape, part.shared_prefix) for part in regrouped] == [
        (9, 35, 30),
        (1, 60, 0),
    ]
    assert torch.allclose(*results, atol=1e-4, rtol=1e-4)


def test_a_long_conversation_is_cut_at_a_turn_or_skipped():
    tokenizer, notices = train_bpe(["x"], 257), []
    template = ChatTemplate(simple_template(tokenizer), tokenizer)
    chats = [turns("a", "b"), turns("a", "b", "c", "d" * 30), turns("a", "b" * 30)]
    rows = list(conversation_rows(map(Conversation, chats), template, 45, notices.append))
    assert [tokenizer.decode(ids) for ids, _ in rows] == [
        "User:\na\nAssistant:\nb<|endoftext|>"
    ] * 2
    assert "2 of 3 conversations" in notices[0] and "1 cut" in notices[0] and "1 skip" in notices[0]


@pytest.mark.pretrained
def test_a_templated_record_gives_the_row_of_its_messages(tmp_path):
    folder = pretrained_folder(SMOL_INSTRUCT, weights=False)
    source = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    template, notices = ChatTemplate(source, load_tokenizer(str(folder))), []
    messages = [
        {"role": "system", "content": "Hm."},
        *turns("Hi", "Héllo 🙂", "And?", "That is all."),
    ]
    text = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    path = write_records(tmp_path / "chats.jsonl", [{"text": text}])
    ((ids, mask),) = conversation_rows(Corpus([path]).conversations(), template, 99, notices.append)
    assert [(ids, mask)] == list(conversation_rows([Conversation(messages)], template, 99))
    scored = template.tokenizer.decode(np.array(ids)[mask].tolist())
    assert scored == "Héllo 🙂<|im_end|>That is all.<|im_end|>" and "special tokens" in notices[0]


def test_a_template_that_fails_names_the_record(tfm, tmp_path, chats, run):
    base = tmp_path / "base"
    tfm("train", chats, "-o", base, "--steps", 1, *TINY)
    refusal = "{% if '13, dog' in messages[0].content %}{{ raise_exception('No') }}{% endif %}"
    stored = config(base) | {"chat_template": refusal + config(base)["chat_template"]}
    (base / "config.json").write_text(json.dumps(stored))
    done = tfm("train", chats, "-o", run, "--from", base, "--steps", 1)
    assert done.code == 1 and "chats.jsonl, record 34" in done.err and not run.exists()


@pytest.mark.parametrize(
    ("data", "flags", "named"),
    [
        ("names", ("--system", "Hi"), "--system is for"),
        ("names", ("--split-tokens", 0.1), "running text"),
        ("names", ("--context", 2), "longer than the context of 2"),
        ("chats", ("--context", 4), "longer than the context of 4"),
        ("chats", ("--valid", __file__), "is not conversations"),
    ],
)
def test_what_does_not_suit_the_data_is_refused(tfm, request, run, data, flags, named):
    done = tfm("train", request.getfixturevalue(data), "-o", run, "--steps", 1, *flags)
    assert done.code and named in done.err and not run.exists()


def test_questions_that_follow_a_greeting_are_shown(tfm, tmp_path, run):
    greeting = {"role": "assistant", "content": "Welcome."}
    records = [{"messages": [greeting, *turns(f"Say {n}?", "No.")]} for n in range(20)]
    chats = write_records(tmp_path / "greeted.jsonl", records)
    end = json.loads(tfm("train", chats, "-o", run, "--steps", 1, "--json", *TINY).out)
    assert {(e["prompt"][:4], e["reference"]) for e in end["examples"]} == {("Say ", "No.")}


def test_one_conversation_is_too_few(tfm, tmp_path, run):
    one = write_records(tmp_path / "one.jsonl", [{"messages": turns("Hi", "Hello")}])
    done = tfm("train", one, "-o", run, "--steps", 1)
    assert done.code == 1 and "too few" in done.err


@pytest.mark.parametrize("data", ["chats", "names"])
def test_a_resumed_run_equals_a_whole_one(tfm, request, tmp_path, run, data):
    flags = (request.getfixturevalue(data), "--steps", 30, "--accumulate", 2, *TINY)
    assert tfm("train", *flags, "-o", tmp_path / "whole").code == 0
    tfm("train", *flags, "-o", run, "--stop-after", 7)
    assert tfm("train", "--resume", run).code == 0 and same_files(run, tmp_path / "whole")


def test_a_list_is_learned_letter_by_letter(tfm, names, run):
    done = tfm("train", names, "-o", run, "--steps", 60, "--batch-tokens", 512, "--json")
    end, data = json.loads(done.out), config(run)["training"]["data"]
    assert "as a list" in done.err and data["format"] == "lines"
    assert data["documents"] + data["valid_documents"] == 600
    assert (config(run)["model"]["vocab_size"], config(run)["model"]["context"]) == (257 + 7, 8)
    # An item holds ln 2 + 2.5 ln 12 = 6.9 nats in 6 tokens, so the best possible is 1.15.
    assert 1.1 < end["loss"] < 1.35
    assert sum(len(example["output"]) in (4, 6) for example in end["examples"]) >= 6


@pytest.mark.parametrize("kind", [Examples, Items])
def test_an_epoch_has_each_example_once_and_little_padding(kind):
    lengths = [*np.random.default_rng(0).integers(2, 12, 400).tolist(), 90]
    rows = [([number] * n, [False] + [True] * (n - 1)) for number, n in enumerate(lengths)]
    data, batches = kind.of(rows), []
    while sum(batch.count for batch in batches) < data.targets:
        batches.append(data.batch(0, len(batches), 500))
    targets = torch.cat([batch.targets.flatten() for batch in batches])
    assert (targets[targets != IGNORED].bincount() + 1).tolist() == lengths
    assert (targets == IGNORED).float().mean() < 0.2


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("positions", ["rotary", "learned", "sinusoidal", "relative"])
def test_packed_items_have_the_loss_of_each_alone(positions, kernels):
    network, draw = tiny_network(context=12, positions=positions), np.random.default_rng(0)
    rows = [
        (draw.integers(50, size=n).tolist(), [False] * (1 + n // 5) + [True] * (n - 1 - n // 5))
        for n in draw.integers(2, 13, 30)
    ]
    alone = 0.0
    for ids, mask in rows:
        logits = network(torch.tensor([ids[:-1]]))[0]
        each = F.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
        alone += each[torch.tensor(mask[1:])].sum().item()
    batch, loss = Items.of(rows).batch(0, 0, 999), Loss(network, kernels=kernels)
    assert len(batch.ids) <= 4
    assert sum(map(loss, batch.split(2))).item() == pytest.approx(alone, rel=1e-5)
