"""The vectors inside one stack, copied out of the forward pass by hooks."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor

from tfm.model.inspection.heads import Kind, count_layers
from tfm.model.inspection.passage import Passage, attention_point, run, stack_of, to_numpy
from tfm.model.transformer import Transformer

Named = dict[str, np.ndarray]


@dataclass
class Activations:
    """They grow only with the text's length, not with its square, so every layer's are kept."""

    embedding: Named = field(default_factory=dict)  # tokens, positions (if added) and embedded
    # For each layer: its attention's input, queries, keys, values and output, and resid_post.
    layers: list[Named] = field(default_factory=list)
    position_bias: np.ndarray | None = None  # T5's (heads, queries, keys), which all layers share


def record_activations(network: Transformer, passage: Passage, kind: Kind) -> Activations:
    stack, seen = stack_of(kind), Activations()

    def keep(store: Named, name: str, value: Tensor) -> None:
        store[name] = to_numpy(value[0])

    hooks = {
        f"{stack}.embedding.tokens": partial(keep, seen.embedding, "tokens"),
        f"{stack}.embedding.output": partial(keep, seen.embedding, "embedded"),
    }
    if network.config.positions in ("learned", "sinusoidal"):
        hooks[f"{stack}.embedding.positions"] = partial(keep, seen.embedding, "positions")
    for layer in range(count_layers(network.config, kind)):
        seen.layers.append({})
        hooks[f"{stack}.{layer}.resid_post"] = partial(keep, seen.layers[layer], "resid_post")
        for name in ("input", "queries", "keys", "values", "output"):
            hooks[attention_point(kind, layer, name)] = partial(keep, seen.layers[layer], name)
    if network.config.positions == "relative" and kind != "cross":
        hooks[attention_point(kind, 0, "position_bias")] = partial(
            keep, vars(seen), "position_bias"
        )
    run(network, passage, hooks)
    return seen
