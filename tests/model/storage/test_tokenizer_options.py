"""Whatever tokenizer_config.json says, the ids and the chat prompts are those of transformers."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.checkpoints import edit_json, tiny_checkpoint
from tests.support.models import TEXT
from tests.support.pretrained import pretrained_folder
from tfm.model.inference.chat import ChatTemplate
from tfm.model.storage.hf.tokenizer import read_chat_template
from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import load_tokenizer

transformers = pytest.importorskip("transformers")

SPECIALS = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|padding|>", "<pad>", "<mask>"]
TEXTS = ["The man", " the  Dog é\n", "<s>The man</s> bites <new>the <more> dog <|padding|> old"]
NEW = {"content": "<new>", "special": True, "normalized": False, "lstrip": False, "rstrip": False}


def make_backend(kind):
    if kind == "Bert":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        specials = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]
        backend.train_from_iterator([TEXT], trainers.WordPieceTrainer(special_tokens=specials))
        backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
        return backend
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=kind == "Llama"))
    if kind == "Llama":  # as Llama 2 was published
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=[*"D<>/éwk"])
        backend.train_from_iterator([TEXT], trainer)
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.pre_tokenizer, backend.normalizer = None, normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet)
        backend.train_from_iterator([TEXT], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def make_folder(folder, kind, options):
    backend = make_backend(kind)
    backend.save(str(folder / "tokenizer.json"))
    if more := options.get("added_tokens_decoder"):  # it also lists those of tokenizer.json
        added = backend.get_added_tokens_decoder().items()
        listed = {str(id): NEW | {"content": token.content} for id, token in added}
        options = options | {"added_tokens_decoder": listed | more}
    edit_json(folder / "tokenizer_config.json", tokenizer_class=f"{kind}Tokenizer", **options)
    return backend


def assert_same_ids(folder):
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.frame(ours.encode(text, allow_special=True)) == theirs.encode(text), text


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "GPTNeoX", "Bert"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"legacy": False},
        {"legacy": True},
        {"add_prefix_space": True, "do_lower_case": False},
        {"add_prefix_space": False, "strip_accents": False},
        {"add_bos_token": False},
        {"add_bos_token": True, "add_eos_token": True},
        {"bos_token": None},
        {
            "added_tokens_decoder": {
                "9000": NEW,
                "9001": NEW | {"content": "<more>", "lstrip": True},
            }
        },
        {"added_tokens_decoder": {"4": NEW | {"content": "<|padding|>", "lstrip": True}}},
        {"additional_special_tokens": ["<new>"]},
        {"extra_special_tokens": {"image_token": "<new>"}},
    ],
    ids=lambda options: str(options)[:40],
)
def test_ids(tmp_path, kind, options):
    make_folder(tmp_path, kind, options)
    assert_same_ids(tmp_path)


@pytest.mark.parametrize("options", [{"add_bos_token": True}, {"add_prefix_space": True}], ids=str)
def test_ids_from_a_bare_vocabulary_with_added_tokens(tmp_path, options):
    backend = make_folder(tmp_path, "GPT2", options)
    backend.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<new>": backend.get_vocab_size()}))
    assert_same_ids(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Llama", {"sep_token": "<mask>", "bos_token": None}),
        ("GPT2", {"bos_token": "<s>", "extra_special_tokens": {"image_token": "<new>"}}),
        ("GPT2", {}),
    ],
)
def test_a_template_knows_every_named_token(tmp_path, kind, options):
    template = (
        "{{ bos_token }}{{ messages[0].content }}{{ sep_token }}{{ image_token }}{{ unk_token }}"
    )
    make_folder(tmp_path, kind, options | {"chat_template": template})
    messages = [{"role": "user", "content": "The man"}]
    ours = ChatTemplate(read_chat_template(tmp_path), load_tokenizer(tmp_path)).prompt(messages)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours == theirs.apply_chat_template(messages, return_dict=False)


def test_a_listed_token_that_the_model_has_no_row_for_is_left_out(tmp_path):
    edit_json(tiny_checkpoint(tmp_path, "llama") / "tokenizer_config.json", pad_token="[PAD]")
    model = load_model(tmp_path, "cpu")
    assert model.tokenizer.vocab_size == model.config.vocab_size


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5s_blanks(name):
    folder = pretrained_folder(name, weights=False)
    text = "Tie the <extra_id_0> to the post,<extra_id_1>and wait <extra_id_12>."
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.frame(ours.encode(text)) == theirs.encode(text)
