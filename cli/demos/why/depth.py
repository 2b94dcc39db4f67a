"""Why a deep stack needs residual connections, and why it needs norms."""

import statistics

from tfm.cli.demos.data import sentence
from tfm.cli.demos.why.frame import SENTENCES, Evidence, Why
from tfm.cli.views.facts import amount
from tfm.cli.views.info.gradients import by_layer, layers_slide
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Screen
from tfm.model.training.experiments.results import Results

_LAYERS = 16
_DEEP = SENTENCES | {"layers": _LAYERS, "batch_tokens": 128}
_TASK = (
    'The text is random sentences such as "The old fox feeds the brave cook in the garden." '
    f"The model has {_LAYERS} layers."
)
_FAR = 10  # sizes that are off by more than this factor have vanished or exploded


def _sizes(results: Results, kind: str) -> list[list[float]]:
    """For each condition and layer, the size in its middle seed."""
    curves = (by_layer(condition, kind) for condition in results.conditions)
    return [[statistics.median(sizes) for _, sizes in curve] for curve in curves]


def _vanishing(results: Results, unseen: list[str]) -> Evidence:
    gradients = _sizes(results, "gradient")
    direct, without = (sizes[0] for sizes in gradients)
    title = f"The first layer's gradient is {without:.1g} without residuals, and {direct:.1g} with"
    return Evidence(
        lambda screen: [layers_slide(results, "gradient", screen, title)],
        {"gradients": gradients},
        agrees=without < direct / _FAR,
    )


def _exploding(results: Results, unseen: list[str]) -> Evidence:
    outputs, gradients = _sizes(results, "activation"), _sizes(results, "gradient")
    normed, without = (sizes[-1] / sizes[0] for sizes in outputs)

    def slides(screen: Screen) -> list[Slide]:
        title = f"Outputs grow {amount(round(without))} times without norms, and {normed:.0f} with"
        return [
            layers_slide(results, "activation", screen, title),
            layers_slide(results, "gradient", screen),
        ]

    data = {"activations": outputs, "gradients": gradients}
    return Evidence(slides, data, agrees=without > normed * _FAR)


RESIDUAL = Why(
    claim="residual connections give the signal and its gradient a direct path through every "
    "layer. Without them, a deep stack does not learn.",
    task=_TASK,
    line=sentence,
    vary="residual=yes,no",
    settings=_DEEP,
    steps=40,
    evidence=_vanishing,
    limits="a shallow stack learns without them, though more slowly. Try --layers 2.",
)
NORM = Why(
    claim="norms keep each layer's input at one size. Without them, sizes multiply from layer to "
    "layer, until training breaks down.",
    task=f"{_TASK} It learns at a high rate.",
    line=sentence,
    vary="norm=rms,none",
    settings=_DEEP | {"lr": 0.12, "activation": "gelu"},  # squared ReLU overflows too soon to draw
    steps=40,
    evidence=_exploding,
    limits="at --lr 0.02 the stack trains without norms, because each block starts by adding "
    "nothing. Norms are what makes a high rate safe.",
)
