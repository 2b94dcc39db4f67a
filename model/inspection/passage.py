"""A text as the model reads it, and the forward pass over it that explanations hook into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tfm.model.attention import MultiHeadAttention
from tfm.model.cache import KVCache
from tfm.model.hooks import Hooks
from tfm.model.inference.chat import ChatTemplate, Message
from tfm.model.inference.decoding import end_ids
from tfm.model.inference.encoder_input import encode_blanks, frame_pair, suggest_pair
from tfm.model.inference.openings import learned_a_list, opening_ids
from tfm.model.inspection.heads import Kind
from tfm.model.inspection.limits import MAX_TOKENS, check_text
from tfm.model.inspection.tokens import Tokens
from tfm.model.storage.run import Model
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore

_MESSAGE_KEYS = ("role", "content")


@dataclass(frozen=True)
class Passage:
    text: Tokens
    # Only in an encoder-decoder. Its decoder reads the translation one step behind writing it.
    read: Tokens | None = None  # the start token, then the translation
    written: Tokens | None = None  # the translation, then the end token
    generated: int = 0  # how many of the text's last tokens the model wrote itself
    segments: list[int] | None = None  # in a pair of texts, 0 or 1 for each token

    def segment_ids(self, ids: Tensor) -> Tensor | None:
        """`segments` for each row of a batch of this text."""
        return None if self.segments is None else ids.new_tensor(self.segments).expand_as(ids)

    def entering(self, kind: Kind) -> Tokens:
        """The tokens that enter the stack in which this kind of attention runs."""
        return self.text if kind == "encoder" or self.read is None else self.read

    def sides(self, kind: Kind) -> tuple[Tokens, Tokens]:
        """Queries and keys. A cross-attention query is named after the token that it writes."""
        if kind == "cross" and self.written is not None:
            return self.written, self.text
        return self.entering(kind), self.entering(kind)


def read_passage(
    model: Model,
    text: str | Sequence[Message],
    *,
    target: str | None = None,
    pair: str | None = None,
    chat: bool = False,
    system: str | None = None,
    generate: int = 0,
    notify: Notify = ignore,
) -> Passage:
    """Tokenize `text`, and add the translation or the continuation that is to be explained.

    With `chat`, the text is a user's message. A list of messages is always a conversation.
    """
    architecture, tokenizer = model.config.architecture, model.tokenizer
    chat, limit = chat or not isinstance(text, str), min(model.config.context, MAX_TOKENS)
    if target is not None and architecture != "encoder-decoder":
        raise UsageError("Only an encoder-decoder has a target. Leave out --target.")
    if pair is not None and architecture != "encoder":
        raise UsageError("Only an encoder reads a pair. Leave out --pair, or try --compare.")
    if generate and architecture != "decoder":
        raise UsageError("Only a decoder continues a text. Leave out --generate.")
    if chat and architecture != "decoder":
        raise UsageError("Only a decoder converses. Leave out --chat.")
    if system is not None and not chat:
        raise UsageError("--system opens a conversation. Add --chat, or leave it out.")
    if isinstance(text, str) and architecture == "encoder-decoder":
        # A translator reads a sentence without the space around it.
        return _translation(model, _encode(model, check_text(text.strip())), target, notify)
    if isinstance(text, str) and pair is not None:
        first, second = (_encode(model, check_text(each)) for each in (text, pair))
        ids, segments = frame_pair(model, first, second, limit, notify)
        return Passage(Tokens.of(tokenizer, ids), segments=segments)
    # Each item of a list was learned after a start token, and `generate` puts one first too.
    opening = opening_ids(model) if learned_a_list(model) else []
    framing = 0 if chat else len(opening or tokenizer.frame([]))  # a chat template has its own
    room = limit - framing
    if generate >= room:
        raise UsageError(f"This model is explained {room:,} tokens at a time. Lower --generate.")
    if isinstance(text, str) and not chat:
        suggest_pair(model, text, notify)
        ids = _cut(_encode(model, check_text(text)), room - generate, notify)
        ids = [*opening, *ids] if opening else tokenizer.frame(ids)
        preamble = 0
    else:
        ids, preamble = _conversation(model, text, system)
        ids = _cut(ids, room - generate, notify)
    new = _continue(model, ids, generate)
    tokens = Tokens.of(tokenizer, ids + new, preamble if preamble < len(ids) else 0)
    return Passage(tokens, generated=len(new))


def _conversation(
    model: Model, text: str | Sequence[Message], system: str | None
) -> tuple[list[int], int]:
    """The templated messages, and how many of their tokens precede the user's last message.

    Unless the last message is an answer, the tokens end by calling for one.
    """
    given = [{"role": "user", "content": text}] if isinstance(text, str) else list(text)
    fields = [m.get(key) if isinstance(m, dict) else None for m in given for key in _MESSAGE_KEYS]
    if not given or not all(isinstance(field, str) for field in fields):
        raise UsageError(
            'Give a text, or a list of messages like {"role": "user", "content": "Hi"}.'
        )
    check_text("".join(message["content"] for message in given))
    if system is not None:
        given = [{"role": "system", "content": system}, *given[given[0]["role"] == "system" :]]
    template = ChatTemplate.of(model)
    answered = given[-1]["role"] == "assistant"
    ids = template.encode(given).ids if answered else template.prompt(given)
    asked = [at for at, message in enumerate(given) if message["role"] == "user"]
    if not asked:
        return ids, 0
    # With another message in its place, the tokens are the same up to where it begins.
    other = template.prompt([*given[: asked[-1]], {"role": "user", "content": "\N{SECTION SIGN}"}])
    return ids, next((at for at, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b), 0)


def _encode(model: Model, text: str) -> list[int]:
    has_blanks = model.config.architecture == "encoder"
    ids = encode_blanks(model.tokenizer, text) if has_blanks else model.tokenizer.encode(text)
    if not ids:
        raise UsageError("This model's tokenizer finds no tokens in the text. Give a sentence.")
    return ids


def _translation(model: Model, ids: list[int], target: str | None, notify: Notify) -> Passage:
    tokenizer, room = model.tokenizer, min(model.config.context, MAX_TOKENS) - 1
    start, end = tokenizer.specials.bos, tokenizer.specials.eos
    if start is None or end is None:
        raise UsageError("This model's tokenizer has no start and end tokens. Use another model.")
    ids = _cut(ids, room, notify)
    if target is None:
        from tfm.model.inference.generate import translate

        written = list(translate(model, [tokenizer.decode(ids)])[0].ids)
    else:
        written = tokenizer.encode(check_text(target))
    written = _cut(written, room, notify if target else ignore)
    return Passage(
        text=Tokens.of(tokenizer, [*ids, end]),
        read=Tokens.of(tokenizer, [start, *written]),
        written=Tokens.of(tokenizer, [*written, end]),
    )


def _cut(ids: list[int], room: int, notify: Notify) -> list[int]:
    if len(ids) > room:
        notify(f"The text has {len(ids):,} tokens and {room:,} fit, so the rest is left out.")
    return ids[:room]


@torch.inference_mode()
def _continue(model: Model, ids: list[int], count: int) -> list[int]:
    """The likeliest token each time, so that the same command always explains the same text."""
    network, new = model.network, list[int]()
    cache = KVCache(model.config.layers)
    while len(new) < count and end_ids(model.tokenizer).isdisjoint(new):
        fresh = torch.tensor([new[-1:] or ids], device=network.device)
        logits = network.logits(network.hidden(fresh, cache=cache)[0, -1])
        new.append(int(logits[: model.tokenizer.vocab_size].argmax()))
    return new


@torch.inference_mode()
def run(network: Transformer, passage: Passage, hooks: Hooks | None = None) -> Tensor:
    """The last states, (tokens, width). Logits are left out: they would be the largest array."""
    ids = torch.tensor([passage.text.ids], device=network.device)
    if passage.read is None:
        return network.hidden(ids, segments=passage.segment_ids(ids), hooks=hooks)[0]
    read = torch.tensor([passage.read.ids], device=network.device)
    return network.hidden(read, memory=network.encode(ids, hooks=hooks), hooks=hooks)[0]


def stack_of(kind: Kind) -> str:
    """Cross-attention runs in the decoder."""
    return "encoder" if kind == "encoder" else "decoder"


def attention_point(kind: Kind, layer: int, name: str) -> str:
    """The hook point of a value inside one attention layer."""
    return (
        f"{stack_of(kind)}.{layer}.{'cross_attention' if kind == 'cross' else 'attention'}.{name}"
    )


def attention_module(network: Transformer, kind: Kind, layer: int) -> MultiHeadAttention:
    part = "cross_attention" if kind == "cross" else "attention"
    module = network.get_submodule(f"{stack_of(kind)}.blocks.{layer}.{part}")
    assert isinstance(module, MultiHeadAttention)
    return module


def to_numpy(value: Tensor) -> np.ndarray:
    return value.detach().float().cpu().numpy()
