"""`tfm evaluate` gives figures that mean what they say."""

import dataclasses
import gzip
import json
from pathlib import Path

import pytest
import sacrebleu
import tokenizers
import torch

from tests.support.generating import reciting_model
from tests.support.models import tiny_model, tiny_network, tiny_tokenizer
from tests.support.training import TINY, config, sentences
from tfm.model.data.spelling import unknown_characters
from tfm.model.evaluation.translation import score_translations, with_references
from tfm.model.storage.run import Model, save_model
from tfm.tokenizer.tokenizer import Tokenizer


def training_of(format="text", **given):
    """What a run records. Release 1 recorded no format."""
    stored = config(Path(__file__).parent.parent / "fixtures" / "run-v1" / "text")["training"]
    return stored | {
        "data": stored["data"] | ({"format": format} if format else {}),
        "given": given,
    }


def result(done):
    assert done.code == 0, done.err
    return json.loads(done.out)


@pytest.mark.parametrize(
    ("output", "reference", "name"),
    [
        ("今天的天气非常好，我们去公园吧。", "今天的天气很好，我们去公园吧。", "zh"),
        ("今日は天気がとても良いですね。", "今日は天気がとてもいいですね。", "char"),
        ("วันนี้อากาศดีมากเลย", "วันนี้อากาศดีมากครับ", "char"),
        ("Der Mann aus 北京 mäht das hohe Gras.", "Der Mann aus 北京 mäht das Gras.", "13a"),
    ],
)
def test_bleu_cuts_words_as_suits_the_script(output, reference, name):
    scores = score_translations([output], [[reference]])
    assert f"tok:{name}|" in scores["signature"]
    assert (
        scores["bleu"] == sacrebleu.corpus_bleu([output], [[reference]], tokenize=name).score > 50
    )


def test_the_choice_of_bleu_tokenizer_is_announced_and_can_be_overruled(tfm, tmp_path):
    ids = [tiny_tokenizer().specials.bos, *tiny_tokenizer().encode("一字百黑")]
    save_model(
        reciting_model(ids, architecture="encoder-decoder", encoder_layers=1), tmp_path / "m"
    )
    (tmp_path / "pairs.tsv").write_text("The dog\t一字百黑\n", encoding="utf-8")
    command = (
        "evaluate",
        tmp_path / "m",
        "--pairs",
        tmp_path / "pairs.tsv",
        "--no-header",
        "--json",
    )
    done = tfm(*command)
    assert result(done)["bleu"] == pytest.approx(100) and "--bleu-tokenizer" in done.err
    assert result(tfm(*command, "--bleu-tokenizer", "13a"))["bleu"] is None
    refused = tfm(*command, "--context", 4)  # it would have no effect
    assert refused.code == 2 and "--context" in refused.err


def latin_only(model):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["[UNK]", "<eos>"])
    return Tokenizer(backend)


VOCABULARY = {"[UNK]": 0, "<eos>": 1, "a": 2, "b": 3}


@pytest.mark.parametrize(
    "model",
    [
        tokenizers.models.WordPiece(VOCABULARY),
        tokenizers.models.Unigram([(token, -1.0) for token in VOCABULARY], 0),
        tokenizers.models.BPE(VOCABULARY, []),  # it drops what it does not know
    ],
    ids=lambda model: type(model).__name__,
)
def test_the_unknown_share_counts_characters(model):
    unknown = unknown_characters(latin_only(model), ["a b\n", "ไทย a ไทย b"])
    assert (unknown.share, unknown.commonest) == (6 / 10, "ไ ท ย")


def test_unknown_text_does_not_score_well_in_silence(tfm, tmp_path):
    tokenizer = latin_only(tokenizers.models.WordPiece(VOCABULARY))
    save_model(Model(tiny_network(vocab_size=4), tokenizer), tmp_path / "m")
    command = ("evaluate", tmp_path / "m", "-")
    done = tfm(*command, "--json", stdin="a ไทย " * 9)
    assert result(done)["unknown_share"] == 0.75 and "Warning: 75.0% of the char" in done.err
    assert "unknown" in tfm(*command, stdin="a ไทย " * 9).out
    known = tfm(*command, "--json", "--no-kernels", "--threads", 1, stdin="a b " * 9)
    assert (result(known)["unknown_share"], known.err) == (0, "")


@torch.no_grad()
def summed_loss(model, before, scored):
    ids = torch.tensor([[*before, *scored]])
    losses = torch.nn.functional.cross_entropy(
        model.network(ids)[0, :-1], ids[0, 1:], reduction="none"
    )
    return losses[-len(scored) :].sum().item()


def test_a_conversation_is_scored_on_its_answers_and_their_ends(tfm, tmp_path):
    model = tiny_model(context=128)
    save_model(model, tmp_path / "m")
    talks = [["The dog?", "It bites.", "The man?", "He mows the grass."], ["Hi", "No."]]
    with (tmp_path / "chats.jsonl").open("w", encoding="utf-8") as file:
        for talk in talks:
            turns = zip(["user", "assistant"] * 2, talk, strict=False)
            messages = [{"role": role, "content": text} for role, text in turns]
            file.write(json.dumps({"messages": messages}) + "\n")
    encode, eos, total, scored = model.tokenizer.encode, model.tokenizer.specials.eos, 0.0, []
    for talk in talks:
        ids = []
        for question, answer in zip(talk[::2], talk[1::2], strict=True):
            ids += encode("\n" * bool(ids) + f"User:\n{question}\nAssistant:\n")
            total += summed_loss(model, ids, new := [*encode(answer), eos])
            ids, scored = ids + new, scored + new
    done = tfm("evaluate", tmp_path / "m", tmp_path / "chats.jsonl", "--json")
    assert result(done)["tokens"] == len(scored) and "no chat template" in done.err
    assert result(done)["loss"] == pytest.approx(total / len(scored), abs=1e-4)
    shown = tfm("evaluate", tmp_path / "m", tmp_path / "chats.jsonl", "--json", "--surprise")
    assert result(shown)["surprise"]["ids"] == scored


@pytest.mark.parametrize("recorded", ["lines", "text", None])
def test_a_list_is_scored_in_the_format_that_the_run_recorded(tfm, tmp_path, recorded):
    training = training_of(recorded)
    model, items = dataclasses.replace(tiny_model(), training=training), ["ada", "bo", "ada"]
    save_model(model, tmp_path / "m")
    (tmp_path / "names.txt").write_text("\n".join(items) + "\n")
    encode, eos = model.tokenizer.encode, model.tokenizer.specials.eos
    as_items = [[*encode(item), eos] for item in items]
    as_text = [encode("ada\nbo\nada\n")]
    for flags, rows in [
        ((), as_items if recorded == "lines" else as_text),
        (("--input-format", "lines"), as_items),
        (("--input-format", "text"), as_text),
    ]:
        found = result(tfm("evaluate", tmp_path / "m", tmp_path / "names.txt", "--json", *flags))
        total = sum(summed_loss(model, [eos], row) for row in rows)
        assert found["tokens"] == sum(map(len, rows))
        assert found["loss"] * found["tokens"] == pytest.approx(total, abs=1e-3)


def test_an_item_longer_than_the_context_is_scored_in_windows(tfm, tmp_path):
    model = dataclasses.replace(tiny_model(context=4), training=training_of("lines"))
    save_model(model, tmp_path / "m")
    eos = model.tokenizer.specials.eos
    ids = [eos, *model.tokenizer.encode("123456"), eos]
    found = result(tfm("evaluate", tmp_path / "m", "-", "--json", stdin="123456\n"))
    total = summed_loss(model, ids[:1], ids[1:5]) + summed_loss(model, ids[4:5], ids[5:])
    assert found["tokens"] == 7 and found["loss"] * 7 == pytest.approx(total, abs=1e-3)


def test_a_list_from_one_column_is_scored_on_that_column_of_a_packed_file(tfm, tmp_path):
    training = training_of("lines", field="code")
    save_model(dataclasses.replace(tiny_model(), training=training), tmp_path / "m")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text,code\nThe dog,12\nThe man,345\n"))
    found = result(tfm("evaluate", tmp_path / "m", tmp_path / "a.csv.gz", "--json"))
    assert (found["scored"], found["tokens"]) == ("items", len("12$345$"))


def test_a_run_on_one_field_is_scored_on_that_field(tfm, tmp_path):
    records = [{"prompt": line, "completion": "Yes."} for line in sentences().splitlines()]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    files = (tmp_path / "run", tmp_path / "a.jsonl")
    assert (
        tfm("train", files[1], "-o", files[0], "--field", "prompt", "--steps", 2, *TINY).code == 0
    )
    expected = result(tfm("evaluate", *files, "--json", "--field", "prompt"))
    assert result(tfm("evaluate", *files, "--json")) == expected


@pytest.mark.parametrize(
    ("given", "name", "content", "text"),
    [
        ({"separator": "%%"}, "a.txt", b"The dog%%The man", "The dogThe man"),
        ({"encoding": "koi8-r"}, "a.txt", "да".encode("koi8-r"), "да"),
        ({"encoding": "koi8-r"}, "a.txt", "да".encode(), "да"),
        ({"delimiter": "!", "field": "b"}, "a.csv", b"a!b\n1!The dog\n2!A man\n", "The dogA man"),
        ({"field": "body"}, "a.txt", b"The dog bites.", "The dog bites."),
    ],
    ids=["separator", "encoding", "a UTF-8 file", "table", "no table"],
)
def test_the_reading_settings_of_training_are_remembered(tfm, tmp_path, given, name, content, text):
    (tmp_path / name).write_bytes(content)
    save_model(dataclasses.replace(tiny_model(), training=training_of(**given)), tmp_path / "m")
    found = result(tfm("evaluate", tmp_path / "m", tmp_path / name, "--json"))
    assert found["bytes"] == len(text.encode())


def test_a_source_with_several_targets_is_scored_once_against_all():
    first = ["Die Tür ist sehr alt.", "Der Hund beißt den Mann."]
    second = ["Die Tür ist ganz schön alt.", None]
    outputs = ["Die Tür ist ganz schön neu.", "Der Hund beißt den Mäher."]
    pairs = [("door", first[0]), ("dog", first[1]), ("door", second[0])]
    scores = score_translations(outputs, [targets for _, targets in with_references(pairs)])
    assert scores["bleu"] == sacrebleu.corpus_bleu(outputs, [first, second]).score > 50
    assert scores["sentences"] == 2


def test_single_words_get_no_bleu():
    scores = score_translations(["Haus", "Hund"], [["Haus"], ["Katze"]])
    assert (scores["bleu"], scores["exact"]) == (None, 0.5)


def test_a_run_with_answer_after_gets_the_share_of_wholly_right_answers(tfm, tmp_path):
    tokenizer = tiny_tokenizer()
    model = reciting_model([tokenizer.specials.bos, *tokenizer.encode("1=23")])
    training = training_of("lines")
    training["data"]["answer_after"] = "="
    save_model(dataclasses.replace(model, training=training), tmp_path / "m")
    found = result(tfm("evaluate", tmp_path / "m", "-", "--json", stdin="1=23\n1=2\n1=24\n1=234\n"))
    assert (found["accuracy"], found["scored"]) == (0.25, "answers")
