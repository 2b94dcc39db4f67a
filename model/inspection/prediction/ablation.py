"""What an answer loses without one head or one word. It needs no exact split of the logits."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from tfm.model.inspection.forward import PromptBatch, in_passes
from tfm.model.inspection.heads import attention_layers, head_names
from tfm.model.inspection.prediction.averages import Averages, measure_each
from tfm.model.inspection.prediction.case import Case, Term
from tfm.model.inspection.prediction.replacements import HeadReplacements
from tfm.model.inspection.view import ViewInput

ABLATED_HEADS = 16  # each costs a pass, and the overview shows about half as many
MASKED_WORDS = 128  # from the start of the text; each costs a pass too


def ablation_effects(given: ViewInput, cases: Sequence[Case]) -> Averages:
    """How far the score falls when one head is switched off, for the heads a gradient picks."""
    heads = head_names(given.model.config)
    estimates = Averages.of(measure_each(given, cases, _estimated_effects)).mean
    chosen = sorted(heads, key=lambda head: -abs(estimates[head]))[:ABLATED_HEADS]

    def measured(case: Case) -> dict[str, float]:
        zeros = [_zero_outputs(case, term) for term in case.terms]
        return {
            head: case.score - sum(x.score_keeping(set(heads) - {head}) for x in zeros)
            for head in chosen
        }

    return Averages.of([measured(case) for case in given.counted("Switching heads off", cases)])


def word_effects(case: Case) -> np.ndarray:
    """How far a classifier's score falls when one word is masked, shared among its tokens.

    NaN for markers such as [CLS], and everywhere if the tokenizer has no mask token.
    """
    model, tokens, (term,) = case.model, case.prompt.text, case.terms
    effects = np.full(len(tokens), np.nan, dtype=np.float32)
    if (mask := model.tokenizer.specials.mask) is None:
        return effects
    words = [word for word in tokens.words if word[0] not in tokens.markers][:MASKED_WORDS]
    for some in in_passes(words, model.config, len(tokens)):
        copies = PromptBatch.of(model, [case.prompt] * len(some))
        for row, word in enumerate(some):
            copies.ids[row, word] = mask
        for word, score in zip(some, term.scores(copies.logits()).tolist(), strict=True):
            effects[word] = (case.score - score) / len(word)
    return effects


def _estimated_effects(case: Case) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for term in case.terms:
        effects = _zero_outputs(case, term).estimated_effects([{}])
        totals.update({head: float(effect.sum()) for head, effect in effects.items()})
    return dict(totals)


def _zero_outputs(case: Case, term: Term) -> HeadReplacements:
    batch, layers = PromptBatch.of(case.model, [term.prompt]), attention_layers(case.model.config)
    outputs = batch.record(layer.point("mixed") for layer in layers)
    zeros = {layer: torch.zeros_like(outputs[layer.point("mixed")]) for layer in layers}
    return HeadReplacements(batch, [term], zeros)
