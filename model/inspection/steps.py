"""Attention worked out again in plain numpy, one step at a time, and checked against the model."""

from dataclasses import dataclass

import numpy as np
import torch

from tfm.model.attention import attend
from tfm.model.inspection.heads import Head, Kind
from tfm.model.inspection.passage import EMBEDDING, Passage, attention_module, to_numpy, watch
from tfm.model.transformer import Transformer

Internals = dict[tuple[int, str], np.ndarray]

TOLERANCE = 1e-3  # relative to the largest value; float32 rounding stays far below it


@dataclass(frozen=True)
class Lesson:
    stages: dict[str, np.ndarray]  # in order, under the names that `hooks` gives them
    error: float  # the largest difference between the last stage and the model's own
    agrees: bool


def record_internals(network: Transformer, passage: Passage, kind: Kind) -> Internals:
    """Every layer's vectors. They grow only with the text's length, not with its square."""
    names = "tokens positions embedded input queries keys values output block_output"
    return watch(network, passage, kind, names.split())


def work_out(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, causal: bool
) -> dict[str, np.ndarray]:
    """softmax(Q·Kᵀ / √d) · V for one head, with everything on the way."""
    dot_products = queries @ keys.T
    scaled = dot_products / np.float32(np.sqrt(queries.shape[1]))
    future = np.arange(len(keys)) > np.arange(len(queries))[:, None]
    masked = np.where(future, -np.inf, scaled) if causal else scaled
    powers = np.exp(masked - masked.max(axis=1, keepdims=True))  # the shift keeps exp finite
    weights = powers / powers.sum(axis=1, keepdims=True)
    return {
        "queries": queries,
        "keys": keys,
        "values": values,
        "dot_products": dot_products,
        "scaled": scaled,
        "masked": masked,
        "weights": weights,
        "mixed": weights @ values,
    }


def full_lesson(network: Transformer, seen: Internals, kind: Kind, head: Head) -> Lesson:
    layer, causal = head.layer, kind == "decoder"
    per_head = list(zip(*(seen[layer, x] for x in ("queries", "keys", "values")), strict=True))
    joined = np.concatenate([work_out(q, k, v, causal)["mixed"] for q, k, v in per_head], axis=1)
    projection = attention_module(network, kind, layer).output
    output = joined @ to_numpy(projection.weight).T
    if projection.bias is not None:
        output += to_numpy(projection.bias)
    queries, keys, values = per_head[head.head]
    stages = {name: value for (at, name), value in seen.items() if at == EMBEDDING}
    stages |= {"input": seen[layer, "input"]} | work_out(queries, keys, values, causal)
    return _checked(stages | {"joined": joined, "output": output}, output, seen[layer, "output"])


def simple_lesson(seen: Internals) -> Lesson:
    """Where tutorials begin: Q = K = V = the embeddings, with no learned weights and no mask."""
    x = seen[EMBEDDING, "tokens"]
    stages = {"tokens": x} | work_out(x, x, x, causal=False)
    same = torch.from_numpy(x.copy())
    return _checked(stages, stages["mixed"], to_numpy(attend(same, same, same, None)))


def _checked(stages: dict[str, np.ndarray], ours: np.ndarray, models: np.ndarray) -> Lesson:
    error = float(np.abs(ours - models).max())
    return Lesson(stages, error, agrees=error <= TOLERANCE * float(np.abs(models).max()))
