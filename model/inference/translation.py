"""Translation: the encoder reads a sentence once, and the decoder writes while attending to it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tfm.model.inference.beam import Beam, run_search
from tfm.model.inference.completion import Completion, Draft, Pace
from tfm.model.inference.decoding import Decoding, known_only, pad
from tfm.model.inference.generate import DEFAULTS, draw_texts, require_architecture
from tfm.model.inference.prompts import Prompt
from tfm.model.inference.sampling import Sampler, penalise_repeats
from tfm.model.inference.search import best_texts, ending_rule
from tfm.model.inference.settings import DEFAULT_BEAM, DEFAULT_LENGTH_PENALTY, Sampling, Search
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, ignore

Translation = Completion
Progress = Callable[[int], None]  # told how many more sentences are done

BATCH_TOKENS = 6_000  # source tokens × hypotheses in one batch


def translate(
    model: Model,
    sentences: Sequence[str],
    *,
    beam: int = DEFAULT_BEAM,
    length_penalty: float = DEFAULT_LENGTH_PENALTY,
    n_best: int = 1,
    max_tokens: int | None = None,
    progress: Progress | None = None,
    notify: Notify = ignore,
) -> list[Translation]:
    """One translation for each sentence, in order. Each is one line; a blank sentence gives ""."""
    search, sampling = Search(beam, length_penalty, n_best), Sampling(max_tokens=max_tokens)
    return translate_with(model, sentences, search, sampling, progress=progress, notify=notify)


@torch.inference_mode()
def translate_with(
    model: Model,
    sentences: Sequence[str],
    search: Search | None,
    sampling: Sampling = DEFAULTS,
    *,
    progress: Progress | None = None,
    notify: Notify = ignore,
    batch_size: int | None = None,
) -> list[Translation]:
    """`translate` with every setting. With no `search`, each sentence's samples are drawn."""
    require_architecture(model, "encoder-decoder")
    copies = 1 if search else sampling.samples
    sources = [source for source in _sources(model, sentences, notify) for _ in range(copies)]
    results = [Translation("", [], "eos") for _ in sources]
    report = progress or (lambda count: None)
    report(sources.count([]))
    model = dataclasses.replace(model, network=with_kernels(model.network))
    for batch in _by_length(sources, search.width if search else 1, batch_size):
        chosen = [sources[index] for index in batch]
        if search:
            found = _search(model, chosen, search, sampling)
        else:
            found = _draw(model, chosen, [index % copies for index in batch], sampling)
        for index, translation in zip(batch, found, strict=True):
            results[index] = _on_one_line(translation)
        report(len(batch))
    return results


def _sources(model: Model, sentences: Sequence[str], notify: Notify) -> list[list[int]]:
    """Each sentence's ids and the end mark; nothing for a blank one."""
    room, eos = model.config.context - 1, _marks(model)[1]
    encoded = model.tokenizer.encode_batch(sentence.strip() for sentence in sentences)
    if long := sum(len(ids) > room for ids in encoded):
        notify(
            f"The end of {long:,} of {len(encoded):,} sentences was cut, because the model reads "
            f"at most {room:,} tokens. Put each sentence on a line of its own."
        )
    return [[*ids[:room], eos] if ids else [] for ids in encoded]


def _by_length(sources: list[list[int]], width: int, most: int | None) -> Iterator[list[int]]:
    """The indices of sentences of like length, so that a batch has little padding."""
    order = sorted((i for i, ids in enumerate(sources) if ids), key=lambda i: -len(sources[i]))
    start = 0
    while start < len(order):
        size = max(
            1, most // width if most else BATCH_TOKENS // width // len(sources[order[start]])
        )
        yield order[start : start + size]
        start += size


def _begin(model: Model, sources: list[list[int]]) -> Decoding:
    memory = model.network.encode(*pad(sources, model.network.device))
    return Decoding(model.network, [[_marks(model)[0]] for _ in sources], memory)


def _search(
    model: Model, sources: list[list[int]], search: Search, sampling: Sampling
) -> list[Translation]:
    tokenizer, pace, limit = model.tokenizer, Pace(), _limit(model, sampling)
    draft = partial(Draft, tokenizer, limit, sampling.stop, continues=False)
    has_ended = ending_rule(tokenizer, limit, sampling, draft)

    def is_over(source: list[int], ids: tuple[int, ...]) -> bool:
        return has_ended(ids) or (sampling.max_tokens is None and _is_stuck(source, ids))

    decoding = _begin(model, sources)
    beams = [Beam(search, partial(is_over, source)) for source in sources]

    def log_probs() -> Tensor:
        logits = known_only(decoding.logits(), tokenizer)
        if sampling.repetition_penalty != 1:
            for row, window in zip(logits, decoding.windows, strict=True):
                row[:] = penalise_repeats(row, set(window[1:]), sampling.repetition_penalty)
        pace.step()
        return logits.log_softmax(dim=-1)

    run_search(decoding, beams, log_probs)
    return [best_texts(beam, draft, pace) for beam in beams]


def _draw(
    model: Model, sources: list[list[int]], samples: list[int], sampling: Sampling
) -> list[Translation]:
    tokenizer, pace, limit = model.tokenizer, Pace(), _limit(model, sampling)
    samplers = [Sampler(sampling, *job) for job in zip(sources, samples, strict=True)]
    for sampler in samplers:
        sampler.seen.clear()  # a name that is copied from the source is no repetition
    drafts = [Draft(tokenizer, limit, sampling.stop, continues=False) for _ in sources]
    decoding = _begin(model, sources)
    prompts = [Prompt(window.copy()) for window in decoding.windows]
    events = draw_texts(decoding, tokenizer, prompts, samplers, drafts, pace)
    done = {row: event for row, event in events if isinstance(event, Completion)}
    return [done[row] for row in range(len(sources))]


def _is_stuck(source: list[int], ids: tuple[int, ...]) -> bool:
    """A weak model goes round in circles. Length alone is no sign: a reply may well be long."""
    if len(ids) < 2 * len(source) + 8:
        return False
    return sum(ids[start : start + 4] == ids[-4:] for start in range(len(ids))) >= 3


def _limit(model: Model, sampling: Sampling) -> int:
    return min(sampling.max_tokens or model.config.context, model.config.context)


def _marks(model: Model) -> tuple[int, int]:
    bos, eos = model.tokenizer.specials.bos, model.tokenizer.specials.eos
    if eos is None:
        raise TfmError(f"{model.name} has no token that ends a sentence, so it cannot translate.")
    return eos if bos is None else bos, eos


def _on_one_line(translation: Translation) -> Translation:
    return dataclasses.replace(
        translation,
        text=" ".join(translation.text.splitlines()).strip(),
        alternatives=tuple(map(_on_one_line, translation.alternatives)),
    )
