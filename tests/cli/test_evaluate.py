"""`tfm evaluate` gives figures that mean what they say."""

import json

import pytest
import sacrebleu
import tokenizers

from tests.support.generating import reciting_model
from tests.support.models import tiny_network, tiny_tokenizer
from tfm.model.storage.run import Model, save_model
from tfm.model.training.evaluation import score_translations, unknown_share
from tfm.tokenizer.tokenizer import Tokenizer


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
    scores = score_translations([output], [reference])
    assert f"tok:{name}|" in scores.signature
    assert scores.bleu == sacrebleu.corpus_bleu([output], [[reference]], tokenize=name).score > 50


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
    assert result(tfm(*command, "--bleu-tokenizer", "13a"))["bleu"] == 0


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
    assert unknown_share(latin_only(model), ["a b\n", "ไทย a ไทย b"]) == 6 / 10


def test_unknown_text_does_not_score_well_in_silence(tfm, tmp_path):
    tokenizer = latin_only(tokenizers.models.WordPiece(VOCABULARY))
    save_model(Model(tiny_network(vocab_size=4), tokenizer), tmp_path / "m")
    command = ("evaluate", tmp_path / "m", "-")
    done = tfm(*command, "--json", stdin="a ไทย " * 9)
    assert result(done)["unknown_share"] == 0.75 and "Warning: 75.0% of the char" in done.err
    assert "Unknown" in tfm(*command, stdin="a ไทย " * 9).out
    known = tfm(*command, "--json", "--no-kernels", "--threads", 1, stdin="a b " * 9)
    assert (result(known)["unknown_share"], known.err) == (0, "")
