"""Load a Hugging Face model into our own network, merging any LoRA adapter on the way."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tfm.model.shapes import weight_shapes
from tfm.model.storage.checks import check_memory, open_tensors
from tfm.model.storage.hf.adapter import ADAPTER_CONFIG, Update
from tfm.model.storage.hf.folder import StoredTensor
from tfm.model.storage.hf.names import Slot
from tfm.model.storage.hf.pretrained import Checkpoint, Pretrained
from tfm.model.storage.hf.tensors import unpack
from tfm.model.storage.run import Model
from tfm.model.storage.templates import add_end_of_turn
from tfm.model.storage.weights import Build, build_in_float32, read_tensor
from tfm.tokenizer.common.errors import TfmError


def load_hf(source: Pretrained, name: str, build: Build | None = None) -> Model:
    """The model on the CPU and in eval mode; in float32, unless it has a `build` of its own."""
    if build is None:
        check_memory(source.config().model, name)
    checkpoint = source.checkpoint()
    config = checkpoint.config
    tokenizer = source.tokenizer(config.model.vocab_size)
    network = (build or build_in_float32)(config.model, _weights(checkpoint))
    add_end_of_turn(tokenizer, template := source.chat_template())
    return Model(network, tokenizer, name, template, family=config.family.name)


def _weights(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """Our weights one at a time, in their stored number type."""
    names: dict[tuple[str, ...], list[str]] = {}  # a tied weight may be stored more than once
    # A tensor is in memory twice while it is converted. The largest go first, while little
    # else is there.
    for name, slot in sorted(checkpoint.slots.items(), key=lambda item: -math.prod(item[1].shape)):
        names.setdefault(slot.weights, []).append(name)
    for name, *copies in names.values():
        parts = unpack(_merged(checkpoint, name, copies), checkpoint.slots[name])
        while parts:
            yield parts.popitem()
    stored = {name for weights in names for name in weights}
    for name, shape in weight_shapes(checkpoint.config.model).items():
        if name not in stored:  # a bias that the config switches off
            yield name, torch.zeros(shape)


def _merged(checkpoint: Checkpoint, name: str, copies: list[str]) -> Tensor:
    tensor = _read(checkpoint.tensors[name])
    for copy in (checkpoint.tensors[other] for other in copies):
        if not torch.equal(tensor, _read(copy).to(tensor.dtype)):
            raise TfmError(
                f"{copy.path} has {copy.key} apart from the weight that config.json ties it to, "
                "and they differ. Set tie_word_embeddings to false."
            )
    update = checkpoint.updates.get(name)
    return _add_lora(tensor.float(), update, checkpoint.slots[name]) if update else tensor


def _add_lora(tensor: Tensor, update: Update, slot: Slot) -> Tensor:
    """W + scale · B·A (Hu et al. 2021), and DoRA's row lengths if any (Liu et al. 2024)."""
    # An embedding table and GPT-2's matrices are stored as (inputs, outputs).
    flipped = slot.transposed or "lora_embedding" in update.a.key
    weight = tensor.T if flipped else tensor
    if weight.shape != (update.b.shape[0], update.a.shape[1]):
        raise TfmError(
            f"{update.a.path} has {update.a.key} for a base model of another size. "
            f"Check base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    weight.addmm_(_read(update.b).float(), _read(update.a).float(), alpha=update.scale)
    if update.magnitude:
        weight *= (_read(update.magnitude).float().flatten() / weight.norm(dim=1))[:, None]
    return tensor


def _read(stored: StoredTensor) -> Tensor:
    with open_tensors(stored.path) as file:
        return read_tensor(file, stored.key, stored.path)
