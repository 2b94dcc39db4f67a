"""Steering: add a vector to the residual stream while the model writes (Turner et al. 2023).

The vector is the difference between two texts' activations, such as those of "I love" and
"I hate". What the texts share cancels, and what remains is the direction in which they differ.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.hooks import Hooks
from tfm.model.inference.completion import NOTHING, Completion
from tfm.model.inference.openings import opening_ids
from tfm.model.inference.prompts import Prompt, prefill
from tfm.model.inference.settings import DEFAULT_STRENGTH, Steering
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError

Decode = Callable[[Sequence[Prompt], Hooks], list[Completion]]


@dataclass(frozen=True)
class Steered(Completion):
    """A steered text, and the text that the same random numbers give without steering.

    Each loss is the unsteered model's, in nats a token. An empty text has none.
    """

    unsteered: Completion = NOTHING
    loss: float | None = None
    unsteered_loss: float | None = None
    layer: int = 0
    strength: float = 0.0


@dataclass(frozen=True)
class SteeringVector:
    model: Model
    settings: Steering
    layer: int
    strength: float
    vector: Tensor  # (width,)

    @classmethod
    def of(cls, model: Model, settings: Steering) -> "SteeringVector":
        layers = model.config.layers
        # Early layers hold mostly spelling, and late ones mostly the next token. On GPT-2 and
        # SmolLM2, two thirds of the way up steered more than halfway, and with less harm.
        layer = max(0, 2 * layers // 3 - 1) if settings.layer is None else settings.layer
        if not 0 <= layer < layers:
            raise UsageError(
                f"{model.name} has no layer {layer}. Give a --layer from 0 to {layers - 1}."
            )
        strength = DEFAULT_STRENGTH if settings.strength is None else settings.strength
        towards = _residuals(model, settings.steer or "", layer)
        away = _residuals(model, settings.away or " ", layer)
        direction = towards[-1] - away[-1]
        if not direction.any():
            raise UsageError(
                f"{model.name} reads --steer and --away alike, so there is no direction to steer "
                "in. Give two texts that differ."
            )
        # The residual stream's length differs a hundredfold between models, and between layers.
        length = torch.cat([towards, away]).norm(dim=-1).median()
        vector = strength * length * direction / direction.norm()
        return cls(model, settings, layer, strength, vector)

    def add_to(self, hooks: Hooks) -> Hooks:
        """These hooks, and one that adds the vector at every position."""
        name = f"decoder.{self.layer}.resid_post"

        def steer(residual: Tensor) -> Tensor:
            residual = residual + self.vector
            replacement = hooks[name](residual) if name in hooks else None
            return residual if replacement is None else replacement

        return {**hooks, name: steer} if self.strength else hooks

    @torch.inference_mode()
    def compare(self, prompts: Sequence[Prompt], decode: Decode, hooks: Hooks) -> list[Steered]:
        """Continue each prompt twice: without the vector, and with it."""
        if any(prompt.may_back_up for prompt in prompts):  # both texts start from the same tokens
            _, healed = prefill(self.model, prompts)
            prompts = [dataclasses.replace(prompt, may_back_up=False) for prompt in healed]
        results = zip(
            prompts, decode(prompts, hooks), decode(prompts, self.add_to(hooks)), strict=True
        )
        return [
            Steered(
                **vars(steered),
                unsteered=unsteered,
                loss=_loss(self.model, prompt.ids, steered.ids),
                unsteered_loss=_loss(self.model, prompt.ids, unsteered.ids),
                layer=self.layer,
                strength=self.strength,
            )
            for prompt, unsteered, steered in results
        ]


@torch.inference_mode()
def _residuals(model: Model, text: str, layer: int) -> Tensor:
    """The residual stream of each of the text's tokens after a layer: (tokens, width).

    A token goes before the text, because the first position holds huge values whatever its token.
    """
    network, seen = model.network, list[Tensor]()
    ids = [*opening_ids(model), *model.tokenizer.encode(text)][-model.config.context :]
    hooks = {f"decoder.{layer}.resid_post": seen.append}
    network.hidden(torch.tensor([ids], device=network.device), hooks=hooks)
    return seen[0][0, 1:] if len(ids) > 1 else seen[0][0]


def _loss(model: Model, prompt: list[int], new: list[int]) -> float | None:
    """The mean loss of the new tokens or, if they outgrow the context, of the last of them."""
    if not new:
        return None
    network, context = model.network, model.config.context
    ids = torch.tensor([*prompt, *new][-context - 1 :], device=network.device)
    hidden = network.hidden(ids[None, :-1])[0, -len(new) :]
    return F.cross_entropy(network.logits(hidden).float(), ids[-len(hidden) :]).item()
