"""A text as the model reads it, and the forward pass over it that explanations watch."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tfm.model.attention import MultiHeadAttention
from tfm.model.cache import KVCache
from tfm.model.hooks import Hooks
from tfm.model.inference.encoder_input import encode_blanks
from tfm.model.inspection.heads import Kind, count_layers
from tfm.model.inspection.limits import MAX_TOKENS, check_text
from tfm.model.inspection.tokens import Tokens
from tfm.model.storage.run import Model
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify

EMBEDDING = -1  # stands for a layer, in the keys of what `watch` returns


@dataclass(frozen=True)
class Passage:
    text: Tokens
    # Only in an encoder-decoder. Its decoder reads the translation one step behind writing it.
    read: Tokens | None = None  # the start token, then the translation
    written: Tokens | None = None  # the translation, then the end token
    generated: int = 0  # how many of the text's last tokens the model wrote itself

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
    text: str,
    *,
    target: str | None = None,
    generate: int = 0,
    notify: Notify | None = None,
) -> Passage:
    """Tokenize `text`, and add the translation or the continuation that is to be explained."""
    architecture, tokenizer = model.config.architecture, model.tokenizer
    if target is not None and architecture != "encoder-decoder":
        raise UsageError("Only an encoder-decoder has a target. Leave out --target.")
    if generate and architecture != "decoder":
        raise UsageError("Only a decoder continues a text. Leave out --generate.")
    if architecture == "encoder-decoder":  # which reads a sentence without the space around it
        return _pair(model, _encode(model, check_text(text.strip())), target, notify)
    ids = _encode(model, check_text(text))
    room = min(model.config.context, MAX_TOKENS) - len(tokenizer.frame([]))
    if generate >= room:
        raise UsageError(f"This model is explained {room:,} tokens at a time. Lower --generate.")
    ids = tokenizer.frame(_cut(ids, room - generate, notify))
    new = _continue(model, ids, generate)
    return Passage(Tokens.of(tokenizer, ids + new), generated=len(new))


def _encode(model: Model, text: str) -> list[int]:
    has_blanks = model.config.architecture == "encoder"
    ids = encode_blanks(model.tokenizer, text) if has_blanks else model.tokenizer.encode(text)
    if not ids:
        raise UsageError("This model's tokenizer finds no tokens in the text. Give a sentence.")
    return ids


def _pair(model: Model, ids: list[int], target: str | None, notify: Notify | None) -> Passage:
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
    written = _cut(written, room, notify if target else None)
    return Passage(
        text=Tokens.of(tokenizer, [*ids, end]),
        read=Tokens.of(tokenizer, [start, *written]),
        written=Tokens.of(tokenizer, [*written, end]),
    )


def _cut(ids: list[int], room: int, notify: Notify | None) -> list[int]:
    if len(ids) > room and notify:
        notify(f"The text has {len(ids):,} tokens and {room:,} fit, so the rest is left out.")
    return ids[:room]


@torch.inference_mode()
def _continue(model: Model, ids: list[int], count: int) -> list[int]:
    """The likeliest token each time, so that the same command always explains the same text."""
    network, new = model.network, list[int]()
    cache = KVCache(model.config.layers)
    while len(new) < count and model.tokenizer.specials.eos not in new:
        fresh = torch.tensor([new[-1:] or ids], device=network.device)
        logits = network.logits(network.hidden(fresh, cache=cache)[0, -1])
        new.append(int(logits[: model.tokenizer.vocab_size].argmax()))
    return new


@torch.inference_mode()
def run(network: Transformer, passage: Passage, hooks: Hooks | None = None) -> Tensor:
    """The last states, (tokens, width). Logits are left out: they would be the largest array."""
    ids = torch.tensor([passage.text.ids], device=network.device)
    if passage.read is None:
        return network.hidden(ids, hooks=hooks)[0]
    read = torch.tensor([passage.read.ids], device=network.device)
    return network.hidden(read, memory=network.encode(ids, hooks=hooks), hooks=hooks)[0]


def watch(
    network: Transformer, passage: Passage, kind: Kind, names: Collection[str]
) -> dict[tuple[int, str], np.ndarray]:
    """Run the model and keep the values with these names, by layer and name."""
    seen: dict[tuple[int, str], np.ndarray] = {}

    def keep(key: tuple[int, str], value: Tensor) -> None:
        seen[key] = to_numpy(value[0])

    # Cross-attention has no embedding of its own: its queries come from the decoder's.
    stack = "encoder" if kind == "encoder" else "decoder"
    points = {(EMBEDDING, "tokens"): f"{stack}.embedding.tokens"}
    if network.config.positions in ("learned", "sinusoidal"):
        points[EMBEDDING, "positions"] = f"{stack}.embedding.positions"
    points[EMBEDDING, "embedded"] = f"{stack}.embedding.output"
    for layer in range(count_layers(network.config, kind)):
        for name in ("input", "queries", "keys", "values", "output"):
            points[layer, name] = attention_point(kind, layer, name)
        if kind != "cross":
            points[layer, "block_output"] = f"{stack}.{layer}.resid_post"
    hooks = {point: partial(keep, key) for key, point in points.items() if key[1] in names}
    run(network, passage, hooks)
    return seen


def attention_point(kind: Kind, layer: int, name: str) -> str:
    """The hook point of a value inside one attention layer."""
    stack = "encoder" if kind == "encoder" else "decoder"
    return f"{stack}.{layer}.{'cross_attention' if kind == 'cross' else 'attention'}.{name}"


def attention_module(network: Transformer, kind: Kind, layer: int) -> MultiHeadAttention:
    stack = "encoder" if kind == "encoder" else "decoder"
    part = "cross_attention" if kind == "cross" else "attention"
    module = network.get_submodule(f"{stack}.blocks.{layer}.{part}")
    assert isinstance(module, MultiHeadAttention)
    return module


def to_numpy(value: Tensor) -> np.ndarray:
    return value.detach().float().cpu().numpy()
