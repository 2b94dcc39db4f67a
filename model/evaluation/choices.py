"""The log-probability of each choice after its question, with each question read only once.

The plain way runs "question + choice" through the network for every choice. Here the questions go
first, into a KV cache, and each choice then attends to its own question's keys and values.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tfm.model.cache import KVCache
from tfm.model.data.choices import Question
from tfm.model.evaluation.job import Evaluation
from tfm.model.inference.decoding import pad
from tfm.model.kernels.switch import with_kernels
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import TfmError

# These trade memory and padding against the speed of larger matrix products.
_QUESTION_TOKENS = 1024  # in one batch
_CHOICE_TOKENS = 256
_CACHED_TOKENS = 2048  # of the questions that are copied for one batch of choices


class Encoded(NamedTuple):
    prompt: list[int]
    choices: list[list[int]]


def score_choices(job: Evaluation, questions: Sequence[Question]) -> list[list[float]]:
    """For each question, the summed log-probability of a space and each of its choices."""
    encoded = _encode(job, questions)
    network = with_kernels(job.model.network, job.notify)
    scores: dict[int, list[float]] = {}
    for numbers in _like_lengths([len(own.prompt) for own in encoded], _QUESTION_TOKENS):
        found = choice_log_probabilities(network, [encoded[number] for number in numbers])
        scores.update(zip(numbers, found, strict=True))
        job.progress(len(scores), len(questions))
    return [scores[number] for number in range(len(questions))]


@torch.inference_mode()
def choice_log_probabilities(network: Transformer, batch: Sequence[Encoded]) -> list[list[float]]:
    device, cache = network.device, KVCache(network.config.layers)
    ids, mask = _padded([question.prompt for question in batch], device, left=True)
    last = network.hidden(ids, mask, cache=cache, last=1)[:, -1]
    after_question = network.logits(last).float().log_softmax(dim=-1)  # (questions, vocabulary)

    choices = [choice for question in batch for choice in question.choices]
    owners = [number for number, question in enumerate(batch) for _ in question.choices]
    totals = after_question[owners, [choice[0] for choice in choices]]  # each one's first token

    longer = [number for number, choice in enumerate(choices) if len(choice) > 1]
    lengths = [len(choices[number]) - 1 for number in longer]
    for places in _like_lengths(lengths, _CHOICE_TOKENS, _CACHED_TOKENS // ids.size(1)):
        numbers = [longer[place] for place in places]
        rows = torch.tensor([owners[number] for number in numbers], device=device)
        rest = _after_first_token(
            network, _branch(cache, rows), mask[rows], [choices[number] for number in numbers]
        )
        totals[numbers] += rest
    remaining = iter(totals.tolist())
    return [list(itertools.islice(remaining, len(question.choices))) for question in batch]


def _after_first_token(
    network: Transformer, cache: KVCache, cached_mask: Tensor, choices: list[list[int]]
) -> Tensor:
    """The summed log-probability of each choice's other tokens. `cache` has their questions."""
    ids, mask = _padded(choices, network.device)
    inputs, targets, is_scored = ids[:, :-1], ids[:, 1:], mask[:, 1:]
    hidden = network.hidden(inputs, torch.cat([cached_mask, is_scored], dim=1), cache=cache)
    logits = network.logits(hidden[is_scored]).float()
    chosen = logits.log_softmax(dim=-1).gather(1, targets[is_scored][:, None])
    return chosen.new_zeros(targets.shape).masked_scatter(is_scored, chosen).sum(dim=1)


def _branch(cache: KVCache, rows: Tensor) -> KVCache:
    """A new cache with these rows, which can grow while `cache` stays as it is."""
    branch = copy.copy(cache)
    branch.self_attention = [copy.copy(layer) for layer in cache.self_attention]
    branch.select(rows, same_sources=True)
    return branch


def _padded(
    rows: list[list[int]], device: torch.device, left: bool = False
) -> tuple[Tensor, Tensor]:
    ids, mask = pad(rows, device, left=left)
    return ids, torch.ones_like(ids, dtype=torch.bool) if mask is None else mask


def _like_lengths(lengths: list[int], tokens: int, most_rows: int = 256) -> Iterator[list[int]]:
    """Batches of numbers from long to short. Padding adds at most a third to any row."""
    waiting = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    start = 0
    while start < len(waiting):
        longest = lengths[waiting[start]]
        fitting = waiting[start : start + max(1, min(most_rows, tokens // longest))]
        batch = [number for number in fitting if 3 * longest <= 4 * lengths[number] + 4]
        start += len(batch)
        yield batch


def _encode(job: Evaluation, questions: Sequence[Question]) -> list[Encoded]:
    """A choice's tokens are those that it adds to its question, as in lm-eval."""
    tokenizer = job.model.tokenizer
    frame = tokenizer.frame([-1])
    opening = frame[: frame.index(-1)]  # such as Llama's <s>
    encoded, cut = [], []
    for question in questions:
        texts = [question.prompt, *(f"{question.prompt} {text}" for text in question.choices)]
        prompt, *wholes = tokenizer.encode_batch(texts)
        choices = [
            whole[len(prompt) :] if whole[: len(prompt)] == prompt else tokenizer.encode(f" {text}")
            for whole, text in zip(wholes, question.choices, strict=True)
        ]
        # A choice's last token is only a target, so it needs no place in the context.
        room = job.context - len(opening) - (max(map(len, choices)) - 1)
        if room < 1 or not prompt or not all(choices):
            raise TfmError(
                f"{question.where}: the question or a choice has no tokens, or a choice is longer "
                f"than the context of {job.context:,}. Remove it, or use a model that reads more."
            )
        if len(prompt) > room:
            cut.append(question.where)
        encoded.append(Encoded(opening + prompt[-room:], choices))
    if cut:
        job.notify(
            f"Questions that lost their start, to fit the context of {job.context:,} tokens: "
            f"{len(cut):,} of {len(questions):,}, first {cut[0]}."
        )
    return encoded
