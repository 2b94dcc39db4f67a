import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.texts import ENGLISH, FAMILIES, small_tokenizer
from tfm.tokenizer.bpe import train_bpe
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.stream import TextStream
from tfm.tokenizer.tokenizer import SpecialTokens, Tokenizer

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tokenizer-v1.json"


@given(st.text() | st.text(" \t\r\n\0a😀é<|>"))
def test_any_text_comes_back_exactly(text):
    tokenizer = small_tokenizer()
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("family", FAMILIES)
@given(ids=st.lists(st.integers(0, 299), max_size=30))
def test_streamed_and_one_shot_text_are_the_librarys(family, ids):
    tokenizer = small_tokenizer(family)
    stream = TextStream(tokenizer)
    streamed = "".join(map(stream.push, ids)) + stream.flush()
    assert streamed == tokenizer.decode(ids)
    assert streamed == tokenizer.backend.decode(ids, skip_special_tokens=False)


def test_an_emoji_appears_when_its_last_byte_does():
    stream = TextStream(small_tokenizer())
    assert [stream.push(id) for id in small_tokenizer().encode("😀")] == ["", "", "", "😀"]


def test_a_continuation_keeps_its_leading_space():
    tokenizer = small_tokenizer("sentencepiece")
    ids = tokenizer.encode("the grass")
    assert tokenizer.decode(ids) == "the grass"
    assert tokenizer.decode(ids, continues=True) == " the grass"


def test_sentencepiece_bytes_become_characters():
    vocab = {"a": 0, "<0xC3>": 1, "<0xA9>": 2}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    tokenizer = Tokenizer(backend)
    assert tokenizer.decode(tokenizer.encode("aé")) == "aé"
    assert tokenizer.labels([0, 1, 2]) == ["a", "é", "é"]


@pytest.mark.parametrize(
    ("family", "specials", "framed"),
    [
        ("ours", SpecialTokens(bos=0, eos=0, pad=0), [70]),
        ("llama3", SpecialTokens(bos=0, eos=1, extra_eos=(2,)), [0, 70]),
        ("sentencepiece", SpecialTokens(bos=1, eos=2), [70]),
        ("wordpiece", SpecialTokens(bos=2, eos=3, pad=0, mask=4), [2, 70, 3]),
    ],
)
def test_special_tokens_and_frames(family, specials, framed):
    assert small_tokenizer(family).specials == specials
    assert small_tokenizer(family).frame([70]) == framed


def test_a_special_token_is_read_only_when_allowed():
    tokenizer = train_bpe(["ab"], 258, specials=["<|endoftext|>", "[MASK]"])
    a, b = tokenizer.encode("ab")
    assert tokenizer.encode("a [MASK]b", allow_special=True) == [a, tokenizer.specials.mask, b]
    assert len(tokenizer.encode("a [MASK]b")) == 9
    assert tokenizer.decode([a, 0, b], skip_special=True) == "ab"


def test_labels_and_words_follow_characters():
    tokenizer = train_bpe(["ab"], 257)  # no merges, so every byte is a token
    ids = tokenizer.encode("aя 天地!")
    assert tokenizer.labels(ids) == list("aяя 天天天地地地!")
    assert tokenizer.words([*ids, 0]) == [[0, 1, 2], [3, 4, 5, 6], [7, 8, 9], [10], [11]]
    assert tokenizer.labels(ids[:2]) == ["a", "\ufffd"]


def test_wordpiece_continuations_join_their_word():
    tokenizer = small_tokenizer("wordpiece")
    ids = tokenizer.frame(tokenizer.encode("mans grass."))
    assert tokenizer.labels(ids) == ["[CLS]", "man", "##s", "grass", ".", "[SEP]"]
    assert tokenizer.words(ids) == [[0], [1, 2], [3], [4], [5]]


def test_an_unused_id_adds_nothing():
    assert small_tokenizer().decode([10**6]) == ""


def test_bytes_that_a_terminal_could_not_decode_are_a_usage_error():
    with pytest.raises(UsageError, match="not UTF-8"):
        small_tokenizer().encode("caf\udce9")


def test_a_file_cannot_ask_for_truncation_padding_or_dropout(tmp_path):
    backend = tokenizers.Tokenizer.from_str(small_tokenizer().backend.to_str())
    backend.enable_truncation(4)
    backend.enable_padding(length=500)
    backend.model.dropout = 0.9
    backend.save(str(tmp_path / "t.json"))
    expected = small_tokenizer().encode(ENGLISH)
    assert Tokenizer.from_file(tmp_path / "t.json").encode(ENGLISH) == expected


def test_transformers_gives_the_same_ids(tmp_path):
    from transformers import PreTrainedTokenizerFast

    small_tokenizer().save(tmp_path / "t.json")
    stock = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "t.json"))
    text = ENGLISH + "  Привет,\t世界 😀\r\n"
    assert stock(text)["input_ids"] == small_tokenizer().encode(text)


def test_the_first_releases_file_still_opens():
    tokenizer = Tokenizer.from_file(FIXTURE)
    assert (tokenizer.vocab_size, tokenizer.specials.eos) == (260, 0)
    assert tokenizer.encode("slow lower") == [83, 257, 87, 259, 69, 82]
    assert tokenizer.decode([259, 0]) == " low<|endoftext|>"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.pop("model"), "damaged"),
        (lambda file: file.update(version="2.0"), "upgrade tfm"),
        (lambda file: file["model"]["merges"].append(["no", "such"]), "damaged"),
        (lambda file: file["model"]["vocab"].update(far=4_000_000_000), "4,000,000,001 ids"),
        (lambda file: file["model"].update(continuing_subword_prefix="#####"), "damaged"),
        (
            lambda f: f.update(model={"type": "BPE", "vocab": {}, "merges": []}, added_tokens=[]),
            "0",
        ),
    ],
)
def test_a_damaged_or_absurd_file_is_refused_by_name(tmp_path, damage, cause):
    damage(content := json.loads(FIXTURE.read_bytes()))
    (tmp_path / "bad.json").write_text(json.dumps(content))
    with pytest.raises(TfmError, match=rf"bad\.json .*{cause}"):
        Tokenizer.from_file(tmp_path / "bad.json")
