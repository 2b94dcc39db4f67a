"""Load a Hugging Face folder into our own network."""

import contextlib
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tfm.model.shapes import weight_shapes
from tfm.model.storage.checks import check_memory, open_tensors
from tfm.model.storage.hf import folder as hf_folder
from tfm.model.storage.hf.config import HfConfig
from tfm.model.storage.hf.names import Slot, match_slots
from tfm.model.storage.run import Model
from tfm.model.storage.weights import build_network
from tfm.tokenizer.common.errors import TfmError

NUMBER_TYPES = ("F32", "F16", "BF16")


def load_hf(folder: Path, name: str | None = None) -> Model:
    """The model on the CPU, in float32 and in eval mode."""
    config = hf_folder.read_config(folder)
    check_memory(config.model, name or folder)
    weights = _read_weights(folder, config)
    return Model(
        build_network(config.model, weights),
        hf_folder.read_tokenizer(folder, config.model),
        name or str(folder),
        hf_folder.read_chat_template(folder),
    )


def _read_weights(folder: Path, config: HfConfig) -> dict[str, Tensor]:
    found, homes = hf_folder.list_tensors(folder)
    slots = match_slots(config, found, hf_folder.weights_source(folder))
    weights: dict[str, Tensor] = {}
    with contextlib.ExitStack() as stack:
        files = {path: stack.enter_context(open_tensors(path)) for path in set(homes.values())}
        # A tensor is in memory twice while it is converted. The largest go first, while
        # little else is there.
        for name in sorted(slots, key=lambda name: -math.prod(slots[name].shape)):
            tensor = _read_tensor(files[homes[name]], name, homes[name])
            for ours, weight in _unpack(tensor, slots[name]).items():
                if ours in weights and not torch.equal(weights[ours], weight):
                    raise TfmError(
                        f"{homes[name]} has {name} apart from the weight that config.json ties "
                        "it to, and they differ. Set tie_word_embeddings to false."
                    )
                weights.setdefault(ours, weight)
    # Only the biases that the config switches off can be left.
    left = {n: shape for n, shape in weight_shapes(config.model).items() if n not in weights}
    return weights | {name: torch.zeros(shape) for name, shape in left.items()}


def _read_tensor(file: Any, name: str, path: Path) -> Tensor:
    if (kind := file.get_slice(name).get_dtype()) not in NUMBER_TYPES:
        raise TfmError(
            f"{path} stores {name} as {kind}. tfm supports: {', '.join(NUMBER_TYPES)}. "
            "Use a release of the model that is not quantised."
        )
    tensor = file.get_tensor(name).to(torch.float32)
    if not tensor.sum().isfinite():
        raise TfmError(f"{path} has NaN or infinite values in {name}. Download it again.")
    return tensor


def _unpack(tensor: Tensor, slot: Slot) -> dict[str, Tensor]:
    if len(slot.weights) == 1 and not slot.transposed:
        return {slot.weights[0]: tensor}
    parts = (tensor.T if slot.transposed else tensor).chunk(len(slot.weights))
    return {
        name: part.clone(memory_format=torch.contiguous_format)
        for name, part in zip(slot.weights, parts, strict=True)
    }
