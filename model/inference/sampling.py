"""Sampling: score the next token, draw one, add it to the text, and repeat.

`sample` is that loop, and `Sampler.draw` goes from one row of logits to one token. Each filter
takes and returns one row of logits.
"""

import hashlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tfm.model.hooks import Hooks
from tfm.model.inference.completion import Completion, Stopwatch
from tfm.model.inference.decoding import known_only
from tfm.model.inference.prompts import Prompt, prefill
from tfm.model.inference.settings import DEFAULT_TEMPERATURE, Sampling
from tfm.model.storage.run import Model

COLDEST = 1e-6  # any lower temperature is as good as greedy, and dividing by it could overflow


@torch.inference_mode()
def sample(
    model: Model, prompts: Sequence[Prompt], sampling: Sampling, hooks: Hooks | None = None
) -> Iterator[tuple[int, str | Completion]]:
    """Write a text for each prompt, all in one batch. A text that has ended leaves the batch.

    Yields a prompt's index with each piece of its text, and at last with its Completion.
    """
    tokenizer, stopwatch = model.tokenizer, Stopwatch()
    samplers = [Sampler(sampling, prompt) for prompt in prompts]
    decoding, prompts = prefill(model, prompts, hooks)  # one pass fills the KV cache
    drafts = [prompt.draft(model, sampling) for prompt in prompts]
    active = list(range(len(prompts)))  # for each row of the batch, the index of its prompt
    for step in itertools.count():
        logits = known_only(decoding.logits().cpu(), tokenizer)  # (rows, vocab_size)
        # The first token may have to complete the prompt's last word (token healing; prompts.py).
        tokens = [
            samplers[index].draw(row if step else prompts[index].constrain(row, tokenizer))
            for index, row in zip(active, logits, strict=True)
        ]
        stopwatch.step()
        for index, token in zip(active, tokens, strict=True):
            if piece := drafts[index].add(token):
                yield index, piece
            if drafts[index].stop_reason:
                yield index, drafts[index].finish(stopwatch.tokens_per_second)
        rows = [row for row, index in enumerate(active) if not drafts[index].stop_reason]
        if not rows:
            return
        decoding.advance(rows, [tokens[row] for row in rows])  # a forward pass on the new tokens
        active = [active[row] for row in rows]


def sample_whole(
    model: Model, prompts: Sequence[Prompt], sampling: Sampling, hooks: Hooks | None = None
) -> list[Completion]:
    """`sample` for a caller that wants only the finished texts, in the order of the prompts."""
    events = sample(model, prompts, sampling, hooks)
    done = {index: event for index, event in events if isinstance(event, Completion)}
    return [done[index] for index in range(len(prompts))]


def penalise_repeats(logits: Tensor, seen: Collection[int], penalty: float) -> Tensor:
    """Lower the score of each token seen so far, whatever its sign (Keskar et al. 2019)."""
    if penalty == 1:
        return logits
    ids = torch.tensor(list(seen), dtype=torch.long, device=logits.device)
    scores = logits[ids]
    return logits.index_put((ids,), torch.where(scores > 0, scores / penalty, scores * penalty))


def keep_top_k(logits: Tensor, k: int) -> Tensor:
    if not 0 < k < len(logits):
        return logits
    best = logits.topk(k)
    return torch.full_like(logits, -math.inf).index_put((best.indices,), best.values)


def keep_top_p(logits: Tensor, p: float) -> Tensor:
    """Keep the fewest tokens whose probabilities reach `p`: with 0.7, two of 0.5, 0.3, 0.2."""
    if p >= 1:
        return logits
    probabilities = logits.softmax(dim=0)
    # Sorting a vocabulary is slow. Tokens this rare add up to under 1 − p, so none can be needed.
    count = int((probabilities >= (1 - p) / (2 * len(logits))).sum())
    ranked = probabilities.topk(count).values
    return keep_top_k(logits, 1 + int((ranked.cumsum(dim=0) < p).sum()))


def keep_min_p(logits: Tensor, p: float) -> Tensor:
    """Keep the tokens that are at least `p` times as likely as the likeliest."""
    return logits if p <= 0 else logits.masked_fill(logits < logits.max() + math.log(p), -math.inf)


class Sampler:
    """Draws the tokens of one text, with random numbers that no other text in a batch shares."""

    def __init__(self, sampling: Sampling, prompt: Prompt) -> None:
        self.sampling = sampling
        self.seen = prompt.used_ids
        seed = None
        if sampling.seed is not None:
            ids = prompt.source or prompt.before_backing_up or prompt.ids
            identity = (sampling.seed, prompt.sample, ids)
            seed = int.from_bytes(hashlib.sha256(repr(identity).encode()).digest())
        self.random = np.random.default_rng(seed)

    def draw(self, logits: Tensor) -> int:
        """Penalise repeats, divide by the temperature, filter, and draw one token.

        `logits` is (vocab_size,), on the CPU. A temperature of 0 takes the likeliest token.
        """
        settings = self.sampling
        temperature = DEFAULT_TEMPERATURE if settings.temperature is None else settings.temperature
        logits = penalise_repeats(logits, self.seen, settings.repetition_penalty)
        if temperature < COLDEST:
            scores = logits.numpy()
        else:
            logits = keep_top_k((logits - logits.max()) / min(temperature, 1e30), settings.top_k)
            logits = keep_min_p(keep_top_p(logits, settings.top_p), settings.min_p)
            scores = logits.numpy() + self._gumbel_noise(len(logits))
        token = int(scores.argmax())
        self.seen.add(token)
        return token

    def _gumbel_noise(self, count: int) -> np.ndarray:
        """The Gumbel-max trick: the argmax of logits + this noise is a draw from their softmax.

        Unlike a search of cumulative probabilities, it is not upset by rounding in other tokens.
        """
        waits = self.random.standard_exponential(count, dtype=np.float32)
        # One float32 draw in 2**23 is exactly 0, which would let any token win. It stands for the
        # waits below 2**-23, so it gets the middle of that range.
        return -np.log(np.where(waits > 0, waits, np.float32(2**-24)))
