"""Giving heads their outputs on the comparison: for real, or as a gradient estimates it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tfm.model.hooks import Hook, Hooks
from tfm.model.inspection.forward import PromptBatch
from tfm.model.inspection.heads import AttentionLayer
from tfm.model.inspection.prediction.case import Term, row_scores


@dataclass(frozen=True, eq=False)
class HeadReplacements:
    batch: PromptBatch
    terms: Sequence[Term]  # one for each row
    outputs: Mapping[AttentionLayer, Tensor]  # each (rows, heads, positions, head_width)

    def score_keeping(self, kept: Collection[str]) -> float:
        """The sum of the rows' scores, when all other heads are replaced."""
        hooks: dict[str, Hook] = {}
        for layer, other in self.outputs.items():
            stays = torch.tensor([head in kept for head in layer.heads], device=other.device)
            where = stays[:, None, None]
            hooks[layer.point("mixed")] = partial(Tensor.where, condition=where, other=other)
        return float(row_scores(self.terms, self.batch.logits(hooks)).sum())

    def estimated_effects(self, passes: Iterable[Hooks]) -> dict[str, Tensor]:
        """What each head adds to the score over its replacement, as (rows, positions).

        To first order that is (output − replacement) · gradient. It is summed over passes, each
        with hooks of its own.
        """
        points = {layer: layer.point("mixed") for layer in self.outputs}
        own = self.batch.record(points.values())
        effects = {layer: torch.zeros_like(x[..., 0]) for layer, x in self.outputs.items()}
        for hooks in passes:
            gradients = self.batch.gradients(own, partial(row_scores, self.terms), hooks)
            for layer, point in points.items():
                effects[layer] += ((own[point] - self.outputs[layer]) * gradients[point]).sum(-1)
        return {head: x[:, i] for layer, x in effects.items() for i, head in enumerate(layer.heads)}
