"""`tfm generate` on encoders: pairs, classifiers, taggers, and what each cannot do."""

import json

import pytest
import torch

from tests.support.models import tiny_model, tiny_run
from tests.support.pretrained import BERT, pretrained_folder, reference_model

LABELS = ("O", "B-PET", "I-PET")


def results(done):
    assert done.code == 0, done.err
    return [json.loads(line) for line in done.out.splitlines()]


def headed(kind, **settings):
    labels = {} if kind == "none" else {"labels": LABELS}
    return {"architecture": "encoder", "output_head": kind, **labels, **settings}


@torch.no_grad()
def test_a_batch_of_texts_gets_the_labels_that_each_gets_alone(tfm, tmp_path):
    run, model = tiny_run(tmp_path, **headed("classifier")), tiny_model(**headed("classifier"))
    texts = ["The dog", "", "A man is mowing the grass."]
    found = results(tfm("generate", run, "--json", stdin="\n".join(texts)))
    assert [one["index"] for one in found] == [0, 1, 2] and found[1]["text"] == ""
    for one in found[::2]:
        right = model.network(torch.tensor([model.tokenizer.encode(one["prompt"])]))[0].softmax(0)
        assert one["text"] == LABELS[right.argmax()]
        probabilities = {label["label"]: label["probability"] for label in one["labels"]}
        assert probabilities == pytest.approx(dict(zip(LABELS, right.tolist(), strict=True)), 1e-4)
    best = found[0]["labels"][0]
    lines = tfm("generate", run, stdin="\n".join(texts)).out.splitlines()
    assert lines[:2] == [f"{best['label']}\t{best['probability']:.4f}", ""]
    chart = tfm("generate", run, "The dog").out.splitlines()
    assert len(chart) == 3 and chart[0].split()[:2] == [best["label"], f"{best['probability']:.2%}"]


@torch.no_grad()
def test_a_word_is_tagged_by_its_first_token_even_beyond_the_context(tfm, tmp_path):
    settings = headed("tagger", context=4)
    run, model = tiny_run(tmp_path, **settings), tiny_model(**settings)
    text = "The xy dog bites"
    ids = model.tokenizer.encode(text)
    assert model.tokenizer.labels(ids) == ["The", " ", "x", "y", " dog", " bites"]
    scores = torch.cat([model.network(torch.tensor([part]))[0] for part in (ids[:4], ids[4:])])
    best = scores[[0, 1, 4, 5]].softmax(-1).max(-1)
    (found,) = results(tfm("generate", run, text, "--json"))
    assert [word["word"] for word in found["words"]] == text.split()
    assert [text[word["start"] : word["end"]] for word in found["words"]] == text.split()
    assert found["ids"] == best.indices.tolist()
    assert [word["probability"] for word in found["words"]] == pytest.approx(best.values, 1e-4)


@pytest.mark.parametrize(
    ("kind", "arguments", "words"),
    [
        ("none", ["generate", "A [MASK]."], ["bare encoder", "tfm explain-attention"]),
        ("classifier", ["generate", "A [MASK]."], ["cannot fill in blanks", "label a text"]),
        ("classifier", ["generate", "x", "--prefix", "y"], ["can label a text", "translators"]),
        ("classifier", ["generate", "x", "--chat"], ["cannot chat", "label a text"]),
        ("classifier", ["generate", "x", "--beam", 2], ["can label a text", "no search"]),
        ("tagger", ["generate", "x", "--pair", "y"], ["can label each word", "--pair"]),
        ("classifier", ["evaluate", __file__], ["cannot be scored on", "texts with labels"]),
    ],
)
def test_what_a_model_cannot_do_is_refused_with_what_it_can(tfm, tmp_path, kind, arguments, words):
    done = tfm(arguments[0], tiny_run(tmp_path, **headed(kind)), *arguments[1:])
    assert done.code and not done.out and all(word in done.err for word in words), done.err


def test_a_blank_among_a_classifiers_texts_is_pointed_out(tfm, tmp_path):
    done = tfm("generate", tiny_run(tmp_path, **headed("classifier")), stdin="A [MASK].\nA dog.")
    assert len(done.out.splitlines()) == 2 and "cannot fill in blanks" in done.err


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "task", "text"),
    [
        ("FacebookAI/roberta-base", "fill-mask", "The capital of France is [MASK]."),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "sentiment-analysis",
            "So-so.",
        ),
        ("dslim/bert-base-NER", "ner", "Ada Lovelace lived in London."),
    ],
)
def test_real_encoders_answer_as_the_pipelines_of_transformers(tfm, name, task, text):
    pipeline = pytest.importorskip("transformers").pipeline(task, str(pretrained_folder(name)))
    theirs = pipeline(text.replace("[MASK]", pipeline.tokenizer.mask_token))
    (found,) = results(tfm("generate", name, text, "--json"))
    if task == "fill-mask":
        ours = [(one["id"], one["probability"]) for one in found["blanks"][0]]
        right = [(one["token"], one["score"]) for one in theirs]
    elif task == "ner":
        ours = [(one["label"], one["probability"]) for one in found["words"] if one["label"] != "O"]
        right = [(one["entity"], one["score"]) for one in theirs if "##" not in one["word"]]
        marked = tfm("generate", name, text).out.splitlines()[0]
        assert marked == "[Ada Lovelace PER] lived in [London LOC]."
    else:
        ours = [(found["text"], found["labels"][0]["probability"])]
        right = [(theirs[0]["label"], theirs[0]["score"])]
    assert ours == [(key, pytest.approx(score, abs=1e-3)) for key, score in right]


@pytest.mark.pretrained
@torch.no_grad()
def test_a_pair_has_its_segments_and_a_typed_separator_gets_a_hint(tfm):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(pretrained_folder(BERT))
    first, second = "I was hungry.", "So I went to a [MASK]."
    inputs = theirs(first, second, return_tensors="pt")
    best = reference_model(BERT)(**inputs).logits[0, -3].softmax(0).topk(5)
    (found,) = results(tfm("generate", BERT, first, "--pair", second, "--json"))
    assert [guess["id"] for guess in found["blanks"][0]] == best.indices.tolist()
    assert [one["probability"] for one in found["blanks"][0]] == pytest.approx(best.values, 1e-3)
    assert "--pair" in tfm("generate", BERT, f"{first} [SEP] {second}").err
