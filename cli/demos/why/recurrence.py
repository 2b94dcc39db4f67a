"""Why attention replaced recurrence."""

import dataclasses
import random
import statistics
import string
import time
from functools import partial

import torch

from tfm.cli.demos.why.frame import QUESTIONS, Evidence, Why, open_run, token_ids
from tfm.cli.views.experiment_chart import condition_chart
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Screen
from tfm.model.config import ModelConfig
from tfm.model.kernels.switch import add_training_kernels
from tfm.model.storage.run import Model
from tfm.model.training.execution import torch_set_up
from tfm.model.training.experiments.results import Results
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import ignore

_DIGITS = 16
_DISTANCES = range(2, 2 * _DIGITS + 1, 2)  # from each digit of the answer back to its twin
_LENGTHS = (32, 128, 512, 2048)  # every timed step has as many tokens as the longest


def _line(draw: random.Random) -> str:
    digits = "".join(draw.choices(string.digits, k=_DIGITS))
    return f"{digits}={digits[::-1]}"


@torch.no_grad()
def _recall(model: Model, lines: list[str]) -> list[float]:
    """The share of each of the answer's digits that is right, given those before it."""
    ids = token_ids(model, lines)
    is_right = model.network(ids[:, :-1]).argmax(dim=-1) == ids[:, 1:]
    return is_right[:, -_DIGITS:].float().mean(dim=0).tolist()


def _milliseconds(config: ModelConfig, length: int) -> float:
    """The time of a forward and a backward pass, on one thread: the best of three."""
    cpu, times = torch.device("cpu"), []
    with torch_set_up(1, cpu):
        network = Transformer(dataclasses.replace(config, context=length))
        add_training_kernels(network, cpu, torch.float32, False, ignore)
        ids = torch.randint(config.vocab_size, (_LENGTHS[-1] // length, length))
        for _ in range(3):
            began = time.perf_counter()
            network(ids).sum().backward()
            times.append(time.perf_counter() - began)
    return 1000 * min(times)


def _evidence(results: Results, unseen: list[str]) -> Evidence:
    recalls, times = [], []
    for condition in results.conditions:
        by_seed = [_recall(open_run(run), unseen) for run in condition.runs]
        recalls.append(list(zip(_DISTANCES, zip(*by_seed, strict=True), strict=True)))
        times.append([(n, [_milliseconds(condition.runs[0].config, n)]) for n in _LENGTHS])
    means = [[statistics.fmean(shares) for _, shares in curve] for curve in recalls]
    attention, lstm = (curve[-1] for curve in means)
    growth = [curve[-1][1][0] / curve[0][1][0] for curve in times]

    def slides(screen: Screen) -> list[Slide]:
        chart = partial(condition_chart, results, screen=screen, bottom=0)
        return [
            Slide(
                f"From {_DISTANCES[-1]} tokens back, attention recalls {attention:.0%} of the "
                f"digits and the LSTM {lstm:.0%}",
                chart("digits right", recalls, top=1, number_format=".0%", unit="tokens back"),
                caption="A blind guess gets 10% right.",
            ),
            Slide(
                f"Long texts multiply attention's time by {growth[0]:.1f}, "
                f"and the LSTM's by {growth[1]:.1f}",
                chart("milliseconds a step", times, number_format=".0f", unit="tokens", log_x=True),
                caption=f"Every step has {_LENGTHS[-1]:,} tokens in all, on one CPU core. "
                "Attention pays for comparing every pair of tokens. But it can compare them all at "
                "once, which suits a GPU, and the LSTM must take them one by one.",
            ),
        ]

    data = {"distances": list(_DISTANCES), "recall": means, "lengths": list(_LENGTHS)}
    data |= {"milliseconds": [[taken[0] for _, taken in curve] for curve in times]}
    return Evidence(slides, data, agrees=attention > 0.9 and lstm < means[1][0] / 2)


DEMO = Why(
    claim="attention reaches any earlier token in one step. An LSTM must carry everything in one "
    "state, and loses what lies far back.",
    task=f"The task is to write {_DIGITS} random digits backwards, so each digit of the answer "
    "lies further from its twin than the last. Both models have about as many parameters.",
    line=_line,
    vary="mixer=attention,lstm",
    settings=QUESTIONS
    | {"layers": 1, "width": 48, "heads": 2, "positions": "learned", "batch_tokens": 512},
    steps=300,
    evidence=_evidence,
    limits="an LSTM reaches further with more training, and most of a text can be predicted from "
    "its last few words. On Shakespeare, a small LSTM is at least level with a small Transformer.",
)
