"""The logit lens: what the model would predict if it stopped after each block.

Every block adds to one residual stream, so the final norm and the output head can read that
stream at any depth (nostalgebraist 2020).
"""

from dataclasses import dataclass

import torch

from tfm.model.inspection.prediction.answers import Candidate, answer_probabilities, likeliest
from tfm.model.inspection.prediction.batch import Batch, answer_logits
from tfm.model.inspection.prediction.case import Case, scores
from tfm.model.inspection.prediction.heads import predicting_stack
from tfm.model.storage.run import Model

TOP = 5
POSITIONS = 32  # each costs a product with the whole vocabulary in every layer


@dataclass(frozen=True)
class LensLayer:
    layer: int
    top: list[Candidate]
    answer_probability: float
    answer_rank: int  # 1: it leads
    score: float  # see `case.scores`
    by_position: list[Candidate]  # the likeliest token at each of `Lens.positions`


@dataclass(frozen=True)
class Lens:
    layers: list[LensLayer]
    positions: range

    @property
    def leads_from(self) -> int | None:
        """The first layer after which the answer is the likeliest token."""
        return next((x.layer for x in self.layers if x.answer_rank == 1), None)


@torch.no_grad()
def logit_lens(model: Model, case: Case) -> Lens:
    stack, prompt = predicting_stack(model.config), case.prompt
    points = [f"{stack}.{layer}.resid_post" for layer in range(model.config.layers)]
    _, streams = Batch.of(model, [prompt]).record(points)
    final_norm = model.network.get_submodule(f"{stack}.norm")
    end = min(len(prompt.tokens), max(prompt.place + POSITIONS // 2, POSITIONS))
    positions = range(max(0, end - POSITIONS), end)
    if model.config.labels:  # a classifier was trained to read one position only
        positions = range(1)
    layers = []
    for layer, point in enumerate(points):
        logits = answer_logits(model, final_norm(streams[point][0, positions]))
        probabilities, here = answer_probabilities(model, logits), positions.index(prompt.place)
        layers.append(
            LensLayer(
                layer=layer,
                top=likeliest(model, probabilities[here], TOP),
                answer_probability=float(probabilities[here, case.answer.id]),
                answer_rank=1 + int((logits[here] > logits[here, case.answer.id]).sum()),
                score=float(scores(logits[here][None], [case])),
                by_position=[likeliest(model, row, 1)[0] for row in probabilities],
            )
        )
    return Lens(layers, positions)
