"""Why a Transformer is told each token's position."""

import random
import string

import torch

from tfm.cli.demos.why.frame import QUESTIONS, Evidence, Why, open_run, shares_table, token_ids
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Screen
from tfm.model.training.experiments.results import Results

_QUESTIONS = ["least=", "steal=", "tales="]  # the same letters, in three orders
_LETTERS = "aelst"


def _line(draw: random.Random) -> str:
    letters = draw.sample(string.ascii_lowercase, 5)
    return f"{''.join(letters)}={letters[0]}"


@torch.no_grad()
def _evidence(results: Results, unseen: list[str]) -> Evidence:
    answers = []  # for each condition: (questions, letters)
    for condition in results.conditions:
        model = open_run(condition.runs[0])
        logits = model.network(token_ids(model, _QUESTIONS))[:, -1]
        answers.append(logits.softmax(dim=-1)[:, model.tokenizer.encode(_LETTERS)])
    change = (answers[-1] - answers[-1][0]).abs().max().item()
    is_blind = change < 1e-4  # rounding

    def slides(screen: Screen) -> list[Slide]:
        rows = [
            (index, condition.label if number == 0 else "", question, shares)
            for index, condition in enumerate(results.conditions)
            for number, (question, shares) in enumerate(
                zip(_QUESTIONS, answers[index].tolist(), strict=True)
            )
        ]
        title = "Without positions, every order of the letters gets the same answer"
        return [
            Slide(
                title if is_blind else "The answers to three orders of the same letters",
                shares_table(list(_LETTERS), rows, screen),
                caption="Each row shows the probability that the model gives to each answer.",
            )
        ]

    data = {"questions": _QUESTIONS, "letters": _LETTERS}
    return Evidence(slides, data | {"probabilities": [a.tolist() for a in answers]}, is_blind)


DEMO = Why(
    claim="attention takes a weighted mean, which has no order. Without positions, order is lost.",
    task="The task is to repeat the first of five letters, as in least=l. The model has one layer.",
    line=_line,
    vary="positions=rotary,none",
    settings=QUESTIONS | {"layers": 1, "width": 32, "heads": 2, "batch_tokens": 512},
    steps=80,
    evidence=_evidence,
    limits="a decoder with --layers 2 or more can work out positions from its causal mask, "
    "since each token sees a different number of others.",
)
