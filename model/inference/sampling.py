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
from tfm.tokenizer.common.replaceable import replaceable

COLDEST = 1e-6  # any lower temperature is as good as greedy, and dividing by it could overflow
HOTTEST = 1e30  # a higher one would be infinite in float32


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


@replaceable
def apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    """Below 1, the likely tokens become likelier still. Above 1, all become more alike."""
    return logits / temperature


@replaceable
def keep_top_k(logits: Tensor, k: int) -> Tensor:
    """Keep the `k` highest logits. The others become −∞, which softmax turns into 0."""
    best = logits.topk(min(k, len(logits)))
    return torch.full_like(logits, -math.inf).scatter(0, best.indices, best.values)


@replaceable
def keep_top_p(logits: Tensor, p: float) -> Tensor:
    """Keep the fewest tokens whose probabilities reach `p`: with 0.7, two of 0.5, 0.3, 0.2."""
    ranked, order = logits.softmax(dim=0).sort(descending=True)
    before = ranked.cumsum(dim=0) - ranked  # the total of the tokens that are likelier
    return logits.index_fill(0, order[before >= p], -math.inf)


def _keep_top_p_quickly(logits: Tensor, p: float) -> Tensor:
    """Sorting a whole vocabulary is slow, so `keep_top_p` gets only the tokens that may be kept."""
    probabilities = logits.softmax(dim=0)
    # All the tokens below this bound add up to less than 1 − p, so none of them can be needed.
    likely = (probabilities >= (1 - p) / (2 * len(logits))).nonzero()[:, 0]
    kept = keep_top_p(logits[likely], p / max(p, probabilities[likely].sum().item()))
    return torch.full_like(logits, -math.inf).scatter(0, likely, kept)


def keep_min_p(logits: Tensor, p: float) -> Tensor:
    """Keep the tokens that are at least `p` times as likely as the likeliest."""
    return logits.masked_fill(logits < logits.max() + math.log(p), -math.inf)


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
            logits = apply_temperature(logits - logits.max(), min(temperature, HOTTEST))
            if settings.top_k:
                logits = keep_top_k(logits, settings.top_k)
            if settings.top_p < 1:
                logits = _keep_top_p_quickly(logits, settings.top_p)
            if settings.min_p:
                logits = keep_min_p(logits, settings.min_p)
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
