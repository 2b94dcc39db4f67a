"""What an answer loses without one head or one word. It needs no exact split of the logits."""

import numpy as np
import torch

from tfm.model.inspection.prediction.batch import Batch, rows_at_once
from tfm.model.inspection.prediction.case import Case, scores
from tfm.model.inspection.prediction.heads import named_heads, sublayers
from tfm.model.inspection.prediction.stand_ins import StandIns
from tfm.model.storage.run import Model

CONFIRMED = 16  # heads; each costs a pass, and the overview shows about half as many
HIDDEN_WORDS = 128  # from the start of the text; each costs a pass too


@torch.inference_mode(False)  # it needs gradients
def ablation_effects(model: Model, case: Case) -> dict[str, float]:
    """How far the score falls when one head is switched off, for the heads a gradient picks."""
    batch, attentions = Batch.of(model, [case.prompt]), sublayers(model.config)
    _, outputs = batch.record(sublayer.point("mixed") for sublayer in attentions)
    silence = {x: torch.zeros_like(outputs[x.point("mixed")]) for x in attentions}
    stand_ins, heads = StandIns(batch, [case], silence), set(named_heads(model.config).values())
    effects = stand_ins.estimated_effects([{}])
    ranked = sorted(heads, key=lambda x: (-abs(float(effects[x.sublayer][0, x.head].sum())), x))
    without = {x: float(stand_ins.scores_keeping(heads - {x})) for x in ranked[:CONFIRMED]}
    return {str(head): case.score - score for head, score in without.items()}


@torch.no_grad()
def word_effects(model: Model, case: Case) -> np.ndarray:
    """How far a classifier's score falls when one word is masked, shared among its tokens.

    NaN for markers such as [CLS], and everywhere if the tokenizer has no mask token.
    """
    tokens, mask = case.prompt.text, model.tokenizer.specials.mask
    effects = np.full(len(tokens), np.nan, dtype=np.float32)
    if mask is None:
        return effects
    words = [word for word in tokens.words if word[0] not in tokens.markers][:HIDDEN_WORDS]
    batch, size = Batch.of(model, [case.prompt]), rows_at_once(model.config, len(tokens))
    for some in (words[i : i + size] for i in range(0, len(words), size)):
        copies = batch.repeated(len(some))
        for row, word in enumerate(some):
            copies.ids[row, word] = mask
        for word, score in zip(some, scores(copies.logits(), [case]).tolist(), strict=True):
            effects[word] = (case.score - score) / len(word)
    return effects
