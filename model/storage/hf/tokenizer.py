"""The tokenizer of a Hugging Face folder, with its special tokens and chat template. No torch."""

import dataclasses
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tfm.model.storage.hf.folder import CONFIG, GENERATION_CONFIG, member, read_optional
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import read_bytes
from tfm.tokenizer.common.limits import MAX_TOKENIZER_BYTES, MB
from tfm.tokenizer.tokenizer import SpecialTokens, Tokenizer

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
WORDPIECE_FILES, BPE_FILES = ("vocab.txt",), ("vocab.json", "merges.txt")
BARE_VOCABULARIES = (WORDPIECE_FILES, BPE_FILES)  # what older folders have for tokenizer.json

MAX_TEMPLATE_BYTES = 1 * MB

# The special tokens that transformers assumes for each kind of tokenizer that tfm can build.
_BERT = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_USUAL_TOKENS = {
    "bert": _BERT,
    "distilbert": _BERT,
    "roberta": {"unk": "<unk>", "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"},
    "gpt2": {"eos": "<|endoftext|>"},
}


def has_tokenizer(folder: Path) -> bool:
    sets = ((TOKENIZER,), *BARE_VOCABULARIES)
    return any(all((folder / name).exists() for name in files) for files in sets)


def read_tokenizer(
    folder: Path, vocab_size: int | None = None, model_folder: Path | None = None
) -> Tokenizer:
    """`vocab_size` is the model's. An adapter's tokenizer has its configs in `model_folder`."""
    home, options = model_folder or folder, read_optional(folder, TOKENIZER_CONFIG)
    config = read_optional(home, CONFIG) | read_optional(home, GENERATION_CONFIG)
    spelled = options.get("tokenizer_class") or config.get("model_type")
    kind = str(spelled).lower().partition("tokenizer")[0].replace("-", "")  # "bert", "xlmroberta"
    if (path := member(folder, TOKENIZER)).exists():
        tokenizer = Tokenizer.from_file(path)
    else:
        options = read_optional(folder, SPECIAL_TOKENS) | options
        tokenizer = _build(folder, kind, options)
    _follow_options(tokenizer.backend, kind, options)
    if vocab_size is not None and tokenizer.vocab_size > vocab_size:
        raise TfmError(
            f"{tokenizer.name} has {tokenizer.vocab_size:,} tokens and the model knows "
            f"{vocab_size:,}. Use the tokenizer that it was trained with."
        )
    tokenizer.specials = _special_tokens(tokenizer, options, config)
    return tokenizer


def read_chat_template(folder: Path) -> str | None:
    if (path := member(folder, CHAT_TEMPLATE)).exists():
        return read_bytes(path, MAX_TEMPLATE_BYTES).decode(errors="replace")
    template = read_optional(folder, TOKENIZER_CONFIG).get("chat_template")
    if isinstance(template, list):  # several, each with a name
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return template if isinstance(template, str) else None


def _build(folder: Path, kind: str, options: dict[str, Any]) -> Tokenizer:
    """What tokenizer.json would hold, from the bare vocabulary that older folders have."""
    usual = _USUAL_TOKENS.get(kind)
    paths = [member(folder, name) for name in (WORDPIECE_FILES if usual is _BERT else BPE_FILES)]
    if usual is None or not all(path.is_file() for path in paths):
        raise TfmError(
            f"{folder} has no {TOKENIZER}, nor BERT's vocab.txt, nor the vocab.json and merges.txt "
            "of GPT-2 or RoBERTa. To make one, load the tokenizer with transformers' "
            "AutoTokenizer and call save_pretrained."
        )
    for path in paths:
        read_bytes(path, MAX_TOKENIZER_BYTES)  # refuses a file of absurd size
    roles = {role: _spelling(options.get(f"{role}_token")) or usual[role] for role in usual}
    try:
        backend = _wordpiece(paths[0], roles) if usual is _BERT else _bpe(paths, roles, options)
        _add_tokens(backend, folder, roles, options)
    except Exception as error:  # the library raises nothing narrower
        raise TfmError(
            f"{paths[0]} is damaged ({str(error)[:200]}). Copy or download the model again."
        ) from error
    return Tokenizer(backend, name=str(paths[0]))


def _wordpiece(vocabulary: Path, roles: dict[str, str]) -> tokenizers.Tokenizer:
    model = models.WordPiece.from_file(str(vocabulary), unk_token=roles["unk"])
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(*_frame(backend, roles))
    return backend


def _bpe(paths: list[Path], roles: dict[str, str], options: dict[str, Any]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE.from_file(*map(str, paths)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if "cls" in roles:
        prefix_space = options.get("add_prefix_space") is True
        sep, cls = _frame(backend, roles)
        backend.post_processor = processors.RobertaProcessing(sep, cls, True, prefix_space)
    return backend


def _frame(backend: tokenizers.Tokenizer, roles: dict[str, str]) -> list[tuple[str, int]]:
    """The tokens that end and start a text, with their ids."""
    ids = {role: backend.token_to_id(roles[role]) for role in ("unk", "sep", "cls")}
    if missing := [roles[role] for role, id in ids.items() if id is None]:
        raise ValueError(f"it has no {missing[0]}")
    return [(roles[role], ids[role] or 0) for role in ("sep", "cls")]


def _add_tokens(
    backend: tokenizers.Tokenizer, folder: Path, roles: dict[str, str], options: dict[str, Any]
) -> None:
    """The special tokens, then those that were added for fine-tuning, in the order of their ids."""
    added = {id: {"content": text} for text, id in read_optional(folder, ADDED_TOKENS).items()}
    added |= {int(id): entry for id, entry in options.get("added_tokens_decoder", {}).items()}
    special = {*roles.values(), *map(_spelling, options.get("additional_special_tokens") or [])}
    known = [text for text in roles.values() if backend.token_to_id(text) is not None]
    # RoBERTa's <mask> stands for a word together with the space before it.
    entries = [{"content": text, "lstrip": text == "<mask>"} for text in known]
    for entry in entries + [added[id] for id in sorted(added)]:
        described = {"special": entry["content"] in special} | entry
        backend.add_tokens([tokenizers.AddedToken(**described)])


def _follow_options(backend: tokenizers.Tokenizer, kind: str, options: dict[str, Any]) -> None:
    """Where tokenizer_config.json and tokenizer.json disagree, transformers follows the former."""
    if kind in ("bert", "distilbert") and type(backend.normalizer) is normalizers.BertNormalizer:
        for key, attribute in {
            "do_lower_case": "lowercase",
            "strip_accents": "strip_accents",
            "tokenize_chinese_chars": "handle_chinese_chars",
        }.items():
            if isinstance(options.get(key), bool):
                setattr(backend.normalizer, attribute, options[key])
    split = backend.pre_tokenizer
    if isinstance(split, pre_tokenizers.ByteLevel) and kind in ("gpt2", "roberta"):
        split.add_prefix_space = bool(options.get("add_prefix_space", split.add_prefix_space))
    if isinstance(split, pre_tokenizers.Metaspace) and kind in ("t5", "xlmroberta"):
        # SentencePiece drops spaces at the ends of a text. Flan-T5's tokenizer.json keeps them.
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), split])


def _special_tokens(
    tokenizer: Tokenizer, options: dict[str, Any], numbered: dict[str, Any]
) -> SpecialTokens:
    """The roles by name in tokenizer_config.json, by id in the model's configs, or by spelling."""

    def ids(role: str) -> list[int]:
        name, listed = _spelling(options.get(f"{role}_token")), numbered.get(f"{role}_token_id")
        given = [tokenizer.backend.token_to_id(name) if name else None]
        given += listed if isinstance(listed, list) else [listed]
        valid = (id for id in given if type(id) is int and 0 <= id < tokenizer.vocab_size)
        return list(dict.fromkeys(valid))

    given = {role: ids(role) for role in ("bos", "eos", "pad", "mask")}
    if numbered.get("model_type") == "t5":  # its decoder starts from the padding token
        given["bos"] = ids("decoder_start") or given["pad"]
    roles: dict[str, Any] = {role: found[0] for role, found in given.items() if found}
    if given["eos"]:
        roles["extra_eos"] = tuple(given["eos"][1:])
    return dataclasses.replace(tokenizer.specials, **roles)


def _spelling(token: object) -> str | None:
    """A token is given as its text, or as an object that holds the text."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text.isprintable() else None
