"""Beam search for the likeliest continuation of a prompt."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tfm.model.inference.beam import Beam, run_search
from tfm.model.inference.completion import Completion, Draft, Pace
from tfm.model.inference.decoding import end_ids, known_only
from tfm.model.inference.generate import DEFAULTS, batches, require_architecture
from tfm.model.inference.prompts import Prompt, prefill, read_prompt
from tfm.model.inference.sampling import penalise_repeats
from tfm.model.inference.settings import DEFAULT_BATCH_SIZE, DEFAULT_MAX_TOKENS, Sampling, Search
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.tokenizer import Tokenizer


def search_many(
    model: Model,
    prompts: Iterable[str | Sequence[int]],
    search: Search,
    sampling: Sampling = DEFAULTS,
    notify: Notify = ignore,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> Iterator[Completion]:
    """The best text for each prompt, in order. What `sampling` says about chance is not used."""
    require_architecture(model, "decoder")
    starts = (read_prompt(model, prompt, sampling.back_up, notify) for prompt in prompts)
    for batch in batches(starts, max(1, batch_size // search.width)):
        yield from _search(model, batch, search, sampling)


@torch.inference_mode()
def _search(
    model: Model, prompts: list[Prompt], search: Search, sampling: Sampling
) -> list[Completion]:
    tokenizer, pace = model.tokenizer, Pace()
    limit = sampling.max_tokens or DEFAULT_MAX_TOKENS
    decoding, prompts = prefill(with_kernels(model.network), tokenizer, prompts)
    drafts = [partial(Draft, tokenizer, limit, sampling.stop, owed=p.owed) for p in prompts]
    beams = [Beam(search, ending_rule(tokenizer, limit, sampling, draft)) for draft in drafts]

    def log_probs() -> Tensor:
        logits = known_only(decoding.logits(), tokenizer)
        rows = [(p, alive) for p, beam in zip(prompts, beams, strict=True) for alive in beam.alive]
        for row, (prompt, alive) in zip(logits, rows, strict=True):
            if not alive.ids:
                row[:] = prompt.constrain(row, tokenizer)
            row[:] = penalise_repeats(row, {*prompt.ids, *alive.ids}, sampling.repetition_penalty)
        pace.step()
        return logits.log_softmax(dim=-1)

    run_search(decoding, beams, log_probs)
    return [best_texts(beam, draft, pace) for beam, draft in zip(beams, drafts, strict=True)]


def ending_rule(
    tokenizer: Tokenizer, limit: int, sampling: Sampling, draft: Callable[[], Draft]
) -> Callable[[tuple[int, ...]], bool]:
    """Whether a hypothesis has ended. Spelling it out is slow, so that waits for a reason."""
    ends = end_ids(tokenizer)

    def has_ended(ids: tuple[int, ...]) -> bool:
        may_have = ids[-1] in ends or len(ids) >= limit or bool(sampling.stop)
        return may_have and _write(draft(), ids).stop_reason is not None

    return has_ended


def best_texts(beam: Beam, draft: Callable[[], Draft], pace: Pace) -> Completion:
    """The winner of a finished search, with the runners-up as its alternatives."""
    if not beam.finished:
        raise TfmError("The model's scores are not numbers, so its weights must be damaged.")
    best, *others = (
        _write(draft(), hypothesis.ids).finish(pace.tokens_per_second, beam.score(hypothesis))
        for hypothesis in beam.finished[: beam.search.n_best]
    )
    return dataclasses.replace(best, alternatives=tuple(others))


def _write(draft: Draft, ids: Iterable[int]) -> Draft:
    for token in ids:
        draft.add(token)
    return draft
