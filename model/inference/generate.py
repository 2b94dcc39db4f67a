"""Continuing a prompt: score the next token, draw one, add it to the text, and repeat."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from tfm.model.config import Architecture
from tfm.model.inference.completion import Completion, Draft, Pace
from tfm.model.inference.decoding import Decoding, known_only
from tfm.model.inference.prompts import Prompt, prefill, read_prompt
from tfm.model.inference.sampling import Sampler
from tfm.model.inference.settings import DEFAULT_BATCH_SIZE, DEFAULT_MAX_TOKENS, Sampling
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.tokenizer import Tokenizer

Item = TypeVar("Item")
Event = tuple[int, str | Completion]  # a row of the batch, and a piece of its text or its end
DEFAULTS = Sampling()


def generate(
    model: Model,
    prompt: str | Sequence[int],
    sampling: Sampling = DEFAULTS,
    notify: Notify = ignore,
) -> Completion:
    """Continue one prompt, given as text or as ids."""
    return next(e for e in stream(model, prompt, sampling, notify) if isinstance(e, Completion))


def stream(
    model: Model,
    prompt: str | Sequence[int],
    sampling: Sampling = DEFAULTS,
    notify: Notify = ignore,
) -> Iterator[str | Completion]:
    """For each sample in turn: the pieces of its text as they come, and then its Completion."""
    require_architecture(model, "decoder")
    start = read_prompt(model, prompt, sampling.back_up, notify)
    for sample in range(sampling.samples):
        for _, event in _continue(model, [(start, sample)], sampling):
            yield event


def generate_many(
    model: Model,
    prompts: Iterable[str | Sequence[int]],
    sampling: Sampling = DEFAULTS,
    notify: Notify = ignore,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> Iterator[Completion]:
    """Each prompt's samples, in order. They are the texts that it would get alone."""
    require_architecture(model, "decoder")
    starts = (read_prompt(model, prompt, sampling.back_up, notify) for prompt in prompts)
    jobs = ((start, sample) for start in starts for sample in range(sampling.samples))
    for batch in batches(jobs, batch_size):
        events = _continue(model, batch, sampling)
        done = {row: event for row, event in events if isinstance(event, Completion)}
        yield from (done[row] for row in range(len(batch)))


@torch.inference_mode()
def _continue(
    model: Model, jobs: Sequence[tuple[Prompt, int]], sampling: Sampling
) -> Iterator[Event]:
    tokenizer, pace = model.tokenizer, Pace()
    limit = sampling.max_tokens or DEFAULT_MAX_TOKENS
    decoding, prompts = prefill(with_kernels(model.network), tokenizer, [job[0] for job in jobs])
    samplers = [Sampler(sampling, prompt.ids, sample) for prompt, sample in jobs]
    drafts = [Draft(tokenizer, limit, sampling.stop, owed=prompt.owed) for prompt in prompts]
    yield from draw_texts(decoding, tokenizer, prompts, samplers, drafts, pace)


def draw_texts(
    decoding: Decoding,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    samplers: Sequence[Sampler],
    drafts: Sequence[Draft],
    pace: Pace,
) -> Iterator[Event]:
    """The generation loop. A text that has ended leaves the batch."""
    active = list(range(len(drafts)))
    for step in itertools.count():
        logits = known_only(decoding.logits().cpu(), tokenizer)
        tokens = [
            samplers[text].draw(row if step else prompts[text].constrain(row, tokenizer))
            for text, row in zip(active, logits, strict=True)
        ]
        pace.step()
        for text, token in zip(active, tokens, strict=True):
            if piece := drafts[text].add(token):
                yield text, piece
            if drafts[text].stop_reason:
                yield text, drafts[text].finish(pace.tokens_per_second)
        rows = [row for row, text in enumerate(active) if not drafts[text].stop_reason]
        if not rows:
            return
        decoding.advance(rows, [tokens[row] for row in rows])
        active = [active[row] for row in rows]


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def require_architecture(model: Model, wanted: Architecture) -> None:
    jobs = {
        "decoder": "continue a text",
        "encoder": "fill in blanks",
        "encoder-decoder": "translate",
    }
    found = model.config.architecture
    if found != wanted:
        raise UsageError(
            f"{model.name} can {jobs[found]}, but it cannot {jobs[wanted]}. "
            f"Use a model of the {wanted} kind."
        )
