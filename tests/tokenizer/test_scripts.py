"""Scripts that write their vowels as marks get whole words as tokens, in every program."""

import json
import string
import unicodedata

import pytest
import tokenizers

from tests.support import llama_cpp
from tests.support.models import tiny_network
from tests.support.ollama import serving
from tests.support.texts import ENGLISH, GERMAN, scramble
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
# Every kind of character beside every other. With all its pairs merged, a wrong split shows.
MIXED += scramble([*string.printable, *MIXED.split(), *"\u00a0\u200c\u3000“…天😀     "], 400) + "."


@pytest.fixture(scope="module")
def model():
    tokenizer = train_bpe([MIXED], 2000)
    return Model(tiny_network(vocab_size=tokenizer.vocab_size, context=2048), tokenizer)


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
    text = MIXED * 20
    batches = stream_ids(model.tokenizer, [Chunk(text)], piece_size=300)
    assert [id for ids in batches for id in ids] == model.tokenizer.encode(text)


def test_transformers_gives_the_same_ids(model, tmp_path):
    transformers = pytest.importorskip("transformers")
    export_hf(model, tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert theirs.encode(MIXED) == model.tokenizer.encode(MIXED)


@pytest.fixture(scope="module")
def gguf_file(model, tmp_path_factory):
    pytest.importorskip("gguf")
    from tfm.model.storage.gguf.export import export_gguf

    export_gguf(model, path := tmp_path_factory.mktemp("export") / "m.gguf")
    return path


def test_llama_cpp_gives_the_same_ids(model, gguf_file):
    assert llama_cpp.tokenize(gguf_file, MIXED) == model.tokenizer.encode(MIXED)


def test_ollama_counts_the_same_tokens(model, gguf_file, tmp_path):
    """Ollama shows no ids, and it falls back on another pattern if it does not know ours."""
    (modelfile := gguf_file.with_name("Modelfile")).write_text("FROM ./m.gguf\n")
    with serving(tmp_path) as ollama:
        ollama.run("create", "m", "-f", modelfile)
        read = ollama.ask("generate", model="m", prompt=MIXED, raw=True, options={"num_predict": 1})
    assert read["prompt_eval_count"] == len(model.tokenizer.encode(MIXED))
