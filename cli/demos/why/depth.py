"""Why a deep stack needs residual connections, and why it needs norms."""

from tfm.cli.demos.data import sentence
from tfm.cli.demos.why.frame import SENTENCES, Evidence, Why
from tfm.cli.views.info import gradients
from tfm.model.training.experiments.results import Results

_DEEP = SENTENCES | {"layers": 12, "steps": 60, "batch_tokens": 256}
_TASK = (
    'The text is random sentences such as "The old fox feeds the brave cook in the garden." '
    "The model has 12 layers."
)


def _evidence(results: Results, unseen: list[str]) -> Evidence:
    report = gradients.experiment_report(results)
    assert report.slides is not None
    return Evidence(report.slides, report.data())


RESIDUAL = Why(
    claim="residual connections give the signal and its gradient a direct path through every "
    "layer. Without them, a deep stack does not learn.",
    task=_TASK,
    line=sentence,
    vary="residual=yes,no",
    settings=_DEEP,
    evidence=_evidence,
    limits="a stack of one or two layers learns without them.",
)
NORM = Why(
    claim="norms keep each layer's input at one size. Without them, sizes multiply from layer to "
    "layer, until training breaks down.",
    task=f"{_TASK} It learns at a high rate.",
    line=sentence,
    vary="norm=rms,none",
    settings=_DEEP | {"lr": 0.1},
    evidence=_evidence,
    limits="at a low learning rate the stack trains without norms, because each block starts by "
    "adding nothing. Norms are what makes a high rate safe.",
)
