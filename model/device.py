"""What the machine offers: a device, a precision, memory and cores.

Importing this module does not import torch.
"""

import contextlib
import ctypes
import os
import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from tfm.tokenizer.common.errors import TfmError, UsageError

if TYPE_CHECKING:
    import torch

Precision = Literal["float32", "bf16", "fp16"]

_ROOT = Path("/")  # Linux describes the machine in /sys and /proc; tests lay out machines elsewhere


def check_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", name):
        raise UsageError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    return name


def choose_device(name: str = "auto") -> "torch.device":
    """The named device. "auto" is a CUDA GPU that torch can use, and otherwise the CPU.

    A Mac's GPU (MPS) is used only when it is named. torch's attention there has given wrong
    numbers without an error in several releases, and a small model leaves a GPU waiting between
    operations.
    """
    check_device_name(name)
    import torch

    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        usable = [index for index in range(gpus) if not _is_too_old(index)]
        if not usable:
            return torch.device("cpu")
        name = "cuda" if len(usable) == gpus else f"cuda:{usable[0]}"
    device = torch.device(name)
    if device.type == "cuda" and not gpus:
        cause = (
            "no CUDA GPU was found" if torch.version.cuda else "this torch was built without CUDA"
        )
        raise TfmError(f"Cannot use --device {name}: {cause}. Use --device cpu or auto.")
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise TfmError(f"There is no {name}. Use one from cuda:0 to cuda:{gpus - 1}.")
    if device.type == "cuda" and _is_too_old(device.index or 0):
        raise TfmError(
            f"Cannot use --device {name}: the {torch.cuda.get_device_name(device)} is older than "
            f"any GPU that torch {torch.__version__} was built for. Use --device cpu, or install "
            "a torch that was built with an older CUDA."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise TfmError("Cannot use --device mps: it needs a Mac's GPU. Use --device cpu or auto.")
    return device


def _is_too_old(gpu: int) -> bool:
    """torch lists a GPU even if it has no code that runs there, and fails on the first tensor."""
    import torch

    # A name such as "sm_75" stands for compute capability 7.5. AMD's GPUs have other names.
    built_for = re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not built_for:
        return False
    major, minor = torch.cuda.get_device_capability(gpu)
    return 10 * major + minor < min(map(int, built_for))


@contextlib.contextmanager
def training_state(device: "torch.device") -> Iterator[None]:
    """Allow TF32 on a GPU. Afterwards, restore the caller's matmul precision and generators."""
    import torch

    gpus = range(torch.get_device_module(device).device_count()) if device.type != "cpu" else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus, device_type=device.type))
        if device.type == "cuda":
            stack.enter_context(_tf32())
        yield


@contextlib.contextmanager
def _tf32() -> Iterator[None]:
    """torch has an older and a newer way to set this, and a program may have used either."""
    import torch

    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined,unused-ignore]
    newer, older = [backend.fp32_precision for backend in backends], "highest"
    with contextlib.suppress(RuntimeError):  # it cannot be read once the newer way was used
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")  # torch.compile in 2.9 and 2.10 reads only this
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(backends, newer, strict=True):
            backend.fp32_precision = precision


def choose_precision(device: "torch.device") -> Precision:
    """The mixed precision to train in. The weights themselves are always float32."""
    import torch

    if device.type == "cuda":
        # Cards before Ampere only emulate bf16.
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    if device.type == "cpu" and _cpu_has_bf16():
        return "bf16"
    return "float32"


def torch_dtype(precision: Precision) -> "torch.dtype":
    import torch

    return {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def _cpu_has_bf16() -> bool:
    """Without instructions for it, bf16 is several times slower than float32."""
    import torch

    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return bool(native()) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def free_memory(device: "torch.device") -> int:
    """The bytes that can still be allocated on the device."""
    import torch

    if device.type == "cuda":
        # The driver counts torch's cache as used, but torch hands those blocks out again.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":  # the GPU shares main memory, but Metal lets it have only a part
        allowed = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return max(0, min(allowed, free_host_memory()))
    return free_host_memory()


def free_host_memory() -> int:
    """Free main memory, or what is left under `ulimit -v` or a container's limit."""
    import psutil

    memory, process = psutil.virtual_memory(), psutil.Process()
    own = process.memory_info()
    limits = [memory.available]
    if sys.platform == "darwin":
        # psutil counts only free and inactive pages. macOS also compresses other programs' active
        # pages to make room, and its own measure of memory pressure counts them as available.
        limits[0] += max(0, memory.active - own.rss)
    for group in _control_groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit) - own.rss)
    if hasattr(psutil, "RLIMIT_AS"):
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - own.vms)
    return max(0, min(limits))


def usable_cores() -> int:
    """How many threads to compute with, unless the user gives a number.

    OMP_NUM_THREADS decides if it is set. Otherwise this is the number of physical performance
    cores that the process may run on, within its container's CPU quota. The threads of a matrix
    product wait for the slowest, so one on an efficiency core or a shared core holds all back.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    if sys.platform == "darwin":
        return _mac_cores()
    cpus = _windows_cpus() if sys.platform == "win32" else _linux_cpus()
    cores = {cpu.core for cpu in cpus if not cpu.is_efficiency} or {cpu.core for cpu in cpus}
    return max(1, min([len(cores), *_cpu_quotas()]))


class _Cpu(NamedTuple):
    """A logical CPU that this process may run on. Hyperthreads share their `core`."""

    core: object
    is_efficiency: bool


def _linux_cpus() -> list[_Cpu]:
    import psutil

    devices = _ROOT / "sys/devices"
    folders = {n: devices / f"system/cpu/cpu{n}" for n in psutil.Process().cpu_affinity()}
    # Intel's efficiency cores are listed by number, as in "8-11,14".
    atoms = [span.split("-") for span in _read(devices / "cpu_atom/cpus").split(",") if span]
    # ARM's have a lower capacity: often under half, while performance cores differ by a tenth.
    capacity = {n: int(_read(folder / "cpu_capacity") or 0) for n, folder in folders.items()}
    return [
        _Cpu(
            core=_read(folder / "topology/thread_siblings_list") or n,
            is_efficiency=capacity[n] < 0.7 * max(capacity.values())
            or any(int(span[0]) <= n <= int(span[-1]) for span in atoms),
        )
        for n, folder in folders.items()
    ]


def _windows_cpus() -> list[_Cpu]:
    import psutil

    # Of each SYSTEM_CPU_SET_INFORMATION: Group, LogicalProcessorIndex, CoreIndex, EfficiencyClass.
    records = list(struct.iter_unpack("<12xHBB2xB13x", _windows_cpu_sets()))
    allowed = psutil.Process().cpu_affinity()
    classes = {efficiency for *_, efficiency in records}  # the higher, the faster
    return [
        _Cpu((group, core), is_efficiency=efficiency < max(classes))
        for group, number, core, efficiency in records
        if number in allowed
    ] or [_Cpu(number, is_efficiency=False) for number in allowed]


def _windows_cpu_sets() -> bytes:
    query = ctypes.windll.kernel32.GetSystemCpuSetInformation  # type: ignore[attr-defined,unused-ignore]
    size = ctypes.c_ulong()
    query(None, 0, ctypes.byref(size), None, 0)  # this call only asks for the size
    records = ctypes.create_string_buffer(size.value)
    return records.raw if query(records, size, ctypes.byref(size), None, 0) else b""


def _mac_cores() -> int:
    """macOS has no affinity or quota. Level 0 is the fastest kind of core; older Macs lack it."""
    names = ["hw.perflevel0.physicalcpu", "hw.physicalcpu"]
    answer = subprocess.run(["/usr/sbin/sysctl", "-n", *names], capture_output=True, text=True)
    return int(next(iter(answer.stdout.split()), os.cpu_count() or 1))


def _cpu_quotas() -> Iterator[int]:
    """In whole cores, rounded down: Linux pauses every thread once the quota is used up."""
    for group in _control_groups("cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():  # no limit is written "max" or -1
            yield int(quota) // int(period)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, all of whose limits apply."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            group = Path(name.lstrip("/"))
            yield from (_ROOT / "sys/fs/cgroup" / controllers / g for g in (group, *group.parents))


def _read(path: Path) -> str:
    """A file of /sys or /proc, or "" on a system that lacks it."""
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8").strip()
    return ""
