import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.texts import ENGLISH, GERMAN, scramble, small_tokenizer
from tfm.tokenizer import bpe
from tfm.tokenizer.bpe import train_bpe
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.merges import build_word, first_merges
from tfm.tokenizer.slow_bpe import learn_merges


def test_merges_are_the_ones_worked_by_hand():
    # "ug" stands 20 times, "un" 16 times, and then "h" + "ug" 15 times.
    words = ["hug"] * 10 + ["pug"] * 5 + ["pun"] * 12 + ["bun"] * 4 + ["hugs"] * 5
    merges = first_merges(train_bpe(words, 260), 10)
    assert [(m.left, m.right, m.id) for m in merges] == [
        ("u", "g", 257),
        ("u", "n", 258),
        ("h", "ug", 259),
    ]


@given(st.text("aab é\n.1", min_size=1, max_size=60).filter(str.strip))
@example(ENGLISH + GERMAN)
def test_the_slow_trainer_learns_the_same_merges_as_the_fast_one(text):
    fast = json.loads(train_bpe([text], 257 + 100).backend.to_str())["model"]["merges"]
    assert fast == [list(pair) for pair in learn_merges(text, 100)]


@given(st.text("aACGT thegrs.", min_size=1, max_size=40))
def test_merging_by_hand_ends_in_the_real_tokens(word):
    tokenizer = small_tokenizer()
    first, *later = steps = build_word(tokenizer, word)
    assert first.parts == list(word)
    assert all(step.merge and step.merge.joined in step.parts for step in later)
    assert steps[-1].parts == tokenizer.labels(tokenizer.encode(word))


def test_wordpiece_has_no_merges_to_show():
    with pytest.raises(TfmError, match="WordPiece"):
        first_merges(small_tokenizer("wordpiece"), 3)


def test_a_sample_comes_from_all_over_the_text(monkeypatch):
    monkeypatch.setattr(bpe, "SAMPLE_SIZE", 1000)
    texts, notices = ["early", "also"] * 2000 + ["tardy"] * 2000, []
    tokenizer = train_bpe(texts, 300, notify=notices.append)
    assert [len(tokenizer.encode(word)) for word in ("early", "also", "tardy")] == [1, 1, 1]
    assert "a random 3." in notices[0]
    assert train_bpe(texts, 300).backend.to_str() == tokenizer.backend.to_str()


def test_text_of_ever_new_words_is_sampled_sooner(monkeypatch):
    monkeypatch.setattr(bpe, "DISTINCT_BYTES", 5000)
    notices = []
    train_bpe(["the same words " * 20] * 100, 300, notify=notices.append)
    assert notices == []
    train_bpe([scramble("ACGT", 300, seed) for seed in range(100)], 300, notify=notices.append)
    assert "a random 17.0%" in notices[0]


def test_progress_passes_through_every_stage():
    stages = []
    train_bpe(["some text"], 260, progress=lambda stage, done, total: stages.append(stage))
    assert stages == ["reading", "counting", "merging"]
