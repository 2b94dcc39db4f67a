"""What is checked before any weight is read: the file, the names, the shapes and the memory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tfm.model.config import ModelConfig
from tfm.model.device import free_host_memory
from tfm.model.shapes import Shapes, count_parameters
from tfm.tokenizer.common.errors import TfmError

_LFS_POINTER = b"version https://git-lfs"
_QUANTIZED_BYTES = {"int8": 9 / 8, "int4": 5 / 8}  # for each weight, with its share of the scales


@contextlib.contextmanager
def open_tensors(path: Path, framework: str = "pt") -> Iterator[Any]:
    """`safe_open`, with errors that name the file. The framework "numpy" spares loading torch.

    Tensors are read, not mapped. Mapped pages would stay in memory beside a converted copy, and
    GPT-2's lie at odd addresses.
    """
    if not path.is_file():
        raise TfmError(f"{path} is missing. Copy or download the model again.")
    with path.open("rb") as raw:
        if raw.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise TfmError(f"{path} is only a Git LFS pointer. Fetch it with: git lfs pull")
    try:
        with safe_open(path, framework=framework, backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise TfmError(
            f"{path} is cut short or damaged ({str(error)[:200]}). Copy or download it again."
        ) from error


def stored_shapes(file: Any) -> Shapes:
    names = file.keys()
    return {name: tuple(file.get_slice(name).get_shape()) for name in names}


def check_shapes(found: Shapes, expected: Shapes, source: Path) -> None:
    """Refuse weights that would leave a part of the network random, or that it would ignore."""
    misfits = [name for name in expected if name in found and found[name] != expected[name]]
    problems = []
    if missing := [name for name in expected if name not in found]:
        problems.append(f"lacks the tensor {_first_and_count(missing)}")
    if unexpected := [name for name in found if name not in expected]:
        problems.append(f"has the unexpected tensor {_first_and_count(unexpected)}")
    if misfits and not problems:
        name = misfits[0]
        problems.append(f"has {name} of shape {list(found[name])}, not {list(expected[name])}")
    if problems:
        raise TfmError(
            f"{source} {', and '.join(problems)}. Use the weights that belong to its config.json."
        )


def check_memory(config: ModelConfig, name: object, bytes_each: float = 4) -> None:
    count, free = count_parameters(config), free_host_memory()
    if (needed := bytes_each * count) > free:
        fitting = [kind for kind, size in _QUANTIZED_BYTES.items() if size * count <= free]
        hint = f" To generate or evaluate, --quantize {fitting[0]} would fit." if fitting else ""
        raise TfmError(
            f"{name} needs {needed / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB are free. "
            f"Choose a smaller model, or close other programs.{hint}"
        )


def _first_and_count(names: list[str]) -> str:
    first = names[0][:200]
    return first if len(names) == 1 else f"{first} and {len(names) - 1} more"
