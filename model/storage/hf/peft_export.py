"""Write a LoRA run's adapter as PEFT stores one, to be used with the model that it adapts."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tfm.model.storage import layout
from tfm.model.storage.checks import open_tensors
from tfm.model.storage.exporting import export_folder
from tfm.model.storage.hf import hub
from tfm.model.storage.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, LABELS_KEY, is_adapter
from tfm.model.storage.hf.config import VERSION, VERSION_KEY, HfConfig
from tfm.model.storage.hf.export import number_type, write_json, write_model, write_tokenizer
from tfm.model.storage.hf.fitting import Fitted, fit
from tfm.model.storage.hf.names import Slot, slots
from tfm.model.storage.hf.tensors import pack
from tfm.model.storage.loading import load_base, load_model
from tfm.model.storage.locate import existing_folder, is_run, locate, split_checkpoint
from tfm.model.storage.lora import DOWN, UP, has_adapter
from tfm.model.storage.overwrite import PEFT_BASE, PEFT_EXPORT
from tfm.model.storage.run import Model, read_weights
from tfm.model.storage.weights import build_network, narrow, read_tensors, write_tensors
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import parse_json
from tfm.tokenizer.common.notices import Notify, ignore

_FORMAT = "A PEFT adapter"
_PREFIX = "base_model.model."  # which PEFT puts before the names of the base model's modules


def export_peft(model: Model, path: Path, kind: str = "f32", notify: Notify = ignore) -> str:
    """Write the folder `path` for a `model` that was loaded from a run. Returns its layout."""
    dtype, folder = number_type(kind), locate(model.name)
    trained = _trained_weights(model.name, folder)
    fitted = fit(model, _FORMAT)
    tensors, options = _lora_tensors(trained, fitted.config)
    head = _head_tensors(trained, fitted)
    base = _find_base(folder, notify)
    # Only tfm can open a run or an adapter on an adapter, so such a base is exported too.
    base_folder = locate(base.name, notify)
    brings_base = is_run(base_folder) or is_adapter(base_folder)
    options |= _base_options(str(path.resolve() / PEFT_BASE) if brings_base else base.name)
    options |= {"task_type": _task_type(model), "modules_to_save": _head_modules(head) or None}
    about = {"format": "pt", VERSION_KEY: str(VERSION), LABELS_KEY: json.dumps(model.config.labels)}
    stored = {_PREFIX + name: narrow(t, dtype, name) for name, t in (tensors | head).items()}
    with export_folder(path, PEFT_EXPORT) as stage:
        write_json(stage / ADAPTER_CONFIG, options)
        write_tensors(stage / ADAPTER_WEIGHTS, stored, about)
        write_tokenizer(model, stage)
        if brings_base:
            (stage / PEFT_BASE).mkdir()
            write_model(_without_adapter(model, base, trained), stage / PEFT_BASE, dtype)
    if brings_base:
        notify(f"PEFT cannot open {base.name}, so that base model is in {path / PEFT_BASE}.")
    return fitted.config.family.name


def _trained_weights(name: str, folder: Path) -> dict[str, Tensor]:
    checkpoint, trained = split_checkpoint(name)[1], {}
    if checkpoint == "best" and (folder / layout.ADAPTER).exists():
        trained = read_tensors(layout.member(folder, layout.ADAPTER))
    elif is_run(folder) and layout.read_config(folder).base:
        trained = read_weights(folder, checkpoint)
    elif is_run(folder) and (folder / layout.LAST).exists():
        trained = _adapter_of_older_run(folder, checkpoint)
    if not has_adapter(trained):
        raise UsageError(
            f"{name} holds no adapter to export. Name a run that was trained with --lora, or use "
            "--format hf for the whole model."
        )
    return trained


def _adapter_of_older_run(folder: Path, checkpoint: layout.Checkpoint) -> dict[str, Tensor]:
    """The runs of releases 1 and 2 merged their adapter everywhere but in the checkpoint."""
    path = layout.member(folder, layout.LAST)
    weights = read_tensors(path, "trained/") | read_tensors(path, "average/")
    adapter = {name: weight for name, weight in weights.items() if name.endswith((UP, DOWN))}
    with open_tensors(path) as file:
        state = parse_json((file.metadata() or {}).get("tfm", "{}"))
    step = state.get("best_step") if checkpoint == "best" else checkpoint
    if adapter and step not in ("last", state.get("step")):
        raise UsageError(f"{folder} kept only the adapter of its last step. Export {folder}@last.")
    return adapter


def _find_base(folder: Path, notify: Notify) -> Model:
    config = layout.read_config(folder)
    if config.base:
        return load_base(folder, notify)
    base = load_model(config.training["recipe"]["start_from"], "cpu", notify)
    frozen, found = read_tensors(folder / layout.LAST, "trained/"), base.network.state_dict()
    shared = frozen.keys() & found.keys()
    if not shared or not all(frozen[name].equal(found[name]) for name in shared):
        raise TfmError(f"{base.name} has changed since {folder} was trained. Use --format hf.")
    return base


def _lora_tensors(
    trained: dict[str, Tensor], config: HfConfig
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The matrices A and B under PEFT's names, and the options that describe them."""
    if config.model.gated:  # where the export adds a gate, that is a copy of `up`
        trained = {name.replace(".up.", ".gate."): w for name, w in trained.items()} | trained
    tensors: dict[str, Tensor] = {}
    ranks: dict[str, int] = {}
    for name, slot in slots(config).items():
        layers = [ours.removesuffix(".weight") for ours in slot.weights]
        if layers[0] + UP in trained:
            module = name.removesuffix(".weight")
            a, b = _joined(trained, layers, slot)
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            ranks[re.split(r"\.\d+\.", module, maxsplit=1)[1]] = len(a)  # its name inside a block
    rank = min(ranks.values())
    larger = {module: own for module, own in ranks.items() if own != rank}
    return tensors, {
        "peft_type": "LORA",
        "target_modules": sorted(ranks),
        # PEFT scales B·A by alpha / rank, and tfm does not scale it.
        **{"r": rank, "lora_alpha": rank, "rank_pattern": larger, "alpha_pattern": larger},
        "fan_in_fan_out": config.family.transposed,
        "inference_mode": True,
    }


def _joined(trained: dict[str, Tensor], layers: list[str], slot: Slot) -> tuple[Tensor, Tensor]:
    """A and B for one of their matrices. GPT-2 and Pythia keep queries, keys and values in one.

    Its adapter then has three times the rank: each part of B reads only its own rows of A.
    """
    ups = [trained[layer + UP] for layer in layers]
    parts = torch.block_diag(*ups).split([len(up) for up in ups])
    b = pack(
        dict(zip(slot.weights, parts, strict=True)), dataclasses.replace(slot, transposed=False)
    )
    return torch.cat([trained[layer + DOWN] for layer in layers]), b


def _head_tensors(trained: dict[str, Tensor], fitted: Fitted) -> dict[str, Tensor]:
    whole = {name for name in trained if not name.endswith((UP, DOWN))}
    if others := sorted(name for name in whole if not name.startswith("classifier.")):
        raise TfmError(f"{_FORMAT} cannot hold this run's own {others[0]}. Use --format hf.")
    in_head = (s for s in slots(fitted.config).items() if s[1].weights[0].startswith("classifier."))
    return {name: pack(fitted.weights, slot) for name, slot in in_head}


def _head_modules(head: dict[str, Tensor]) -> list[str]:
    """PEFT always keeps the module called `classifier` whole, so its parts may not be listed."""
    modules = (name.rpartition(".")[0] for name in head)
    return sorted({re.sub(r"^classifier\..*", "classifier", module) for module in modules})


def _base_options(name: str) -> dict[str, str | None]:
    if folder := existing_folder(name):
        return {"base_model_name_or_path": str(folder.resolve()), "revision": None}
    repository, revision = hub.split_name(name)
    return {"base_model_name_or_path": repository, "revision": revision}


def _task_type(model: Model) -> str | None:
    """PEFT has none for an encoder that fills in blanks."""
    if model.config.output_head == "classifier":
        return "SEQ_CLS"
    return {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}.get(
        model.config.architecture
    )


def _without_adapter(model: Model, base: Model, trained: dict[str, Tensor]) -> Model:
    """The base with the run's head, so that it is rewritten for transformers as the run is."""
    adapted = [name.removesuffix(UP) + ".weight" for name in trained if name.endswith(UP)]
    frozen = base.network.state_dict()
    weights = model.network.state_dict() | {name: frozen[name] for name in adapted}
    return dataclasses.replace(model, network=build_network(model.config, weights))
