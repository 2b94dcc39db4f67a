"""Named tensors: read from and written to safetensors files, and built into a network."""

import contextlib
import errno
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tfm.model.config import ModelConfig
from tfm.model.storage.checks import open_tensors, stored_shapes
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import atomic_path, is_disk_full, move

NUMBER_TYPES = ("F32", "F16", "BF16")

# Makes a network from weights that arrive one at a time, each in its stored number type.
Build = Callable[[ModelConfig, Iterator[tuple[str, Tensor]]], Transformer]


def read_tensor(file: Any, key: str, path: Path) -> Tensor:
    """One tensor of an open file, in its stored number type, unless it cannot be a weight."""
    if (kind := file.get_slice(key).get_dtype()) not in NUMBER_TYPES:
        raise TfmError(
            f"{path} stores {key} as {kind}. tfm supports: {', '.join(NUMBER_TYPES)}. "
            "Use a release of the model that is not quantised."
        )
    tensor = file.get_tensor(key)
    if not all(end.isfinite() for end in tensor.aminmax()):  # isfinite() on all would copy it
        raise TfmError(
            f"{path} has NaN or infinite values in {key}. Copy or download the model again."
        )
    return tensor


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors whose names begin with `prefix`, under their names without it."""
    with open_tensors(path) as file:
        keys = [key for key in stored_shapes(file) if key.startswith(prefix)]
        return {key.removeprefix(prefix): read_tensor(file, key, path) for key in keys}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Replace `path` whole, or not at all."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_path(path) as temporary:
        # safetensors makes a temporary file of its own, which only its owner may read and which
        # a kill would leave behind. It is given a folder that is swept up like ours.
        temporary.mkdir()
        inside, beside = temporary / path.name, temporary.with_name(f"{temporary.name}~")
        try:
            save_file(on_cpu, inside, metadata)
        except SafetensorError as error:  # it wraps the system's error in text
            code = errno.ENOSPC if is_disk_full(error) else errno.EIO
            raise OSError(code, str(error), str(path)) from error
        with contextlib.suppress(OSError):  # not every file system has permissions
            inside.chmod(temporary.stat().st_mode & 0o666)
        move(inside, beside)
        temporary.rmdir()
        move(beside, temporary)


def narrow(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """The tensor in a smaller number type, unless a value would overflow."""
    narrowed = tensor.to(dtype)
    if dtype != tensor.dtype and not narrowed.isfinite().all():
        raise TfmError(f"{name} has values too large for {dtype}. Export it with --dtype f32.")
    return narrowed


def build_network(config: ModelConfig, weights: Mapping[str, Tensor]) -> Transformer:
    """A network that adopts these tensors. No random weights are made on the way."""
    network = empty_network(config)
    network.load_state_dict(weights, assign=True)
    return network.eval()


def empty_network(config: ModelConfig) -> Transformer:
    """A network whose weights have shapes, but no memory yet."""
    with torch.device("meta"), _SkipInitialisation():
        return Transformer(config)


def build_in_float32(config: ModelConfig, weights: Iterator[tuple[str, Tensor]]) -> Transformer:
    return build_network(config, {name: tensor.float() for name, tensor in weights})


class _SkipInitialisation(TorchFunctionMode):
    """Drawing random numbers on the meta device would import torch's compiler, which is slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
