"""`tfm generate` on runs that learned a list or a table: one item a sample, and --new-only."""

import dataclasses
import json
import re

import numpy as np
import pytest

from tests.support.generating import reciting_model, scripted_model
from tests.support.models import tiny_tokenizer
from tests.support.training import TINY, sentences
from tfm.model import api
from tfm.model.storage.run import save_model
from tfm.model.storage.tokens import write_tokens

encode, END = tiny_tokenizer().encode, tiny_tokenizer().specials.eos
LIST = {"data": {"format": "lines", "documents": 2}, "given": {}}


def letters_run(folder, training=LIST):
    """After the end token it writes one of a to e, and ends. It was trained on a and b."""
    letters = [encode(letter)[0] for letter in "abcde"]
    following = {id: {END: 50} for id in [*letters, *encode("\n")]}
    model = scripted_model(following | {END: dict.fromkeys([*letters, END], 50)})
    save_model(dataclasses.replace(model, training=training), folder)
    for split, letter in zip(("train", "valid"), letters, strict=False):
        write_tokens(folder, split, [np.array([END, letter, END] * 2)], 320)
    return folder


@pytest.mark.parametrize(
    "training",
    [
        LIST,
        {"data": {"format": "text", "documents": 50}, "given": {}},
        {"data": {"sources": {"rows.csv": ""}}, "given": {}},  # as tfm 0.1 recorded them
        {"data": {"sources": {"rows.txt": ""}}, "given": {"separator": "\\n"}},
    ],
)
def test_without_a_prompt_each_sample_is_one_item(tfm, tmp_path, training):
    done = tfm("generate", letters_run(tmp_path, training), "--samples", 60, "--seed", 0, "--json")
    texts = [json.loads(line)["text"] for line in done.out.splitlines()]
    assert len(texts) == 60 and set(texts) == set("abcde")


def test_new_only_gives_distinct_unseen_items_and_counts_the_rest(tfm, tmp_path):
    flags = ("generate", letters_run(tmp_path), "--seed", 3, "--samples")
    done, drawn = tfm(*flags, 3, "--new-only"), tfm(*flags, 200).out.split()
    assert sorted(done.out.splitlines()) == ["c", "d", "e"]
    tries = 1 + max(drawn.index(letter) for letter in "cde")
    recited = sum(letter in "ab" for letter in drawn[:tries])
    assert recited and f"Dropped {tries - 3} of {tries} samples: {recited} in the" in done.err
    found = api.generate_many(api.load(tmp_path), [""], samples=3, new_only=True, seed=3)
    assert [one.text for one in found] == done.out.split()


def test_new_only_gives_up_after_the_tries_that_it_states(tfm, tmp_path):
    done = tfm("generate", letters_run(tmp_path), "--samples", 4, "--new-only")
    assert sorted(done.out.splitlines()) == ["c", "d", "e"]
    assert "Found 3 of 4 new items in the limit of 500 tries" in done.err
    none = tfm("generate", tmp_path, "a", "--new-only")
    assert (none.code, none.out) == (1, "") and "Found 0 of 1" in none.err


def test_the_start_of_a_recited_item_is_not_new(tfm, tmp_path):
    ids = [END, *encode("1234")]
    save_model(dataclasses.replace(reciting_model(ids), training=LIST), tmp_path)
    for split in ("train", "valid"):
        write_tokens(tmp_path, split, [np.array([*ids, END])], 320)
    cut = tfm("generate", tmp_path, "--new-only", "--max-tokens", 2)
    assert cut.code == 1 and "500 cut by --max-tokens. Raise --max-tokens" in cut.err
    stopped = tfm("generate", tmp_path, "--new-only", "--stop", 3)
    assert stopped.code == 1 and "500 in the training data" in stopped.err


@pytest.mark.parametrize(
    ("training", "flags", "words"),
    [
        ({}, [], "needs the training text"),
        ({"data": {"format": "text", "documents": 1}}, [], "give --copied"),
        ({"data": {"format": "conversations", "documents": 9}}, [], "learned conversations"),
        (LIST, ["--temperature", 0], "always gives the same"),
        (LIST, ["--beam", 2], "nothing to chance"),
    ],
)
def test_new_only_is_refused_where_it_has_no_meaning(tfm, tmp_path, training, flags, words):
    done = tfm("generate", letters_run(tmp_path, training), "--new-only", *flags)
    assert done.code and words in done.err


def test_a_trained_list_is_continued_from_the_start_of_an_item(tfm, tmp_path):
    items = sorted(set(re.sub("The |the |[.]", "", sentences(400)).splitlines()))
    (tmp_path / "a.txt").write_text("\n".join(items))
    flags = ("--input-format", "lines", "--steps", 30, *TINY)
    assert tfm("train", tmp_path / "a.txt", "-o", tmp_path / "run", *flags).code == 0
    model = api.load(tmp_path / "run")
    as_ids = api.generate(
        model, [model.tokenizer.specials.bos, *model.tokenizer.encode("dog")], seed=1
    )
    assert api.generate(model, "dog", seed=1, back_up=False).ids == as_ids.ids
    new = tfm("generate", tmp_path / "run", "--samples", 10, "--new-only").out.splitlines()
    assert len(set(new) - set(items)) == 10
