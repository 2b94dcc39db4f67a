"""Named tensors in safetensors files: checked against a config, then built into a network."""

import contextlib
import errno
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tfm.model.config import ModelConfig
from tfm.model.device import free_host_memory
from tfm.model.shapes import Shapes, count_parameters
from tfm.model.transformer import Transformer
from tfm.tokenizer.errors import TfmError
from tfm.tokenizer.files import atomic_path


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """`safe_open`, with errors that name the file."""
    if not path.is_file():
        raise TfmError(f"{path} is missing. Copy or download the model again.")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise TfmError(
            f"{path} is cut short or damaged ({error}). Copy or download it again."
        ) from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Replace `path` whole, or not at all."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_path(path) as temporary:
        try:
            save_file(on_cpu, temporary, metadata)
        except SafetensorError as error:  # it wraps the system's error in text
            code = errno.ENOSPC if "No space" in str(error) else errno.EIO
            raise OSError(code, str(error), str(path)) from error


def check_shapes(found: Shapes, expected: Shapes, source: Path) -> None:
    """Refuse weights that would leave a part of the network random, or that it would ignore."""
    misfits = [name for name in expected if name in found and found[name] != expected[name]]
    if missing := [name for name in expected if name not in found]:
        problem = f"lacks the tensor {_some(missing)}"
    elif unexpected := [name for name in found if name not in expected]:
        problem = f"has the unexpected tensor {_some(unexpected)}"
    elif misfits:
        name = misfits[0]
        problem = f"has {name} of shape {list(found[name])} instead of {list(expected[name])}"
    else:
        return
    raise TfmError(f"{source} {problem}. Use the weights that belong to its config.json.")


def check_memory(config: ModelConfig, name: object) -> None:
    needed, free = 4 * count_parameters(config), free_host_memory()
    if needed > free:
        raise TfmError(
            f"{name} needs {needed / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB are free. "
            "Choose a smaller model, or close other programs."
        )


def build_network(config: ModelConfig, weights: Mapping[str, Tensor]) -> Transformer:
    """A network that adopts these tensors. No random weights are made on the way."""
    with torch.device("meta"), _SkipInitialisation():
        network = Transformer(config)
    network.load_state_dict(weights, assign=True)
    return network.eval()


class _SkipInitialisation(TorchFunctionMode):
    """Drawing random numbers on the meta device would import torch's compiler, which is slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
