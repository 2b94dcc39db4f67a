"""The forward pass with a program's own hooks: watch or replace any named value, given a text."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.hooks import Hooks
from tfm.model.inspection.forward import Activations, chain_hooks, recording
from tfm.model.inspection.view import ViewInput
from tfm.tokenizer.common.errors import UsageError

_IN_ATTENTION = "input queries keys values dot_products scaled position_bias masked weights mixed"


@dataclass(frozen=True, eq=False)
class HookedPass:
    tokens: list[str]  # of the stack that predicts
    logits: Tensor  # (tokens, vocabulary)
    activations: Activations  # after any hook; the batch axis is kept


def hook_points(config: ModelConfig) -> list[str]:
    """The name of every hook point, in the order of the forward pass."""
    names = []
    for stack in config.architecture.split("-"):
        added = ["positions"] if config.positions in ("learned", "sinusoidal") else []
        names += [f"{stack}.embedding.{name}" for name in ("tokens", *added, "output")]
        steps = [*_IN_ATTENTION.split(), "output"]
        if config.mixer != "attention":
            steps = ["input", "output"]
        unbiased = [step for step in steps if step != "position_bias"]
        block = [f"attention.{x}" for x in (steps if config.positions == "relative" else unbiased)]
        if (stack, config.architecture) == ("decoder", "encoder-decoder"):
            block += [f"cross_attention.{step}" for step in unbiased]
        feed_forward = ["feed_forward.input", "feed_forward.neurons", "feed_forward.output"]
        block = ["resid_pre", *block, "resid_mid", *feed_forward, "resid_post"]
        layers = (config.encoder_layers if stack == "encoder" else 0) or config.layers
        names += [f"{stack}.{layer}.{name}" for layer in range(layers) for name in block]
    return names


@torch.no_grad()
def run_hooked(given: ViewInput, hooks: Hooks, record: Iterable[str]) -> HookedPass:
    """Names in `hooks` and `record` may have wildcards, as in "decoder.*.resid_post"."""
    points, seen = hook_points(given.model.config), Activations()

    def matching(pattern: str) -> list[str]:
        if not (found := fnmatch.filter(points, pattern)):
            raise UsageError(
                f"{given.model.name} has no hook point '{pattern}'. Use a name such as "
                f"'{points[-1]}'; hook_points(model) lists them all."
            )
        return found

    own = [dict.fromkeys(matching(pattern), hook) for pattern, hook in hooks.items()]
    recorded = recording([name for pattern in record for name in matching(pattern)], seen)
    states = given.batch.hidden(chain_hooks(*own, recorded))[0]
    return HookedPass(given.prompt.tokens.labels, given.model.network.logits(states), seen)
