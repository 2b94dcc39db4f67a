"""Which of our weights each tensor of a Hugging Face checkpoint holds, to import and to export.

Only names and shapes are handled here, so torch is not needed.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from tfm.model.shapes import Shapes, weight_shapes
from tfm.model.storage.checks import check_shapes
from tfm.model.storage.hf.config import HfConfig

TABLE, HEAD_TABLE = "embedding.tokens.weight", "head.tokens.weight"
POSITIONS = "embedding.positions.weight"


@dataclass(frozen=True)
class Slot:
    """One stored tensor, which holds our `weights` one below the other."""

    weights: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool = False
    groups: int = 1  # the weights take turns this many times, as in q₀ k₀ v₀ q₁ k₁ v₁
    skipped_rows: int = 0  # at the top, which none of our weights holds
    copy: bool = False  # a second name for a tied weight, which need not be stored


def their_name(config: HfConfig, ours: str) -> str:
    """decoder.blocks.3.attention.query.weight → model.layers.3.self_attn.q_proj.weight"""
    family = config.family
    modules = family.modules | config.variant.modules
    modules |= family.gated_modules if config.model.gated else {}
    module, _, kind = ours.rpartition(".")
    theirs = modules[re.sub(r"\d+", "{}", module)]
    return f"{theirs.format(*re.findall('[0-9]+', module))}.{kind}"


def slots(config: HfConfig) -> dict[str, Slot]:
    """Every tensor that a checkpoint with this config has or may have, by their name."""
    family, shapes = config.family, weight_shapes(config.model)
    grouped: dict[str, list[str]] = {}
    for name in shapes:
        if not (name.endswith(".bias") and any(part in name for part in config.zero_biases)):
            grouped.setdefault(their_name(config, name), []).append(name)
    table = {}
    for theirs, names in grouped.items():
        skipped = config.position_offset if names == [POSITIONS] else 0
        shape = (skipped + sum(shapes[name][0] for name in names), *shapes[names[0]][1:])
        transposed = family.transposed and ".blocks." in names[0] and len(shape) == 2
        groups = config.model.heads if family.fused == "by head" and len(names) > 1 else 1
        shape = shape[::-1] if transposed else shape
        table[theirs] = Slot(tuple(names), shape, transposed, groups, skipped)
    copies = dict(family.copies)
    if config.model.output_head == "language" and config.model.tie_embeddings:
        copies[their_name(config, HEAD_TABLE)] = TABLE
    for theirs, ours in copies.items():
        if ours in shapes:
            table[theirs] = Slot((ours,), shapes[ours], copy=True)
    return table


def usual_name(name: str, config: HfConfig) -> str:
    """Older checkpoints leave off the prefix, and call a norm's weights gamma and beta.

    One that was saved while compiled or distributed has the wrapper's name in front.
    """
    name = re.sub(r"^(module\.)+", "", name.replace("_orig_mod.", ""))
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    family, (first, dot, rest) = config.family, name.partition(".")
    tables = (family.modules, *(variant.modules for variant in family.variants))
    modules = (module for table in tables for module in table.values())
    if any(f"{module}.".startswith(f"{family.prefix}{first}.") for module in modules):
        return family.prefix + name
    return family.renamed.get(first, first) + dot + rest


def match_slots(config: HfConfig, found: Shapes, source: Path) -> dict[str, Slot]:
    """The slot of each `found` tensor that is used. A missing or unexpected one is refused."""
    expected = slots(config)
    used = {n: shape for n, shape in found.items() if n in expected or not _is_unused(n, config)}
    for name, ours in config.family.copies.items():
        if name in used and ours == "head.bias" and not config.model.tie_embeddings:
            used.pop(their_name(config, ours), None)  # untied, their head runs only the other one
    held = {slot.weights for name, slot in expected.items() if name in used}
    needed = {
        name: slot
        for name, slot in expected.items()
        if name in used or not (slot.copy or slot.weights in held)
    }
    check_shapes(used, {name: slot.shape for name, slot in needed.items()}, source)
    return needed


def _is_unused(name: str, config: HfConfig) -> bool:
    """A checkpoint may still hold a head that it was trained with earlier."""
    others = (v for v in config.family.variants if v is not config.variant)
    heads = tuple(f"{module}." for variant in others for module in variant.modules.values())
    return name.startswith(heads) or bool(re.fullmatch(config.family.unused, name))
