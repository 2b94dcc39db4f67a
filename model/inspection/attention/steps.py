"""Attention worked out again in plain numpy, one step at a time, and checked against the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tfm.model.attention import attention
from tfm.model.config import ModelConfig
from tfm.model.inspection.attention.links import informative_query
from tfm.model.inspection.attention.record import AttentionRecord, recorded_vectors
from tfm.model.inspection.forward import attention_module, to_numpy
from tfm.model.inspection.heads import Head, Kind, attention_point, stack_of
from tfm.model.inspection.settings import AttentionSettings
from tfm.model.inspection.tokens import Tokens
from tfm.model.inspection.view import ViewInput
from tfm.model.transformer import Transformer

TOLERANCE = 1e-3  # relative to the largest value; float32 rounding stays far below it
SHOWN_TOKENS = 8  # with more, a matrix of numbers no longer fits 80 columns

Named = dict[str, np.ndarray]


@dataclass(frozen=True)
class Stages:
    values: Named  # in order, under the names of their hook points
    error: float  # the largest difference between the last stage and the model's own
    agrees: bool


@dataclass(frozen=True)
class Lesson:
    stages: Stages
    config: ModelConfig
    kind: Kind
    head: Head | None  # None in the simple lesson
    queries: Tokens
    keys: Tokens
    followed: int  # the query whose row is worked through
    window: range | None

    def data(self) -> dict[str, Any]:
        steps, hidden = dict(self.stages.values), np.isinf(self.stages.values["masked"])
        for name in ("masked", "weights"):
            steps[name] = np.where(hidden, np.nan, steps[name])
        check = {"agrees": self.stages.agrees, "largest_difference": self.stages.error}
        return {"steps": steps, "check": check, "followed": self.followed}


def lesson(given: ViewInput, settings: AttentionSettings) -> Lesson:
    """It follows the word that was asked for or else, of those shown, the most informative."""
    head = None if settings.simple else next(iter(settings.heads_in(given.config)), Head(0, 0))
    kind = settings.stack_in(given.config) if head is None else settings.kind_in(given.config)
    seen, network = recorded_vectors(given), given.model.network
    stages = simple_stages(seen, kind) if head is None else full_stages(network, seen, kind, head)
    queries, keys = given.prompt.entering(kind), given.prompt.sides(kind)[1]
    window = settings.window_in(len(queries))
    if settings.token is not None:
        followed = queries.find(settings.token)[0][-1]
    else:
        weights = {Head(0, 0): stages.values["weights"]}
        record = AttentionRecord(kind if head else "encoder", queries, keys, weights, {}, 1, 1)
        shown = window or range(len(queries))[queries.preamble :][:SHOWN_TOKENS]
        followed = informative_query(record, Head(0, 0), shown)
    return Lesson(stages, network.config, kind, head, queries, keys, followed, window)


def work_out(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    causal: bool,
    scale: bool = True,
    bias: np.ndarray | None = None,
) -> Named:
    """softmax(Q·Kᵀ / √d) · V for one head, with everything on the way.

    T5 does not `scale` the scores, and adds a `bias` for each distance to them.
    """
    stages = {"queries": queries, "keys": keys, "values": values}
    scores = stages["dot_products"] = queries @ keys.T
    scores = stages["scaled"] = scores / np.float32(np.sqrt(queries.shape[1])) if scale else scores
    if bias is not None:
        stages["position_bias"] = bias
        scores = stages["biased"] = scores + bias
    future = np.arange(len(keys)) > np.arange(len(queries))[:, None]
    masked = stages["masked"] = np.where(future, -np.inf, scores) if causal else scores
    powers = np.exp(masked - masked.max(axis=1, keepdims=True))  # the shift keeps exp finite
    weights = stages["weights"] = powers / powers.sum(axis=1, keepdims=True)
    return stages | {"mixed": weights @ values}


def full_stages(network: Transformer, seen: Named, kind: Kind, head: Head) -> Stages:
    names = ("input", "queries", "keys", "values", "output")
    layer = {name: seen[attention_point(kind, head.layer, name)] for name in names}
    per_head = zip(layer["queries"], layer["keys"], layer["values"], strict=True)
    config, own, mixed = network.config, Named(), []
    causal = kind == "decoder" and config.causal_mask
    biases = seen.get(attention_point(kind, 0, "position_bias"), [None] * config.heads)
    for number, (queries, keys, values) in enumerate(per_head):
        worked = work_out(queries, keys, values, causal, config.scale_scores, biases[number])
        own = worked if number == head.head else own
        mixed.append(worked["mixed"])
    joined = np.concatenate(mixed, axis=1)
    projection = attention_module(network, kind, head.layer).output
    output = joined @ to_numpy(projection.weight).T
    if projection.bias is not None:
        output += to_numpy(projection.bias)
    first = {"tokens": "tokens", "positions": "positions", "embedded": "output"}
    points = {name: f"{stack_of(kind)}.embedding.{point}" for name, point in first.items()}
    stages = {name: seen[point] for name, point in points.items() if point in seen}
    stages |= {"input": layer["input"]} | own
    return _checked(stages | {"joined": joined, "output": output}, output, layer["output"])


def simple_stages(seen: Named, stack: Kind) -> Stages:
    """Where tutorials begin: Q = K = V = the embeddings, with no learned weights and no mask."""
    x = seen[f"{stack}.embedding.tokens"]
    stages = {"tokens": x} | work_out(x, x, x, causal=False)
    same = torch.from_numpy(x.copy())
    return _checked(stages, stages["mixed"], to_numpy(attention(same, same, same, None)))


def _checked(stages: Named, ours: np.ndarray, models: np.ndarray) -> Stages:
    error = float(np.abs(ours - models).max())
    return Stages(stages, error, agrees=error <= TOLERANCE * float(np.abs(models).max()))
