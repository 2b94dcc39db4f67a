"""The logit lens: what the model would predict if it stopped after each block.

Every block adds to one residual stream, so the final norm and the output head can read that
stream at any depth (nostalgebraist 2020).
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tfm.model.inspection.forward import PromptBatch, answer_logits, takes_the_mean
from tfm.model.inspection.heads import predicting_stack
from tfm.model.inspection.prediction.answers import Candidate, answer_probabilities, likeliest
from tfm.model.inspection.prediction.averages import Averages, cases_of, measure_each
from tfm.model.inspection.prediction.case import Case
from tfm.model.inspection.prompt import Prompt
from tfm.model.inspection.settings import PredictionSettings
from tfm.model.inspection.view import ViewInput
from tfm.model.storage.run import Model

TOP = 5
POSITIONS = 32  # each costs a product with the whole vocabulary in every layer


@dataclass(frozen=True)
class LensLayer:
    layer: int
    answer_probability: float
    answer_rank: int  # 1: it leads. Of several tokens, the worst; of several prompts, the median
    score: float  # see case.py
    spread: dict[str, float]  # of `answer_probability` and `score`
    # These two are of the first prompt.
    top: list[Candidate]
    by_position: list[Candidate]  # the likeliest token at each of `Lens.positions`


@dataclass(frozen=True)
class Lens:
    cases: list[Case]
    layers: list[LensLayer]
    positions: range

    @property
    def leads_from(self) -> int | None:
        """The first layer after which the answer is the likeliest."""
        return next((x.layer for x in self.layers if x.answer_rank == 1), None)

    def data(self) -> dict[str, Any]:
        def plain(layer: LensLayer) -> dict[str, Any]:
            tokens = {key: [x.data() for x in vars(layer)[key]] for key in ("top", "by_position")}
            return {key: x for key, x in vars(layer).items() if key != "spread"} | tokens

        spread = {"lens": [x.spread for x in self.layers]} if len(self.cases) > 1 else {}
        layers = [plain(layer) for layer in self.layers]
        return {"lens": layers, "lens_positions": list(self.positions), "spread": spread}


def logit_lens(given: ViewInput, settings: PredictionSettings) -> Lens:
    model, cases = given.fast_model, cases_of(given, settings)
    prompt, each = cases[0].prompt, measure_each(given, cases, _answer_by_layer)
    end = min(len(prompt.tokens), max(prompt.place + POSITIONS // 2, POSITIONS))
    positions = range(max(0, end - POSITIONS), end)
    if model.config.labels:  # a classifier gives one answer for the whole text
        positions = range(prompt.place, prompt.place + 1)

    def guesses() -> list[tuple[list[Candidate], list[Candidate]]]:
        found = []
        for states in _normed_streams(model, prompt, positions):
            rows = answer_probabilities(model, answer_logits(model, states))
            top = likeliest(model, rows[positions.index(prompt.place)], TOP)
            found.append((top, [likeliest(model, row, 1)[0] for row in rows]))
        return found

    layers = []
    for layer, (top, by_position) in enumerate(given.once("lens guesses", guesses)):
        rank = statistics.median_high(x[layer][0] for x in each)
        found = Averages.of([x[layer][1] for x in each])
        probability, score = found.mean["answer_probability"], found.mean["score"]
        layers.append(LensLayer(layer, probability, rank, score, found.spread, top, by_position))
    return Lens(cases, layers, positions)


def _answer_by_layer(case: Case) -> list[tuple[int, dict[str, float]]]:
    """After each layer: the answer's rank, and its probability and score."""
    model, found = case.model, []
    states = [_normed_streams(model, x.prompt, [x.prompt.place])[:, 0] for x in case.terms]
    for logits in answer_logits(model, torch.stack(states, dim=1)):  # a row for each term
        rows = list(zip(case.terms, logits, strict=True))
        own = [(term.token, row) for term, row in rows[: len(case.answer.ids)]]
        rank = max(1 + int((row > row[id]).sum()) for id, row in own)
        probability = math.prod(float(answer_probabilities(model, row)[id]) for id, row in own)
        score = sum(float(term.scores(row)) for term, row in rows)
        found.append((rank, {"answer_probability": probability, "score": score}))
    return found


def _normed_streams(model: Model, prompt: Prompt, positions: Sequence[int]) -> Tensor:
    """(layers, positions, width): the stream after each block, through the final norm."""
    stack = predicting_stack(model.config)
    points = [f"{stack}.{layer}.resid_post" for layer in range(model.config.layers)]
    streams = PromptBatch.of(model, [prompt]).record(points).values()
    final_norm = model.network.get_submodule(f"{stack}.norm")
    normed = final_norm(torch.cat(list(streams)))
    return normed.mean(1, keepdim=True) if takes_the_mean(model.config) else normed[:, positions]
