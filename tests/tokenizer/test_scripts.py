"""Scripts that write their vowels as marks get whole words as tokens, in every program."""

import json
import unicodedata

import pytest
import tokenizers

from tests.support import llama_cpp
from tests.support.models import tiny_network
from tests.support.texts import ENGLISH, GERMAN
from tfm.model.storage.hf.export import export_hf
from tfm.model.storage.run import Model
from tfm.tokenizer.batches import stream_ids
from tfm.tokenizer.bpe import train_bpe
from tfm.tokenizer.chunks import Chunk
from tfm.tokenizer.tokenizer import Tokenizer

WORDS = {
    "hindi": "बारिश नदी किताब दुकान",
    "tamil": "மழை புத்தகம் வீடு பள்ளி",
    "thai": "น้ำ หนังสือ บ้าน ที่นี่",
    "pointed arabic": "كِتَابٌ مَطَرٌ بَيْتٌ",
    "detached accents": unicodedata.normalize("NFD", "été tiếng Việt"),
}
MIXED = " ".join(WORDS.values()) + "। It's १२ 345,\r\n\r\n  DON'T\tक्‍ष ❤️ (ि)!\n\n"


@pytest.fixture(scope="module")
def model():
    tokenizer = train_bpe([MIXED * 3, ENGLISH], 450)
    return Model(tiny_network(vocab_size=tokenizer.vocab_size), tokenizer)


@pytest.mark.parametrize("script", WORDS)
def test_a_frequent_word_is_one_token(script):
    tokenizer = train_bpe([ENGLISH * 200, f" {WORDS[script]}" * 20], 600)
    words = [f" {word}" for word in WORDS[script].split()]
    assert tokenizer.labels(tokenizer.encode("".join(words))) == words


def test_other_text_keeps_gpt2s_pattern():
    stored = json.loads(train_bpe([GERMAN + "❤️ 1984 " * 9], 300).backend.to_str())
    assert stored["pre_tokenizer"]["type"] == "ByteLevel" and "Ġ1984" in stored["model"]["vocab"]


def test_an_old_tokenizer_keeps_its_pattern(request):
    path = request.config.rootpath / "tests/fixtures/tokenizer-v1.json"
    old = Tokenizer.from_file(path)
    assert len(old.backend.pre_tokenizer.pre_tokenize_str("किताब")) == 5
    assert old.encode(MIXED) == tokenizers.Tokenizer.from_file(str(path)).encode(MIXED).ids


def test_a_long_text_encoded_in_pieces_has_the_ids_of_the_whole(model):
    text = MIXED * 100
    batches = stream_ids(model.tokenizer, [Chunk(text)], piece_size=300)
    assert [id for ids in batches for id in ids] == model.tokenizer.encode(text)


def test_transformers_gives_the_same_ids(model, tmp_path):
    transformers = pytest.importorskip("transformers")
    export_hf(model, tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert theirs.encode(MIXED) == model.tokenizer.encode(MIXED)


def test_llama_cpp_gives_the_same_ids(model, tmp_path):
    pytest.importorskip("gguf")
    from tfm.model.storage.gguf.export import export_gguf

    export_gguf(model, tmp_path / "m.gguf")
    assert llama_cpp.tokenize(tmp_path / "m.gguf", MIXED) == model.tokenizer.encode(MIXED)
