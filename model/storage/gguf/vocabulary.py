"""A tokenizer in GGUF's terms.

llama.cpp does not read tokenizer.json. It has the known ways of splitting text built in, and the
file names one. Its stock converter tells them by a list of published tokenizers, which a newly
trained one is not on; here they are told by what tokenizer.json says that they do.
"""

import json
import re
from typing import Any

import gguf

from tfm.tokenizer.bpe import WORDS_WITH_MARKS
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.tokenizer import Tokenizer

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The steps of a pre-tokenizer, as `_step` spells them → llama.cpp's name for it.
_SPLITS: dict[tuple[str, ...], str] = {
    ("words and bytes",): "gpt-2",
    ("single digits", "words and bytes"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}"), "bytes"): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"): "llama-bpe",
    (WORDS_WITH_MARKS, "bytes"): "bloom",
}
# A merge that can never apply, since each side is longer than a byte and no merge makes one.
_IDLE_MERGE = "<none> <none>"


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """`size` is the model's, which may have rows that no token uses."""
    stored = json.loads(tokenizer.backend.to_str())
    model = stored["model"]
    if model["type"] != "BPE":
        raise _refusal(f"model, {model['type']}")
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise _refusal(option)
    spelled = [tokenizer.backend.id_to_token(id) for id in range(size)]
    tokens = [f"[PAD{id}]" if token is None else token for id, token in enumerate(spelled)]
    if _is_sentencepiece(stored):
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(tokens, model["merges"]))
        if (unknown := model["vocab"].get(model.get("unk_token"))) is not None:
            writer.add_unk_token_id(unknown)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_name(stored))
        # llama.cpp refuses a file with no merges, which a byte-level run has.
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or [_IDLE_MERGE])
    writer.add_token_list(tokens)
    writer.add_token_types(_token_types(spelled, stored))
    _add_roles(writer, tokenizer)


def splits_as_qwen(tokenizer: Tokenizer) -> bool:
    steps = _steps(json.loads(tokenizer.backend.to_str())["pre_tokenizer"])
    return _SPLITS.get(tuple(map(_step, steps))) == "qwen2"


def _split_name(stored: dict[str, Any]) -> str:
    name = _SPLITS.get(tuple(map(_step, _steps(stored["pre_tokenizer"]))))
    if name is None:
        raise _refusal("pre_tokenizer")
    # llama.cpp normalises nothing. Qwen's NFC changes only text with detached accents.
    kinds = [step["type"] for step in _steps(stored["normalizer"])]
    if kinds and (name, kinds) != ("qwen2", ["NFC"]):
        raise _refusal("normalizer")
    if bool(stored["model"].get("ignore_merges")) != (name == "llama-bpe"):
        raise _refusal("ignore_merges")
    return name


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part is None or part["type"] != "Sequence":
        return [] if part is None else [part]
    inner = part.get("pretokenizers") or part.get("normalizers") or []
    return [step for item in inner for step in _steps(item)]


def _step(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words and bytes" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "single digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex", "unknown")
    return "unknown"


def _is_sentencepiece(stored: dict[str, Any]) -> bool:
    """Llama 2's kind: "▁" for a space, one put in front, no splitting, and bytes as a fallback."""
    steps = _steps(stored["normalizer"]) + _steps(stored["pre_tokenizer"])
    older = [step.get("prepend") or step.get("content") for step in steps] == ["▁", "▁"]
    newer = [step["type"] for step in steps] == ["Metaspace"] and (
        steps[0]["prepend_scheme"] != "never" and not steps[0]["split"]
    )
    return bool(stored["model"].get("byte_fallback")) and (older or newer)


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece first makes the token with the highest score, so early merges score high."""
    first = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    return [-float(first.get(token, len(merges))) for token in tokens]


def _token_types(tokens: list[str | None], stored: dict[str, Any]) -> list[int]:
    kinds, model = gguf.TokenType, stored["model"]
    types = [kinds.UNUSED if token is None else kinds.NORMAL for token in tokens]
    for added in stored["added_tokens"]:
        types[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    for id, token in enumerate(tokens):
        if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token or ""):
            types[id] = kinds.BYTE
    return [int(kind) for kind in types]


def _add_roles(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    specials = tokenizer.specials
    framed = tokenizer.frame([-1])
    before, after = framed[: framed.index(-1)], framed[framed.index(-1) + 1 :]
    if len(before) > 1 or after not in ([], [specials.eos]):
        raise _refusal("post_processor")
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    end_of_turn, end_of_message, *_ = (*specials.extra_eos, None, None)
    roles = [
        (writer.add_bos_token_id, before[0] if before else specials.bos),
        (writer.add_eos_token_id, specials.eos),
        (writer.add_pad_token_id, specials.pad),
        (writer.add_eot_token_id, end_of_turn),
        (writer.add_eom_token_id, end_of_message),
    ]
    for add, id in roles:
        if id is not None:
            add(id)


def _refusal(part: str) -> TfmError:
    return TfmError(
        f"GGUF cannot hold this tokenizer's {part}: llama.cpp would give other ids. It can hold "
        "tfm's own tokenizers and those of GPT-2, SmolLM, Qwen and Llama. Use --format hf."
    )
