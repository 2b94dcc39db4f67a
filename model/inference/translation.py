"""Translation: the encoder reads a sentence once, and the decoder writes while attending to it.

Sampling and beam search do the writing. Here are the parts that only a translator needs.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from tfm.model.inference.completion import Completion
from tfm.model.inference.prompts import Prompt, text_or_ids
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify

# Source tokens × hypotheses in one batch. More would fill the memory and be no faster.
BATCH_TOKENS = 6_000
FIRST_BLANK = "<extra_id_0>"  # T5 writes what belongs in the place of such tokens


def read_sources(
    model: Model, sentences: Sequence[object], prefix: str | None, notify: Notify
) -> list[Prompt]:
    """Each sentence's ids, closed by the end token. A blank sentence has an empty source."""
    bos, eos = model.tokenizer.specials.bos, model.tokenizer.specials.eos
    if eos is None:
        raise TfmError(f"{model.name} has no token that ends a sentence, so it cannot translate.")
    room, start = model.config.context - 1, [eos if bos is None else bos]
    before = f"{prefix.strip()} " if prefix else ""
    encoded = [
        model.tokenizer.encode(sentence.strip() and before + sentence.strip())
        if isinstance(sentence, str)
        else sentence
        for sentence in (text_or_ids(model, given) for given in sentences)
    ]
    if long := sum(len(ids) > room for ids in encoded):
        notify(
            f"The end of {long:,} of {len(encoded):,} sentences was cut, because the model reads "
            f"at most {room:,} tokens. Put each sentence on a line of its own."
        )
    blank = model.tokenizer.backend.token_to_id(FIRST_BLANK)
    return [Prompt(start, [*ids[:room], eos] if ids else [], blank in ids) for ids in encoded]


def batches_by_length(
    prompts: Sequence[Prompt], beam: int, batch_size: int | None
) -> Iterator[list[int]]:
    """The indices of sentences of like length, so that a batch has little padding.

    Sentences with blanks are searched in another way, so they get batches of their own.
    """
    lengths = [len(prompt.source or ()) for prompt in prompts]
    longest_first = sorted(range(len(prompts)), key=lambda i: -lengths[i])
    for has_blanks in (False, True):
        order = [i for i in longest_first if lengths[i] and prompts[i].has_blanks == has_blanks]
        start = 0
        while start < len(order):
            rows = batch_size or BATCH_TOKENS // lengths[order[start]]
            size = max(1, rows // beam)
            yield order[start : start + size]
            start += size


def report_unfinished(model: Model, translations: Sequence[Completion], notify: Notify) -> None:
    if unfinished := sum(found.stop_reason == "length" for found in translations):
        remedy = "More training usually" if model.training else "--repetition-penalty 1.2 often"
        notify(
            f"{unfinished:,} of {len(translations):,} translations were cut, because they repeated "
            f"themselves or filled the context. {remedy} mends that."
        )


def on_one_line(translation: Completion) -> Completion:
    """A file of translations must stay in step with its source, line for line."""
    return dataclasses.replace(
        translation,
        text=" ".join(translation.text.splitlines()).strip(),
        alternatives=tuple(map(on_one_line, translation.alternatives)),
    )
