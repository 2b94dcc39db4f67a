"""How a model knows word order, and two small experiments that show why it must be told."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfm.model.config import ModelConfig, Positions
from tfm.model.hooks import HookPoints
from tfm.model.inspection.attention.embeddings import cosines
from tfm.model.inspection.forward import attention_module, to_numpy
from tfm.model.inspection.heads import kinds_of
from tfm.model.inspection.settings import AttentionSettings
from tfm.model.inspection.view import ViewInput
from tfm.model.masks import Mask
from tfm.model.positions import rope_angles, rotary_frequencies, sinusoidal
from tfm.model.storage.run import Model

WORDS = ("dog", "bites", "man")
FIXED_POSITIONS = 64  # a formula's waves are clear by then; a learned table is shown further
LEARNED_POSITIONS = 1024
TRIAL_POSITIONS = (0, 10, 100, 1000)
OFFSETS = range(-15, 16)  # the key's position minus the query's; two columns each fit a terminal


@dataclass(frozen=True)
class PositionFacts:
    scheme: Positions
    vectors: np.ndarray  # (positions, dimensions); the paper's, if the model has none
    similarity: np.ndarray  # (positions, positions)
    # The cosine of "dog" and "man", at each of TRIAL_POSITIONS and the one after it.
    likeness: dict[str, list[float]]
    # How far attention's output for "dog" moves when the sentence is reversed; 0 is not at all.
    order: dict[str, float]
    # Only with T5's relative positions, each over OFFSETS from the query to the key:
    biases: dict[str, np.ndarray]  # for each stack, (heads, offsets)
    by_offset: dict[str, np.ndarray]  # what sinusoids and RoPE make of a key that far away

    def data(self) -> dict[str, Any]:
        own = vars(self) | {"likeness": {"at": TRIAL_POSITIONS, **self.likeness}}
        own["offsets"] = list(OFFSETS) if self.biases else []
        return {"position_scheme": own}


def position_facts(given: ViewInput, settings: AttentionSettings) -> PositionFacts:
    model = given.model

    def facts() -> PositionFacts:
        vectors, biases = to_numpy(position_vectors(model)), _biases(model)
        by_offset = _by_offset(model.config) if biases else {}
        similarity, experiments = cosines(vectors, vectors), (_likeness(model), _order(model))
        return PositionFacts(
            given.config.positions, vectors, similarity, *experiments, biases, by_offset
        )

    return given.once("positions", facts)


def _biases(model: Model) -> dict[str, np.ndarray]:
    """What each head adds to a score. NaN where a decoder's mask hides the key."""
    if model.config.positions != "relative":
        return {}
    biases, middle = {}, OFFSETS.index(0)
    for stack in model.config.architecture.split("-"):
        bias = model.network.get_submodule(f"{stack}.position_bias")(len(OFFSETS), len(OFFSETS))
        biases[stack] = to_numpy(bias[0, :, middle]).copy()
    if "decoder" in biases:
        biases["decoder"][:, middle + 1 :] = np.nan
    return biases


def _by_offset(config: ModelConfig) -> dict[str, np.ndarray]:
    """The two fixed schemes at this model's sizes. Both are 1 at no distance."""
    waves = to_numpy(sinusoidal(torch.arange(len(OFFSETS)), config.width))
    rotary = dataclasses.replace(config, head_width=config.head_width + config.head_width % 2)
    angles = torch.tensor(OFFSETS)[:, None] * rotary_frequencies(rotary)
    return {
        "sinusoids": cosines(waves, waves)[OFFSETS.index(0)],  # of the two position vectors
        "rope": to_numpy(angles.cos().mean(dim=1)),  # of a query and a key that began equal
    }


def position_vectors(model: Model) -> Tensor:
    config = model.config
    if config.positions == "learned":
        return model.network.embedding.positions.weight[:LEARNED_POSITIONS]
    positions = torch.arange(min(config.context, FIXED_POSITIONS))
    if config.positions != "rotary":
        return sinusoidal(positions, config.width)
    angles = positions[:, None] * rotary_frequencies(config)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def _word_ids(model: Model) -> list[list[int]]:
    return [model.tokenizer.encode(f" {word}") for word in WORDS]


def _likeness(model: Model) -> dict[str, list[float]]:
    dog, _, man = (model.network.embedding.tokens.weight[ids].mean(0) for ids in _word_ids(model))
    pair = to_numpy(torch.stack([dog, man]))
    # Entries of about 1, which is what the paper's scaling by √width is for.
    pair = pair / np.sqrt((pair**2).mean(axis=1, keepdims=True)).clip(min=1e-12)
    likeness: dict[str, list[float]] = {"nothing": [], "index": [], "waves": []}
    for start in TRIAL_POSITIONS:
        index = np.array([[start], [start + 1]], dtype=np.float32)
        waves = to_numpy(sinusoidal(torch.tensor([start, start + 1]), model.config.width))
        for name, x in {"nothing": pair, "index": pair + index, "waves": pair + waves}.items():
            likeness[name].append(float(cosines(x[:1], x[1:])[0, 0]))
    return likeness


def _order(model: Model) -> dict[str, float]:
    dog, bites, man = (ids[: max(1, model.config.context // 3)] for ids in _word_ids(model))
    if len(dog + bites + man) > model.config.context:
        return {}
    order = {}
    for name in ("nothing", "positions", "mask"):
        first = _first_attention(model, dog + bites + man, name)[: len(dog)]
        last = _first_attention(model, man + bites + dog, name)[-len(dog) :]
        order[name] = float((first - last).norm() / first.norm().clamp(min=1e-12))
    return order


def _first_attention(model: Model, ids: list[int], given: str) -> Tensor:
    """The model's first attention layer, given positions, a causal mask or nothing."""
    network, config = model.network, model.config
    tokens = torch.tensor([ids], device=network.device)
    positions = torch.arange(len(ids), device=network.device)[None]

    hook = HookPoints({} if given == "positions" else {"positions": torch.zeros_like})
    x = network.embedding(tokens, positions, hook=hook)
    if given == "positions" and config.positions == "none":
        x = x + sinusoidal(positions, config.width)
    kind = kinds_of(config)[-1]
    if config.positions == "relative" and config.encoder_layers:
        kind = "encoder"  # a decoder's table has no entries for the keys that follow a query
    if config.norm_position == "pre":
        x = network.get_submodule(f"{kind}.blocks.0.attention_norm")(x)
    rotates = given == "positions" and config.positions == "rotary"
    mask = Mask(len(ids), len(ids), network.device, causal=given == "mask")
    if given == "positions" and config.positions == "relative":
        mask.bias = network.get_submodule(f"{kind}.position_bias")(len(ids), len(ids))
    angles = rope_angles(positions, config) if rotates else None
    return attention_module(network, kind, 0)(x, mask, angles=angles)[0]
