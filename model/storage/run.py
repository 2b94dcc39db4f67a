"""A model with its tokenizer, and how it is saved to and loaded from a run folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.shapes import weight_shapes
from tfm.model.storage import layout
from tfm.model.storage.checks import check_memory, check_shapes, open_tensors, stored_shapes
from tfm.model.storage.code import record_code, require_same_code
from tfm.model.storage.lora import adapter_metadata, check_adapter_version, has_adapter, on_base
from tfm.model.storage.overwrite import RUN, check_folder
from tfm.model.storage.snapshots import snapshot_path
from tfm.model.storage.templates import add_end_of_turn
from tfm.model.storage.weights import (
    Build,
    build_in_float32,
    read_tensor,
    read_tensors,
    write_tensors,
)
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import delete
from tfm.tokenizer.tokenizer import Tokenizer

# In a checkpoint, the tensors under this prefix are the model; the others are for resuming.
MODEL_PREFIX = "model/"

_WITHOUT_LANGUAGE_HEAD = {
    "classifier": ("a classifier", "label a text (tfm generate, tfm explain-prediction) and "),
    "tagger": ("a token tagger", "label each token (tfm generate) and "),
    "none": ("a bare encoder", ""),
}


@dataclass
class Model:
    """A network with its tokenizer and chat template."""

    network: Transformer
    tokenizer: Tokenizer
    name: str = "model"  # as the user gave it
    chat_template: str | None = None
    training: dict[str, Any] = field(default_factory=dict)  # empty unless tfm trained it
    family: str | None = None  # the `model_type` that it was published or fine-tuned from

    @property
    def config(self) -> ModelConfig:
        return self.network.config

    def encode(self, text: str) -> Tensor:
        """The ids (1, tokens) for `network`: with BERT's [CLS] and [SEP], or the like."""
        ids = self.tokenizer.frame(self.tokenizer.encode(text))
        return torch.tensor([ids], dtype=torch.long, device=self.network.device)

    def require_language_head(self, action: str) -> None:
        """Refuse an `action`, such as "fill in blanks", for which a model must predict tokens."""
        if self.config.output_head != "language":
            kind, use = _WITHOUT_LANGUAGE_HEAD[self.config.output_head]
            raise TfmError(
                f"{self.name} is {kind}. It has no language head, so it cannot {action}. It can "
                f"{use}show its attention and embeddings (tfm explain-attention)."
            )


def save_model(model: Model, folder: Path) -> None:
    """Write a run folder that can be loaded, though not resumed."""
    check_folder(folder, RUN, force=True)
    folder.mkdir(parents=True, exist_ok=True)
    layout.write_description(
        folder, model.config, model.tokenizer, model.chat_template, model.training, model.family
    )
    record_code(folder, model.config)
    save_weights(folder, model.network.state_dict())


def save_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    """Store the run's best weights: a whole model, or the part of it that LoRA trains."""
    if has_adapter(weights):
        write_tensors(folder / layout.ADAPTER, weights, adapter_metadata())
        delete(folder / layout.BEST)  # a run that had finished had merged an earlier adapter
    else:
        write_tensors(folder / layout.BEST, weights, {"format": "pt"})


def weights_file(folder: Path, checkpoint: layout.Checkpoint) -> tuple[Path, str]:
    """The file with these weights of a run, and the prefix of their names in it."""
    if isinstance(checkpoint, int):
        return snapshot_path(folder, checkpoint), ""
    name, prefix = (layout.LAST, MODEL_PREFIX) if checkpoint == "last" else (layout.BEST, "")
    if name == layout.BEST and not (folder / name).exists() and (folder / layout.ADAPTER).exists():
        name = layout.ADAPTER
    if not (path := layout.member(folder, name)).exists():
        raise TfmError(
            f"{folder} has no {name}. If it is training, wait for its first checkpoint; "
            f"if it was stopped, run: tfm train --resume {folder}"
        )
    return path, prefix


def read_weights(folder: Path, checkpoint: layout.Checkpoint) -> dict[str, Tensor]:
    """The weights as they are stored. For a LoRA run, that may be only the adapter."""
    return read_tensors(*weights_file(folder, checkpoint))


def load_run(
    folder: Path,
    checkpoint: layout.Checkpoint = "best",
    build: Build | None = None,
    load_base: Callable[[], Model] | None = None,
) -> Model:
    """The run's best weights, its last or those of a snapshot, on the CPU and in eval mode.

    `load_base` is called if those weights are only an adapter. `loading.load_model` supplies it.
    """
    config = layout.read_config(folder)
    require_same_code(folder, config.model)
    tokenizer = layout.read_tokenizer(folder, config)
    add_end_of_turn(tokenizer, config.chat_template)
    path, prefix = weights_file(folder, checkpoint)
    with open_tensors(path) as file:
        stored = stored_shapes(file).items()
        found = {key.removeprefix(prefix): shape for key, shape in stored if key.startswith(prefix)}
        weights = ((name, read_tensor(file, prefix + name, path)) for name in found)
        if has_adapter(found) and load_base:
            check_adapter_version(file, path)
            whole = on_base(dict(weights), load_base().network.state_dict(), config.model, path)
            found = {name: tuple(weight.shape) for name, weight in whole.items()}
            weights = (whole.popitem() for _ in found)
        elif build is None:
            check_memory(config.model, path)
        check_shapes(found, weight_shapes(config.model), path)
        network = (build or build_in_float32)(config.model, weights)
    about = (config.chat_template, config.training, config.family)
    return Model(network, tokenizer, str(folder), *about)
