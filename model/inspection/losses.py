"""How well a model of any family predicts the tokens of the text that it reads."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.hooks import Hooks
from tfm.model.inspection.forward import PromptBatch, answer_logits, in_passes
from tfm.model.inspection.prompt import Prompt
from tfm.model.storage.run import Model

ROWS_OF_LOGITS = 128  # at once; a long text's would fill the memory


def predicting_states(
    model: Model, prompt: Prompt, positions: Sequence[int], hooks: Hooks | None = None
) -> Tensor:
    """(positions, width): the state from which each of these tokens is predicted.

    In a decoder that is the state of the token before. An encoder sees every token, so each is
    masked in a row of its own.
    """
    batch = PromptBatch.of(model, [prompt])
    if model.config.architecture != "encoder" or not positions:
        return batch.hidden(hooks)[0, [position - 1 for position in positions]]
    states, mask = [], model.tokenizer.specials.mask
    assert mask is not None
    for some in in_passes(positions, model.config, len(prompt.text)):
        copies, rows = batch.repeated(len(some)), range(len(some))
        copies.ids[rows, some] = mask
        states.append(copies.hidden(hooks)[rows, some])
    return torch.cat(states)


def token_losses(model: Model, states: Tensor, ids: Sequence[int]) -> Tensor:
    """−log of the probability that each state gives to its token, in nats."""
    wanted = torch.tensor(ids, dtype=torch.long, device=states.device)
    parts = zip(states.split(ROWS_OF_LOGITS), wanted.split(ROWS_OF_LOGITS), strict=True)
    return torch.cat(
        [F.cross_entropy(answer_logits(model, x), y, reduction="none") for x, y in parts]
    )


def unmasked_positions(prompt: Prompt) -> list[int]:
    """Those of an encoder's tokens that it can be asked about: not [CLS], [SEP] or a blank."""
    return [i for i in range(len(prompt.text)) if i not in prompt.text.markers + prompt.text.blanks]
