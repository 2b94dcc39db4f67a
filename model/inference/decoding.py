"""A batch of texts that grow a token at a time, over one KV cache. Sampling and search share it."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tfm.model.cache import KVCache
from tfm.model.hooks import Hooks
from tfm.model.threads import adapt_threads
from tfm.model.transformer import Memory, Transformer
from tfm.tokenizer.tokenizer import Tokenizer


class Decoding:
    """Reads the prompts at once (the prefill), then one new token for each text in every step.

    A text that fills the context keeps the later half of it, which is read again from position 0.
    That costs one more token's work per token, where sliding by one would cost a whole context's.
    """

    def __init__(
        self,
        network: Transformer,
        prompts: Sequence[Sequence[int]],
        memory: Memory | None = None,
        hooks: Hooks | None = None,
        last: int = 1,  # so many of each prompt's last tokens get hidden states
    ) -> None:
        self.network, self.memory, self.hooks = network, memory, hooks
        self.device = network.device
        texts = [tuple(prompt) for prompt in prompts]
        # Samples of one prompt read it only once, unless a source or a hook tells the rows apart.
        distinct = texts if memory or hooks else list(dict.fromkeys(texts))
        self.windows = [list(text) for text in distinct]  # what each text's cache holds
        self.origins = list(range(len(distinct)))  # the prompt that each text began as
        self.cache = KVCache(network.config.layers)
        ids, self.attention_mask = pad(distinct, network.device, left=True)
        self.hidden = self._read(ids, last)  # (texts, last, width)
        if len(distinct) < len(texts):
            rows = [distinct.index(text) for text in texts]
            self._select(rows)
            self.hidden = self.hidden[rows]

    def logits(self) -> Tensor:
        """The scores of each text's next token, (texts, vocab_size)."""
        return self.network.logits(self.hidden[:, -1]).float()

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """Go on with the texts in `rows`, which may repeat, each followed by its token."""
        if list(rows) != list(range(len(self.windows))):
            self._select(rows)
        context = self.network.config.context
        if full := [row for row, window in enumerate(self.windows) if len(window) >= context]:
            self._slide(full, keep=context // 2)
        for window, token in zip(self.windows, tokens, strict=True):
            window.append(token)
        if self.attention_mask is not None:
            self.attention_mask = torch.cat(
                [self.attention_mask, self.attention_mask.new_ones(len(tokens), 1)], dim=1
            )
        self.hidden = self._read(torch.tensor([[token] for token in tokens]).to(self.device))

    def _read(self, ids: Tensor, last: int = 1) -> Tensor:
        adapt_threads()
        return self.network.hidden(
            ids,
            self.attention_mask,
            memory=self.memory,
            cache=self.cache,
            hooks=self.hooks,
            last=last,
        )

    def _select(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self.device)
        self.windows = [self.windows[row].copy() for row in rows]
        before, self.origins = self.origins, [self.origins[row] for row in rows]
        self.cache.select(index, same_sources=self.origins == before)
        if self.attention_mask is not None:
            self.attention_mask = self.attention_mask[index]
        if self.memory is not None and self.memory.attention_mask is not None:
            # Its states are left as they are: the cache has replaced them.
            self.memory = Memory(self.memory.states, self.memory.attention_mask[index])

    def _slide(self, rows: list[int], keep: int) -> None:
        """Shorten the full texts alone, so that no text depends on the others in its batch."""
        for row in rows:
            del self.windows[row][: -keep or None]
        self.attention_mask = pad(self.windows, self.device, left=True)[1]
        old, self.cache = self.cache, KVCache(self.network.config.layers)
        start = old.length - max(map(len, self.windows))
        for layer, kept in zip(old.self_attention, self.cache.self_attention, strict=True):
            kept.extend(*(part[:, :, start:] for part in layer.read()))
        if keep:
            shortened = [self.windows[row] for row in rows]
            fresh = Decoding(self.network, shortened, hooks=self.hooks).cache
            for layer, reread in zip(self.cache.self_attention, fresh.self_attention, strict=True):
                for part, new in zip(layer.read(), reread.read(), strict=True):
                    part[rows, :, -keep:] = new


def pad(
    rows: Sequence[Sequence[int]], device: torch.device, *, left: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Ids (rows, longest), and the attention mask: None if there is no padding."""
    longest = max(map(len, rows))
    gaps = [[-1] * (longest - len(row)) for row in rows]
    padded = [[*gap, *row] if left else [*row, *gap] for gap, row in zip(gaps, rows, strict=True)]
    ids = torch.tensor(padded, dtype=torch.long).to(device)
    return ids.clamp(min=0), ids >= 0 if any(gaps) else None


def end_ids(tokenizer: Tokenizer) -> frozenset[int]:
    specials = tokenizer.specials
    return frozenset(id for id in (specials.eos, *specials.extra_eos) if id is not None)


def known_only(logits: Tensor, tokenizer: Tokenizer) -> Tensor:
    """Rule out, in place, the ids that a network has room for and its tokenizer lacks."""
    if logits.size(-1) > tokenizer.vocab_size:
        logits[..., tokenizer.vocab_size :] = -torch.inf
    if gaps := _unused_ids(tokenizer):
        logits[..., gaps] = -torch.inf
    return logits


@functools.lru_cache(maxsize=4)
def _unused_ids(tokenizer: Tokenizer) -> list[int]:
    backend = tokenizer.backend
    if backend.get_vocab_size() == tokenizer.vocab_size:
        return []
    return [id for id in range(tokenizer.vocab_size) if backend.id_to_token(id) is None]
