"""What a model loses when some heads are switched off, beside what it loses to random ones."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tfm.model.hooks import Hooks
from tfm.model.inspection.attention.scores import repeated_tokens
from tfm.model.inspection.forward import PromptBatch, answer_logits
from tfm.model.inspection.heads import Head, Kind, attention_point, check_heads, parse_heads
from tfm.model.inspection.losses import predicting_states, token_losses, unmasked_positions
from tfm.model.inspection.prediction.answers import answer_probabilities, candidate, likeliest
from tfm.model.inspection.prompt import Prompt
from tfm.model.inspection.settings import AttentionSettings
from tfm.model.inspection.view import ViewInput
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError, UsageError

CONTROLS = 3  # random sets of heads; each costs as many passes as the ablation itself
TOP = 5
MASKED_TOKENS = 16  # an encoder's loss is measured on at most this many tokens
TOKENS_AT_ONCE = 2048  # in that batch, which keeps a long text as cheap as one pass


@dataclass(frozen=True)
class Outcome:
    heads: list[Head]  # those switched off
    loss: float | None  # in nats a token; None if the text is too short to have one
    repeat_loss: float | None  # a decoder's, on the second copy of a run of random tokens
    top: list[tuple[str, float]]  # the likeliest tokens at one place
    answer_probability: float  # at that place

    def data(self) -> dict[str, Any]:
        return vars(self) | {"heads": [str(head) for head in self.heads]}


@dataclass(frozen=True)
class Ablation:
    intact: Outcome
    ablated: Outcome
    controls: list[Outcome]  # as many other heads, from the same layers
    place: str  # what `top` predicts, in words
    answer: str  # the token that stands there or, if none does, the intact model's first choice

    def data(self) -> dict[str, Any]:
        outcomes = {"intact": self.intact.data(), "ablated": self.ablated.data()}
        controls = [control.data() for control in self.controls]
        return {"ablation": vars(self) | outcomes | {"controls": controls}}


def silencing(kind: Kind, heads: Sequence[Head]) -> Hooks:
    """Hooks under which these heads pass on nothing."""

    def silence(layer: int, mixed: Tensor) -> Tensor:
        off = [head.head for head in heads if head.layer == layer]
        return mixed.index_fill(1, torch.tensor(off, device=mixed.device), 0)

    layers = {head.layer for head in heads}
    return {attention_point(kind, layer, "mixed"): partial(silence, layer) for layer in layers}


def random_heads(heads: Sequence[Head], per_layer: int, seed: int) -> list[list[Head]]:
    """Different sets like `heads` but sharing none with it; none if a layer has too few left."""
    chance, draws = random.Random(seed), []
    counts = sorted(Counter(head.layer for head in heads).items())
    if any(2 * count > per_layer for _, count in counts):
        return []
    for _ in range(10 * CONTROLS):
        draw = []
        for layer, count in counts:
            others = [Head(layer, h) for h in range(per_layer) if (layer, h) not in heads]
            draw += sorted(chance.sample(others, count))
        if draw not in draws:
            draws.append(draw)
    return draws[:CONTROLS]


def ablate_heads(given: ViewInput, settings: AttentionSettings) -> Ablation:
    if not settings.ablate:
        raise UsageError("Name the heads to switch off, as in --ablate 0.1,1.0.")
    kind, heads = settings.kind_in(given.config), parse_heads(settings.ablate)
    return ablate(given.model, given.prompt, kind, heads, given.seed)


@torch.no_grad()
def ablate(
    model: Model, prompt: Prompt, kind: Kind, heads: Sequence[Head], seed: int = 0
) -> Ablation:
    check_heads(model.config, kind, heads)
    sets = [[], list(heads), *random_heads(heads, model.config.heads, seed)]
    positions, answers, places = _tested_places(model, prompt)

    def states_without(off: list[Head]) -> Tensor:
        if not model.config.labels:
            return predicting_states(model, prompt, positions, silencing(kind, off))
        batch = PromptBatch.of(model, [prompt])
        return batch.at_places(batch.hidden(silencing(kind, off)))

    states = [states_without(off) for off in sets]
    losses = [token_losses(model, state[: len(answers)], answers) for state in states]
    # The place with no answer, if there is one; or else where the ablation hurts most.
    open_ended = len(places) > len(answers)
    place = len(answers) if open_ended else int((losses[1] - losses[0]).argmax())
    chances = [answer_probabilities(model, answer_logits(model, state[place])) for state in states]
    answer = int(chances[0].argmax()) if open_ended else answers[place]
    outcomes = [
        Outcome(
            heads=off,
            loss=float(loss.mean()) if answers else None,
            repeat_loss=_repeat_loss(model, silencing(kind, off), seed),
            top=[(x.token, x.probability) for x in likeliest(model, chance, TOP)],
            answer_probability=float(chance[answer]),
        )
        for off, chance, loss in zip(sets, chances, losses, strict=True)
    ]
    name = candidate(model, [answer], chances[0][answer]).token
    return Ablation(outcomes[0], outcomes[1], outcomes[2:], places[place], name)


def _tested_places(model: Model, prompt: Prompt) -> tuple[list[int], list[int], list[str]]:
    """The positions to predict, their true tokens, and each place in words.

    The last place may have no true token: it is the next token, the blank or the label.
    """
    if model.config.output_head == "classifier" and model.config.label_kind != "regression":
        return [], [], ["for the whole text"]
    model.require_language_head("show what an ablation costs")
    text, following = prompt.text, list(range(1, len(prompt.tokens) + 1))
    if prompt.written is not None:
        places = [f"where the translation has '{x.strip()}'" for x in prompt.written.labels]
        return following, prompt.written.ids, places
    if model.config.architecture == "decoder":
        return following, text.ids[1:], [f"after '{label.strip()}'" for label in text.labels]
    if model.tokenizer.specials.mask is None:
        raise TfmError(f"{model.name} has no mask token, so it has no loss. Leave out --ablate.")
    known, most = unmasked_positions(prompt), min(MASKED_TOKENS, TOKENS_AT_ONCE // len(text))
    masked = known[:: max(1, math.ceil(len(known) / most))]
    places = [f"with '{text.labels[i].strip()}' hidden" for i in masked]
    places += ["for the blank"] if text.blanks else []
    return masked + text.blanks[:1], [text.ids[i] for i in masked], places


def _repeat_loss(model: Model, hooks: Hooks, seed: int) -> float | None:
    repeat = repeated_tokens(model, seed)
    if model.config.architecture != "decoder" or model.config.labels or repeat.length < 2:
        return None
    positions = repeat.second[1:].tolist()  # nothing shows where the second copy will begin
    states = predicting_states(model, Prompt(repeat.tokens), positions, hooks)
    return float(token_losses(model, states, [repeat.tokens.ids[i] for i in positions]).mean())
