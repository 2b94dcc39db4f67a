"""Why a decoder may not look ahead."""

import math
import statistics

import torch
from rich.text import Text
from torch.nn import functional as F

from tfm.cli.demos.data import sentence
from tfm.cli.demos.why.frame import SENTENCES, Evidence, Why, open_run
from tfm.cli.views.curves import colour_of
from tfm.cli.views.report import Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Screen, bar
from tfm.model.inference.generate import Generator
from tfm.model.inference.settings import Sampling
from tfm.model.storage.run import Model
from tfm.model.training.experiments.results import Results

_PROMPT = "The old fox"


@torch.no_grad()
def _bits_per_token(model: Model, text: str) -> tuple[float, float]:
    """With all tokens in view, as in training; and with only earlier ones, as in writing."""
    length = model.config.context
    windows = torch.tensor(model.tokenizer.encode(text)).unfold(0, length + 1, length)
    ids, targets = windows[:, :-1], windows[:, 1:]
    whole = model.network(ids)
    earlier = torch.stack([model.network(ids[:, : n + 1])[:, -1] for n in range(length)], dim=1)
    training, writing = (F.cross_entropy(logits.mT, targets).item() for logits in (whole, earlier))
    return training / math.log(2), writing / math.log(2)


def _evidence(results: Results, unseen: list[str]) -> Evidence:
    text, training, writing, samples = "\n".join(unseen[:80]), [], [], []
    for condition in results.conditions:
        models = [open_run(run) for run in condition.runs]
        bits = [_bits_per_token(model, text) for model in models]
        training.append(statistics.fmean(pair[0] for pair in bits))
        writing.append(statistics.fmean(pair[1] for pair in bits))
        (sample,) = Generator(models[0], Sampling(max_tokens=27, seed=0)).run([_PROMPT], 1)
        samples.append(sample.text)

    def slides(screen: Screen) -> list[Slide]:
        bars, written, cells = [], [], max(4, min(30, screen.width - 48))
        for situation, losses in (("As in training", training), ("As in writing", writing)):
            for i, condition in enumerate(results.conditions):
                name = Text(condition.label, colour_of(i))
                length = bar(losses[i] / max(*training, *writing), cells, colour_of(i))
                bars.append([Text("" if i else situation), name, Text(f"{losses[i]:.2f}"), length])
        for i, condition in enumerate(results.conditions):
            written.append(Text(condition.label, colour_of(i)))
            words = visible(_PROMPT + samples[i].replace("\n", " "))
            written += screen.prose(Text(f"  {words}"), indent=2)
        return [
            Slide(
                "The loss when the next token is in view, and when it is not",
                screen.table([], bars, right="  >"),
                "bits per token",
            ),
            Slide("What each one writes", written),
        ]

    data = {"bits_in_training": training, "bits_in_writing": writing, "samples": samples}
    return Evidence(slides, data, training[1] < training[0] and writing[1] > writing[0])


DEMO = Why(
    claim="without the causal mask a model reads the next token instead of predicting it. Its "
    "loss is wonderful, and it writes nonsense.",
    task='The text is random sentences such as "The old fox feeds the brave cook in the garden." '
    "An honest model cannot know which word was drawn.",
    line=sentence,
    vary="causal-mask=yes,no",
    settings=SENTENCES | {"context": 64, "layers": 2, "batch_tokens": 512},
    steps=180,
    evidence=_evidence,
    limits="an encoder such as BERT needs no mask, because the tokens that it must guess are "
    "removed from its input.",
    verdict="unclear",  # a model that sees the future is never the winner
)
