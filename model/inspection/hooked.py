"""The forward pass with a program's own hooks: watch or replace any named value, given a text."""

import dataclasses
import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.hooks import Hooks
from tfm.model.inspection.passage import Passage, read_passage, run
from tfm.model.inspection.prediction.prompt import missing_start
from tfm.model.inspection.prediction.settings import Reading
from tfm.model.inspection.tokens import Tokens
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify

_IN_ATTENTION = "input queries keys values dot_products scaled position_bias masked weights mixed"


@dataclass(frozen=True, eq=False)
class HookedPass:
    tokens: list[str]  # of the stack that predicts
    logits: Tensor  # (tokens, vocabulary)
    activations: dict[str, Tensor]  # by hook point, after any hook; the batch axis is kept


def hook_points(config: ModelConfig) -> list[str]:
    """The name of every hook point, in the order of the forward pass."""
    names = []
    for stack in config.architecture.split("-"):
        added = ["positions"] * (config.positions in ("learned", "sinusoidal"))
        names += [f"{stack}.embedding.{name}" for name in ("tokens", *added, "output")]
        steps = [*_IN_ATTENTION.split(), "output"]
        unbiased = [step for step in steps if step != "position_bias"]
        block = [f"attention.{x}" for x in (steps if config.positions == "relative" else unbiased)]
        if (stack, config.architecture) == ("decoder", "encoder-decoder"):
            block += [f"cross_attention.{step}" for step in unbiased]
        feed_forward = ["feed_forward.input", "feed_forward.neurons", "feed_forward.output"]
        block = ["resid_pre", *block, "resid_mid", *feed_forward, "resid_post"]
        layers = (config.encoder_layers if stack == "encoder" else 0) or config.layers
        names += [f"{stack}.{layer}.{name}" for layer in range(layers) for name in block]
    return names


def run_hooked(
    model: Model, text: str, reading: Reading, hooks: Hooks, record: Iterable[str], notify: Notify
) -> HookedPass:
    """Names in `hooks` and `record` may have wildcards, as in "decoder.*.resid_post"."""
    points, how = hook_points(model.config), dataclasses.asdict(reading)
    start_token = how.pop("start_token")
    passage = read_passage(model, text, **how, notify=notify)
    if start_token and model.config.architecture == "decoder":
        ids = missing_start(model, passage.text.ids) + passage.text.ids
        passage = Passage(Tokens.of(model.tokenizer, ids[: model.config.context]))

    def matching(pattern: str) -> list[str]:
        if not (found := fnmatch.filter(points, pattern)):
            raise UsageError(
                f"{model.name} has no hook point '{pattern}'. Use a name such as "
                f"'{points[-1]}'; hook_points(model) lists them all."
            )
        return found

    given = [(name, hook) for pattern, hook in hooks.items() for name in matching(pattern)]
    recorded = {name for pattern in record for name in matching(pattern)}
    activations: dict[str, Tensor] = {}

    def visit(name: str, value: Tensor) -> Tensor:
        for hook in (hook for point, hook in given if point == name):
            replacement = hook(value)
            value = value if replacement is None else replacement
        if name in recorded:
            activations[name] = value
        return value

    visits = {name: partial(visit, name) for name in recorded | dict(given).keys()}
    with torch.inference_mode():
        logits = model.network.logits(run(model.network, passage, visits))
    # Copies made outside inference mode are ordinary tensors, which a program may change.
    copies = {name: value.clone() for name, value in activations.items()}
    return HookedPass((passage.read or passage.text).labels, logits.clone(), copies)
