"""Direct logit attribution: how much each head, MLP and neuron adds to the answer.

In a pre-norm model the last residual stream is a plain sum:

    stream = embedding + every head's output + every feed-forward network's output + biases

Hold the final norm's scale at the value that it has for the whole sum, and the score is the dot
product of the stream with one direction. It then splits into one term for each part (Elhage et al.
2021). Only direct effects count: a head that works by informing a later head gets nothing.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.inspection.attention.ablation import silencing
from tfm.model.inspection.forward import (
    PromptBatch,
    answer_logits,
    attention_module,
    takes_the_mean,
    to_numpy,
)
from tfm.model.inspection.heads import (
    Head,
    attention_layers,
    find_head,
    head_names,
    predicting_stack,
    stack_of,
)
from tfm.model.inspection.prediction.averages import (
    Averages,
    cases_of,
    mean_and_spread,
    measure_each,
)
from tfm.model.inspection.prediction.case import Case, Term, row_scores
from tfm.model.inspection.settings import PredictionSettings
from tfm.model.inspection.tokens import Tokens
from tfm.model.inspection.view import ViewInput, merged
from tfm.model.norms import LayerNorm, RMSNorm
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError

LISTED_NEURONS = 10  # of each sign
ABLATED_HEADS = 16  # each costs a pass, and the overview shows about half as many
CONSTANTS = ("bias", "softmax")  # the parts that nothing in the residual stream stands for


@dataclass(frozen=True, eq=False)
class HeadAttention:
    """One head's attention at the place of the prediction."""

    head: str
    keys: Tokens
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class Effects:
    """What pushed for and against the answer, in logits."""

    cases: list[Case]
    parts: Averages  # "embedding", "9.9", "mlp.3" and "bias"; by ablation, only some heads
    neurons: Averages | None  # the strongest, as "LAYER.INDEX"; None if `parts` is by ablation
    ranked_heads: list[str]  # from the one most for the answer to the one most against it
    attention: HeadAttention  # in the first case

    def data(self) -> dict[str, Any]:
        weights = {"head": self.attention.head, "weights": self.attention.weights.tolist()}
        if self.neurons is None:
            return self.parts.data("ablation") | {"attention": weights}
        own = merged(self.parts.data("attribution"), self.neurons.data("neurons"))
        return own | {"attention": weights}


def why_no_exact_split(config: ModelConfig) -> str | None:
    if config.norm_position == "post":
        return "normalises after each sub-layer (post-norm)"
    if not config.residual:
        return "has no residual stream"
    if config.prediction_layer:
        return "has a non-linear layer before its logits"
    return None


def direct_attribution(given: ViewInput, settings: PredictionSettings) -> Effects:
    if reason := why_no_exact_split(given.model.config):
        raise UsageError(
            f"{given.model.name} {reason}, so its answer has no exact split into parts. Patching "
            "works on any model: use --view patching with --compare and a second text."
        )
    return effects(given, settings)


def effects(given: ViewInput, settings: PredictionSettings) -> Effects:
    """By attribution or, where the logits have no exact split, by ablation."""
    cases, config = cases_of(given, settings), given.model.config
    if why_no_exact_split(config):
        parts = given.once(("ablation", *cases), lambda: _ablation_effects(given, cases))
        neurons = None
    else:
        each = measure_each(given, cases, _direct_effects)
        parts, neurons = Averages.of([x[0] for x in each]), _strongest([x[1] for x in each])
    heads = [head for head in head_names(config) if head in parts.mean]
    heads.sort(key=lambda head: -parts.mean[head])
    return Effects(cases, parts, neurons, heads, _attention(cases[0], settings.head or heads[0]))


def _direct_effects(case: Case) -> tuple[dict[str, float], np.ndarray]:
    """Parts that sum to `case.score`, and the (layers, neurons) that make up the MLPs' parts."""
    each = [_term_effects(case.model, term) for term in case.terms]
    totals: Counter[str] = Counter()
    for parts, _ in each:
        totals.update(parts)
    return dict(totals), np.sum([neurons for _, neurons in each], axis=0)


def _term_effects(model: Model, term: Term) -> tuple[dict[str, float], np.ndarray]:
    config, network, stack = model.config, model.network, predicting_stack(model.config)
    layers = [x for x in attention_layers(config) if stack_of(x.kind) == stack]
    first, last = f"{stack}.0.resid_pre", f"{stack}.{config.layers - 1}.resid_post"
    mlps = [f"{stack}.{layer}.feed_forward" for layer in range(config.layers)]
    points = [first, last, *(x.point("mixed") for x in layers)]
    points += [f"{mlp}.{value}" for mlp in mlps for value in ("neurons", "output")]
    recorded = PromptBatch.of(model, [term.prompt]).record(points)
    read = slice(None) if takes_the_mean(config) else [term.prompt.place]
    seen = {point: x[0][..., read, :] for point, x in recorded.items()}
    direction, constants = _score_direction(model, term, seen[last])  # (positions, width)

    parts, neurons = {"embedding": (seen[first] * direction).sum()}, []
    for layer in layers:
        # The output projection is a sum over heads: each has its own columns of the matrix.
        output = attention_module(network, layer.kind, layer.layer).output
        by_head = (direction @ output.weight).unflatten(1, (config.heads, -1)).transpose(0, 1)
        parts |= zip(layer.heads, (seen[layer.point("mixed")] * by_head).sum((1, 2)), strict=True)
        if output.bias is not None:
            constants["bias"] += (output.bias * direction).sum()
    for number, mlp in enumerate(mlps):
        parts[f"mlp.{number}"] = (seen[f"{mlp}.output"] * direction).sum()
        down = network.get_parameter(f"{stack}.blocks.{number}.feed_forward.down.weight")
        neurons.append((seen[f"{mlp}.neurons"] * (direction @ down)).sum(0))
    named = {name: float(x) for name, x in (parts | constants).items()}
    return named, to_numpy(torch.stack(neurons))


def _score_direction(model: Model, term: Term, stream: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The direction and the constants with which score = stream · direction + constants."""
    norm = model.network.get_submodule(f"{predicting_stack(model.config)}.norm")
    normed = norm(stream).requires_grad_()
    with torch.enable_grad():
        logits = answer_logits(model, normed.mean(dim=0))
        score = term.scores(logits)
        by_logit, direction = torch.autograd.grad(score, [logits, normed])
    constants = {"bias": answer_logits(model, torch.zeros_like(normed[0])) @ by_logit}
    if term.baseline == "softmax":  # a log-probability is not linear, and this is the remainder
        constants["softmax"] = score - logits @ by_logit
    if isinstance(norm, LayerNorm):
        constants["bias"] += (norm.bias * direction).sum()
        stream, direction = stream - stream.mean(-1, keepdim=True), direction * norm.weight
        direction = direction - direction.mean(-1, keepdim=True)
    elif isinstance(norm, RMSNorm):
        direction = direction * norm.weight
    else:  # the model has no norms
        return direction, constants
    return direction * (stream.square().mean(-1, keepdim=True) + norm.eps).rsqrt(), constants


def _ablation_effects(given: ViewInput, cases: list[Case]) -> Averages:
    """How far the score falls when one head is switched off, for the heads a gradient picks."""
    estimates = Averages.of(measure_each(given, cases, _estimated_effects)).mean
    chosen = sorted(estimates, key=lambda head: -abs(estimates[head]))[:ABLATED_HEADS]

    def lost_without(name: str, case: Case) -> float:
        layer, number = find_head(given.config, name)
        hooks = silencing(layer.kind, [Head(layer.layer, number)])
        logits = (PromptBatch.of(case.model, [term.prompt]).logits(hooks) for term in case.terms)
        return case.score - float(row_scores(case.terms, torch.cat(list(logits))).sum())

    counted = given.counted("Switching heads off", cases)
    return Averages.of([{name: lost_without(name, case) for name in chosen} for case in counted])


def _estimated_effects(case: Case) -> dict[str, float]:
    """To first order, a head adds its output times the gradient there."""
    layers = attention_layers(case.model.config)
    batch = PromptBatch.of(case.model, [term.prompt for term in case.terms])
    outputs = batch.record(layer.point("mixed") for layer in layers)
    gradients = batch.gradients(outputs, partial(row_scores, case.terms))
    effects = torch.cat([(x * gradients[point]).sum((0, 2, 3)) for point, x in outputs.items()])
    return dict(zip(head_names(case.model.config), effects.tolist(), strict=True))


def _strongest(each: list[np.ndarray]) -> Averages:
    mean, _ = mean_and_spread(each)
    ranked = np.argsort(-mean, axis=None)
    kept = np.concatenate([ranked[:LISTED_NEURONS], ranked[-LISTED_NEURONS:]])
    cells = list(zip(*np.unravel_index(kept, mean.shape), strict=True))
    return Averages.of([{f"{i}.{j}": float(x[i, j]) for i, j in cells} for x in each])


def _attention(case: Case, head: str) -> HeadAttention:
    (layer, number), prompt = find_head(case.model.config, head), case.prompt
    point = layer.point("weights")
    weights = PromptBatch.of(case.model, [prompt]).record([point])[point][0, number]
    # Where no one query makes the prediction, as in a translator's encoder, all count alike.
    in_source = layer.kind == "encoder" and prompt.target is not None
    averaged = in_source or takes_the_mean(case.model.config)
    row = weights.mean(dim=0) if averaged else weights[prompt.place]
    return HeadAttention(head, prompt.sides(layer.kind)[1], to_numpy(row))
