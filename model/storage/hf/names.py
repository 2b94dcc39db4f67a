"""Which of our weights each stored tensor of a Hugging Face checkpoint holds. No torch."""

import re
from dataclasses import dataclass
from pathlib import Path

from tfm.model.shapes import Shapes, weight_shapes
from tfm.model.storage.checks import check_shapes
from tfm.model.storage.hf.config import HfConfig
from tfm.model.storage.hf.families import Family

TABLE, HEAD_TABLE = "embedding.tokens.weight", "head.tokens.weight"


@dataclass(frozen=True)
class Slot:
    """One stored tensor: our `weights`, one below the other, perhaps `transposed`."""

    weights: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool = False
    copy: bool = False  # a second name for a tied weight, which need not be stored


def their_name(family: Family, ours: str) -> str:
    """
    >>> from tfm.model.storage.hf.families import LLAMA
    >>> their_name(LLAMA, "decoder.blocks.3.attention.query.weight")
    'model.layers.3.self_attn.q_proj.weight'
    """
    module, _, kind = ours.rpartition(".")
    theirs = family.modules[re.sub(r"\d+", "{}", module)]
    return f"{theirs.format(*re.findall('[0-9]+', module))}.{kind}"


def slots(config: HfConfig) -> dict[str, Slot]:
    """Every tensor that a checkpoint with this config has or may have, by their name."""
    family, shapes = config.family, weight_shapes(config.model)
    grouped: dict[str, list[str]] = {}
    for name in shapes:
        if not _is_zero_bias(name, config):
            grouped.setdefault(their_name(family, name), []).append(name)
    table = {}
    for theirs, names in grouped.items():
        shape = (sum(shapes[name][0] for name in names), *shapes[names[0]][1:])
        transposed = family.transposed and ".blocks." in names[0] and len(shape) == 2
        table[theirs] = Slot(tuple(names), shape[::-1] if transposed else shape, transposed)
    head = their_name(family, HEAD_TABLE)
    if config.model.tie_embeddings:
        table[head] = Slot((TABLE,), shapes[TABLE], copy=True)
    if config.model.prediction_layer:  # BERT keeps this bias in two places
        table[head.replace(".weight", ".bias")] = Slot(
            ("head.bias",), shapes["head.bias"], copy=True
        )
    return table


def match_slots(config: HfConfig, found: Shapes, source: Path) -> dict[str, Slot]:
    """The slot of each `found` tensor that is used. A missing or unexpected one is refused."""
    family, expected = config.family, slots(config)
    used = {name: shape for name, shape in found.items() if not re.fullmatch(family.unused, name)}
    for name in used.keys() - expected.keys():
        usual = _usual_spelling(name, family, expected)
        if usual in expected and usual not in used:
            expected[name] = expected.pop(usual)
    held = {slot.weights for name, slot in expected.items() if name in used}
    needed = {
        name: slot
        for name, slot in expected.items()
        if name in used or not (slot.copy or slot.weights in held)
    }
    check_shapes(used, {name: slot.shape for name, slot in needed.items()}, source)
    return needed


def _usual_spelling(name: str, family: Family, known: dict[str, Slot]) -> str:
    """Older checkpoints leave off the prefix, and call a norm's weights gamma and beta.

    One that was saved while compiled or distributed has the wrapper's name in front.
    """
    name = re.sub(r"^(module\.)+", "", name.replace("_orig_mod.", ""))
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    return name if name in known else family.prefix + name


def _is_zero_bias(name: str, config: HfConfig) -> bool:
    return name.endswith(".bias") and any(part in name for part in config.zero_biases)
