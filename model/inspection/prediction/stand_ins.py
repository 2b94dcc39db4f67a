"""Replacing heads' outputs by stand-ins: for real, or as a gradient estimates it for all at once.

The stand-ins are zeros in an ablation, and the outputs on the comparison in a circuit search.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tfm.model.hooks import Hook, Hooks
from tfm.model.inspection.prediction.batch import Batch
from tfm.model.inspection.prediction.case import Case, scores
from tfm.model.inspection.prediction.heads import NamedHead, Sublayer


@dataclass(frozen=True, eq=False)
class StandIns:
    batch: Batch
    cases: Sequence[Case]
    outputs: Mapping[Sublayer, Tensor]  # each (rows, heads, positions, head_width)

    @torch.no_grad()
    def scores_keeping(self, kept: Collection[NamedHead]) -> Tensor:
        """Each case's score when all other heads are replaced."""
        hooks: dict[str, Hook] = {}
        for sublayer, stand_in in self.outputs.items():
            stays = [NamedHead(sublayer, head) in kept for head in range(stand_in.size(1))]
            where = torch.tensor(stays, device=stand_in.device)[:, None, None]
            hooks[sublayer.point("mixed")] = partial(Tensor.where, condition=where, other=stand_in)
        return scores(self.batch.logits(hooks), self.cases)

    def estimated_effects(self, passes: Iterable[Hooks]) -> dict[Sublayer, Tensor]:
        """What each head adds to the score over its stand-in, as (rows, heads, positions).

        To first order that is (output − stand-in) · gradient. It is summed over passes, each with
        hooks of its own.
        """
        _, own = self.batch.record(sublayer.point("mixed") for sublayer in self.outputs)
        effects = {x: torch.zeros_like(stand_in[..., 0]) for x, stand_in in self.outputs.items()}
        for hooks in passes:
            for sublayer, gradient in zip(self.outputs, self._gradients(hooks), strict=True):
                change = own[sublayer.point("mixed")] - self.outputs[sublayer]
                effects[sublayer] += (change * gradient).sum(dim=-1)
        return effects

    @torch.enable_grad()
    def _gradients(self, hooks: Hooks) -> Sequence[Tensor]:
        """A zero is added to each output, since the gradient at that zero is the output's."""
        zeros = {x: torch.zeros_like(y, requires_grad=True) for x, y in self.outputs.items()}
        adding = {x.point("mixed"): partial(torch.add, other=zero) for x, zero in zeros.items()}
        total = scores(self.batch.logits({**hooks, **adding}), self.cases).sum()
        return torch.autograd.grad(total, list(zeros.values()))
