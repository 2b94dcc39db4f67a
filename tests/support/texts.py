"""Small texts and tokenizers for the tests of reading and tokenizing."""

import csv
import functools
import io
import random

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tfm.tokenizer.bpe import train_bpe
from tfm.tokenizer.tokenizer import Tokenizer

PAIRS = [
    ("A man is mowing the grass.", "Ein Mann mäht den Rasen."),
    ("Yes, please; two coffees.", "Ja, bitte; zwei Kaffee für uns."),
    ('He said "no" twice.', "Er sagte zweimal „nein“."),
    ("It costs 1,200 euros.", "Es kostet 1.200 €."),
    ("Where is the street?", "Wo ist die Straße?"),
    ("I don't know.", "Ich weiß es nicht."),
]
ENGLISH = "".join(f"{english}\n" for english, _ in PAIRS)
GERMAN = "".join(f"{german}\n" for _, german in PAIRS)
RUSSIAN = "Мороз и солнце, день чудесный. Ещё ты дремлешь, друг прелестный.\n" * 5


def scramble(alphabet, length, seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


# Besides prose, it has what makes cutting hard: endless words, runs and numbers.
_LESSON = [ENGLISH * 9, GERMAN * 9, scramble("ACGT", 2000), "a" * 70, " " * 40, ".\n\n" * 9]
_LESSON += [scramble("0123456789", 500), scramble("天地玄黄宇宙，", 500)]
_LLAMA3_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"
FAMILIES = ["ours", "llama3", "sentencepiece", "wordpiece"]


@functools.cache
def small_tokenizer(family="ours"):
    """A tokenizer built the way that a family of public models builds its own."""
    if family == "ours":
        return train_bpe(_LESSON, 600)
    backend, trainer = {"llama3": _llama3, "sentencepiece": _sentencepiece, "wordpiece": _bert}[
        family
    ]()
    backend.train_from_iterator(_LESSON, trainer)
    return Tokenizer(backend)


def _llama3():
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_LLAMA3_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    begin = processors.TemplateProcessing(
        single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", 0)]
    )
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), begin])
    return backend, trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )


def _sentencepiece():
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend, trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<unk>", "<s>", "</s>"],
        max_token_length=16,
        show_progress=False,
    )


def _bert():
    backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return backend, trainers.WordPieceTrainer(
        vocab_size=400, special_tokens=specials, show_progress=False
    )
