"""Make a tokenizer give the ids that it gives in transformers 5, which obeys tokenizer_config.json.

There, a class such as LlamaTokenizer takes only the vocabulary from tokenizer.json, and builds the
other steps from its options. `kind` is that class's name in lower case: "llama", "xlmroberta".
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

Options = dict[str, Any]  # the contents of tokenizer_config.json

_TOKEN_FLAGS = ("content", "special", "normalized", "lstrip", "rstrip", "single_word")
_BLANK = re.compile(r"<extra_id_\d+>")  # T5's
_NO_STEP: Any = None  # which the library takes, though its types do not say so


def spelling(token: object) -> str | None:
    """A token is given as its text, or as an object that holds the text."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def named_tokens(options: Options) -> dict[str, Any]:
    """The tokens with a role, such as `sep_token`. A role that is switched off has None."""
    extra = options.get("extra_special_tokens")
    named = options | (extra if isinstance(extra, dict) else {})
    roles = (key for key in named if re.fullmatch(r"[a-z_]+_token", key))
    return {role: named[role] for role in roles if named[role] is None or spelling(named[role])}


def add_tokens(backend: tokenizers.Tokenizer, options: Options, room: int | None) -> None:
    """Add the tokens that only the options list, in the order of their ids.

    Those beyond the model's `room` are left out, since it has no vectors for them.
    """
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    size = backend.get_vocab_size()
    for entry in _listed_tokens(options):
        is_new = backend.token_to_id(entry["content"]) is None
        flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        says_nothing_new = entry["content"] in added and "lstrip" not in flags
        if says_nothing_new or (is_new and room is not None and size >= room):
            continue
        backend.add_tokens([tokenizers.AddedToken(**flags)])
        added.add(entry["content"])
        if is_new:
            size += 1


def _listed_tokens(options: Options) -> Iterator[dict[str, Any]]:
    special = [token for token in named_tokens(options).values() if token]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        special += options[key] if isinstance(options.get(key), list) else []
    spellings = set(map(spelling, special))
    by_id = options.get("added_tokens_decoder") or {}
    for id in sorted(by_id, key=int):
        yield {"special": by_id[id]["content"] in spellings} | by_id[id]
    numbered = {entry["content"] for entry in by_id.values()}
    for token in (token for token in special if spelling(token) not in numbered):
        yield (token if isinstance(token, dict) else {"content": token}) | {"special": True}


def with_typed_blanks(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """T5's <extra_id_0> is a blank that the user types, and tfm never reads typed text as special.

    As an ordinary added token, it is found whole, with no space token before it.
    """
    added = backend.get_added_tokens_decoder().values()
    if not any(token.special and _BLANK.fullmatch(token.content) for token in added):
        return backend
    stored = json.loads(backend.to_str())
    for token in stored["added_tokens"]:
        token["special"] = token["special"] and not _BLANK.fullmatch(token["content"])
    return tokenizers.Tokenizer.from_str(json.dumps(stored))


def follow_options(backend: tokenizers.Tokenizer, kind: str, options: Options) -> None:
    """Set how text is normalised and split."""
    prefix_space = options.get("add_prefix_space")
    if kind in ("bert", "distilbert"):
        _follow_bert(backend, options)
    elif kind in ("gpt2", "roberta", "gptneox", "qwen2"):
        _follow_byte_level(backend, kind, prefix_space is True)
    elif kind == "llama" and getattr(backend.model, "byte_fallback", False):
        _follow_llama(backend, prefix_space is not False, options.get("legacy") is True)
    elif kind in ("t5", "xlmroberta") and isinstance(backend.model, tokenizers.models.Unigram):
        scheme = "never" if kind == "xlmroberta" and prefix_space is False else "always"
        # SentencePiece drops spaces at the ends of a text. Flan-T5's tokenizer.json keeps them.
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _follow_bert(backend: tokenizers.Tokenizer, options: Options) -> None:
    if type(backend.normalizer) is normalizers.BertNormalizer:
        accents = options.get("strip_accents")
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=options.get("tokenize_chinese_chars") is not False,
            strip_accents=accents if isinstance(accents, bool) else None,
            lowercase=options.get("do_lower_case") is not False,
        )


def _follow_byte_level(backend: tokenizers.Tokenizer, kind: str, prefix_space: bool) -> None:
    split = backend.pre_tokenizer
    if kind == "qwen2" and isinstance(split, pre_tokenizers.Sequence):
        split = split[1]  # after the step that finds the words
    if isinstance(split, pre_tokenizers.ByteLevel):
        split.add_prefix_space = prefix_space
    elif prefix_space:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    if kind == "gptneox":  # its class drops any start token that tokenizer.json adds
        backend.post_processor = processors.ByteLevel()


def _follow_llama(backend: tokenizers.Tokenizer, prefix_space: bool, legacy: bool) -> None:
    """A space goes before the text and, with `legacy`, also after each special token."""
    scheme = "never" if not prefix_space else "always" if legacy else "first"
    backend.normalizer = _NO_STEP
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix_space:
        steps.append(decoders.Strip(content=" ", left=1))
    backend.decoder = decoders.Sequence(steps)
