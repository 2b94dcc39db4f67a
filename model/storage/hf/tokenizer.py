"""The tokenizer of a Hugging Face folder, with its special tokens and chat template. No torch."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tfm.model.storage.hf.folder import CONFIG, GENERATION_CONFIG, member, read_optional
from tfm.model.storage.hf.tokenizer_options import (
    Options,
    add_tokens,
    follow_options,
    named_tokens,
    spelling,
    with_typed_blanks,
)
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

# The special tokens that transformers assumes for each kind of tokenizer.
_BERT = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_USUAL_TOKENS = {
    "bert": _BERT,
    "distilbert": _BERT,
    "roberta": {"unk": "<unk>", "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"},
    "gpt2": dict.fromkeys(("unk", "bos", "eos"), "<|endoftext|>"),
    "gptneox": dict.fromkeys(("unk", "bos", "eos"), "<|endoftext|>"),
    "qwen2": dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>"),
    "llama": {"unk": "<unk>", "bos": "<s>", "eos": "</s>"},
}
# Where a folder names no tokenizer class, transformers picks one by the model's type.
_USUAL_CLASSES = {"qwen3": "qwen2", "llama": "plain"}


def has_tokenizer(folder: Path) -> bool:
    sets = ((TOKENIZER,), *BARE_VOCABULARIES)
    return any(all((folder / name).exists() for name in files) for files in sets)


def read_tokenizer(
    folder: Path, vocab_size: int | None = None, model_folder: Path | None = None
) -> Tokenizer:
    """`vocab_size` is the model's. An adapter's tokenizer has its configs in `model_folder`."""
    home, options = model_folder or folder, _read_options(folder)
    config = read_optional(home, CONFIG) | read_optional(home, GENERATION_CONFIG)
    names = (options.get("tokenizer_class"), config.get("tokenizer_class"))
    model_type = str(config.get("model_type"))
    kind = _kind(next(filter(None, names), _USUAL_CLASSES.get(model_type, model_type)))
    if (path := member(folder, TOKENIZER)).exists():
        tokenizer = Tokenizer.from_file(path)
    else:
        tokenizer = _build(folder, kind, options)
    try:
        follow_options(tokenizer.backend, kind, options)
        add_tokens(tokenizer.backend, options, vocab_size)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise TfmError(
            f"{folder / TOKENIZER_CONFIG} is damaged ({error!r:.200}). Copy or download it again."
        ) from error
    tokenizer = Tokenizer(with_typed_blanks(tokenizer.backend), name=tokenizer.name)
    if vocab_size is not None and tokenizer.vocab_size > vocab_size:
        raise TfmError(
            f"{tokenizer.name} has {tokenizer.vocab_size:,} tokens and the model knows "
            f"{vocab_size:,}. Use the tokenizer that it was trained with."
        )
    tokenizer.specials = _special_tokens(tokenizer, options, config)
    return tokenizer


def _kind(name: object) -> str:
    """Of a tokenizer's class or a model's type.

    >>> _kind("XLMRobertaTokenizerFast"), _kind("gpt_neox")
    ('xlmroberta', 'gptneox')
    """
    return re.sub("tokenizer.*|[-_]", "", str(name).lower())


def _read_options(folder: Path) -> Options:
    """Older folders keep their special and added tokens in two files of their own."""
    options = read_optional(folder, TOKENIZER_CONFIG)
    if "added_tokens_decoder" in options:
        return options
    added = {str(id): {"content": text} for text, id in read_optional(folder, ADDED_TOKENS).items()}
    return options | read_optional(folder, SPECIAL_TOKENS) | {"added_tokens_decoder": added}


def read_chat_template(folder: Path) -> str | None:
    options = _read_options(folder)
    template = options.get("chat_template")
    if (path := member(folder, CHAT_TEMPLATE)).exists():
        template = read_bytes(path, MAX_TEMPLATE_BYTES).decode(errors="replace")
    elif isinstance(template, list):  # several, each with a name
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return _with_named_tokens(template, options) if isinstance(template, str) else None


def _with_named_tokens(template: str, options: Options) -> str:
    """A template may use any token that the options name, but a run keeps only three of the roles.

    The others are set in the template's first lines, and so travel with it into every export.
    """
    usual, named = (
        _USUAL_TOKENS.get(_kind(options.get("tokenizer_class")), {}),
        named_tokens(options),
    )
    tokens = {f"{role}_token": text for role, text in usual.items()} | named
    lines = []
    for name, token in tokens.items():
        is_kept = name in ("bos_token", "eos_token", "pad_token") and named.get(name)
        if re.search(rf"\b{name}\b", template) and not is_kept:
            lines.append(f"{{% set {name} = {json.dumps(spelling(token) or '')} %}}\n")
    return "".join(line for line in lines if line not in template) + template


def _build(folder: Path, kind: str, options: Options) -> Tokenizer:
    """What tokenizer.json would hold, from the bare vocabulary that older folders have."""
    usual = _USUAL_TOKENS.get(kind, {})
    paths = [member(folder, name) for name in (WORDPIECE_FILES if usual is _BERT else BPE_FILES)]
    if kind not in ("bert", "distilbert", "gpt2", "roberta") or not all(
        path.is_file() for path in paths
    ):
        raise TfmError(
            f"{folder} has no {TOKENIZER}, nor BERT's vocab.txt, nor the vocab.json and merges.txt "
            "of GPT-2 or RoBERTa. To make one, load the tokenizer with transformers' "
            "AutoTokenizer and call save_pretrained."
        )
    for path in paths:
        read_bytes(path, MAX_TOKENIZER_BYTES)  # refuses a file of absurd size
    roles = {role: spelling(options.get(f"{role}_token")) or usual[role] for role in usual}
    try:
        backend = _wordpiece(paths[0], roles) if usual is _BERT else _bpe(paths, roles, options)
        _add_roles(backend, roles)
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


def _bpe(paths: list[Path], roles: dict[str, str], options: Options) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE.from_file(*map(str, paths)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if "cls" in roles:
        prefix_space = options.get("add_prefix_space") is True
        sep, cls = _frame(backend, roles)
        backend.post_processor = processors.RobertaProcessing(sep, cls, True, prefix_space)
    else:  # transformers obeys these two options only where there is no tokenizer.json
        start, end = ([roles[r]] if options.get(f"add_{r}_token") else [] for r in ("bos", "eos"))
        ids = [(token, backend.token_to_id(token)) for token in {*start, *end}]
        single = [*start, "$A", *end]
        backend.post_processor = processors.TemplateProcessing(single, special_tokens=ids)
    return backend


def _frame(backend: tokenizers.Tokenizer, roles: dict[str, str]) -> list[tuple[str, int]]:
    """The tokens that end and start a text, with their ids."""
    ids = {role: backend.token_to_id(roles[role]) for role in ("unk", "sep", "cls")}
    if missing := [roles[role] for role, id in ids.items() if id is None]:
        raise ValueError(f"it has no {missing[0]}")
    return [(roles[role], ids[role] or 0) for role in ("sep", "cls")]


def _add_roles(backend: tokenizers.Tokenizer, roles: dict[str, str]) -> None:
    known = [text for text in roles.values() if backend.token_to_id(text) is not None]
    # RoBERTa's <mask> stands for a word together with the space before it.
    tokens = [tokenizers.AddedToken(text, special=True, lstrip=text == "<mask>") for text in known]
    backend.add_tokens(tokens)


def _special_tokens(
    tokenizer: Tokenizer, options: Options, numbered: dict[str, Any]
) -> SpecialTokens:
    """The roles by name in tokenizer_config.json, by id in the model's configs, or by spelling."""

    def ids(role: str) -> list[int]:
        name, listed = spelling(options.get(f"{role}_token")), numbered.get(f"{role}_token_id")
        given = [tokenizer.backend.token_to_id(name) if name and name.isprintable() else None]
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
