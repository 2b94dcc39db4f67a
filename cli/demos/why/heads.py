"""Why attention has several heads."""

import random

import torch
from torch import Tensor

from tfm.cli.demos.why.frame import QUESTIONS, Evidence, Why, open_run, shares_table, token_ids
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Screen
from tfm.model.training.experiments.results import Results

_EXAMPLE = "461853="


def _line(draw: random.Random) -> str:
    digits = draw.choices(range(10), k=6)
    return f"{''.join(map(str, digits))}={max(digits) - min(digits)}"


@torch.no_grad()
def _evidence(results: Results, unseen: list[str]) -> Evidence:
    heads = {}  # for each condition, a row of weights for each head
    for condition in results.conditions:
        model, seen = open_run(condition.runs[0]), list[Tensor]()
        model.network(
            token_ids(model, [_EXAMPLE]), hooks={"decoder.0.attention.weights": seen.append}
        )
        heads[condition.label] = seen[0][0, :, -1].tolist()

    def slides(screen: Screen) -> list[Slide]:
        rows = [
            (index, label if head == 0 else "", f"head {head}", weights)
            for index, (label, own) in enumerate(heads.items())
            for head, weights in enumerate(own)
        ]
        return [
            Slide(
                f"Where each head looks from the end of {_EXAMPLE}",
                shares_table(["start", *_EXAMPLE], rows, screen),
                caption="The answer needs both the 8 and the 1. One head's weights add up to 100%, "
                "so whatever it gives to one digit, it takes from the other.",
            )
        ]

    return Evidence(slides, {"example": _EXAMPLE, "weights": list(heads.values())})


DEMO = Why(
    claim="one head can look up one thing at a time, and several heads can look up several.",
    task="The task is the largest of six digits less the smallest, as in 461853=7. Both models "
    "have one layer and the same number of parameters.",
    line=_line,
    vary="heads=4,1",
    settings=QUESTIONS | {"layers": 1, "width": 32, "lr": 0.08, "batch_tokens": 768},
    steps=120,
    seeds=5,  # in about one seed of 30, all four heads look up the same digit
    evidence=_evidence,
    limits="one head can find a way round with --layers 2, and sometimes with a lower --lr. On "
    "Shakespeare, a small model does about as well with one head as with four.",
)
