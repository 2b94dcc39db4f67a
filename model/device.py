"""The one place that chooses a device and a precision. Importing it does not import torch."""

import contextlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tfm.tokenizer.common.errors import TfmError, UsageError

if TYPE_CHECKING:
    import torch

Precision = Literal["float32", "bf16", "fp16"]


def check_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", name):
        raise UsageError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    return name


def choose_device(name: str = "auto") -> "torch.device":
    """The named device, or for "auto" the fastest one present."""
    check_device_name(name)
    import torch

    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and not gpus:
        cause = (
            "no CUDA GPU was found" if torch.version.cuda else "this torch was built without CUDA"
        )
        raise TfmError(f"Cannot use --device {name}: {cause}. Use --device cpu or auto.")
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise TfmError(f"There is no {name}. Use one from cuda:0 to cuda:{gpus - 1}.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise TfmError("Cannot use --device mps: it needs a Mac's GPU. Use --device cpu or auto.")
    return device


def choose_precision(device: "torch.device") -> Precision:
    """What to multiply in while training. The weights themselves are always float32."""
    import torch

    if device.type == "cuda":
        # Cards before Ampere only emulate bf16.
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    if device.type == "cpu" and _cpu_multiplies_bf16():
        return "bf16"
    return "float32"


def torch_dtype(precision: Precision) -> "torch.dtype":
    import torch

    return {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def free_memory(device: "torch.device") -> int:
    """The bytes that can still be allocated on the device."""
    if device.type == "cuda":
        import torch

        return torch.cuda.mem_get_info(device)[0]
    return free_host_memory()


def free_host_memory() -> int:
    """Free main memory, or what is left under `ulimit -v` or a container's limit."""
    import psutil

    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no such files, or a limit of "max"
        allowed = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, max(0, allowed - psutil.Process().memory_info().rss))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            free = min(free, max(0, limit - process.memory_info().vms))
    return free


def _cpu_multiplies_bf16() -> bool:
    """Without instructions for it, bf16 is several times slower than float32."""
    import torch

    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return bool(native()) and torch.backends.cpu.get_cpu_capability() == "AVX512"
