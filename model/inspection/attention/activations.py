"""The vectors inside one stack, copied out of the forward pass by hooks."""

from dataclasses import dataclass

import numpy as np

from tfm.model.inspection.forward import to_numpy
from tfm.model.inspection.heads import Kind, attention_point, count_layers, stack_of
from tfm.model.inspection.view import ViewInput

Named = dict[str, np.ndarray]


@dataclass(frozen=True)
class StackActivations:
    """They grow only with the text's length, not with its square, so every layer's are kept."""

    embedding: Named  # tokens, positions (if added) and embedded
    layers: list[Named]  # each attention's input, queries, keys, values and output; resid_post
    position_bias: np.ndarray | None  # T5's (heads, queries, keys), which all layers share


def activations_of(given: ViewInput, kind: Kind) -> StackActivations:
    config, stack = given.config, stack_of(kind)
    embedding = {"tokens": f"{stack}.embedding.tokens"}
    if config.positions in ("learned", "sinusoidal"):
        embedding["positions"] = f"{stack}.embedding.positions"
    embedding["embedded"] = f"{stack}.embedding.output"
    biases = {}
    if config.positions == "relative" and kind != "cross":
        biases["first"] = attention_point(kind, 0, "position_bias")
    in_attention = ("input", "queries", "keys", "values", "output")
    layers = [
        {name: attention_point(kind, layer, name) for name in in_attention}
        | {"resid_post": f"{stack}.{layer}.resid_post"}
        for layer in range(count_layers(config, kind))
    ]

    def record() -> StackActivations:
        groups = [embedding, biases, *layers]
        seen = given.batch.record(point for group in groups for point in group.values())
        found = [{name: to_numpy(seen[point][0]) for name, point in x.items()} for x in groups]
        return StackActivations(found[0], found[2:], found[1].get("first"))

    return given.once((kind, "activations"), record)
