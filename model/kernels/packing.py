"""A whole model with its matrices packed, for inference on a CPU. It cannot be trained or saved."""

import ctypes
import dataclasses
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tfm.model.kernels.checking import is_plain, readable_copy
from tfm.model.kernels.decode_step import is_worth_compiling
from tfm.model.kernels.formats import BF16, FLOAT16, FLOAT32, INT4, INT8
from tfm.model.kernels.packed import PackedEmbedding, PackedLinear
from tfm.model.kernels.switch import kernels_enabled, with_kernels
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore

LARGE = 400_000_000  # weights; from here, even a short answer is not worth twice the memory


def pack(model: Model, *, consume: bool = False, notify: Notify = ignore) -> Model:
    """The model with each matrix in 16 bits, if that loses nothing. Results stay the same.

    With `consume`, the given model is changed, and each old matrix is freed once it is packed.
    """
    return _packed(model, lambda name, weight: _lossless_format(weight), consume, notify)


def quantize(
    model: Model, notify: Notify = ignore, *, consume: bool = False, bits: int = 8
) -> Model:
    """The model with its matrices rounded to 8 or 4 bits. See `pack` for `consume`."""
    if bits not in (4, 8):
        raise UsageError(f"Weights can be rounded to 8 or 4 bits, not {bits}.")

    def format_of(name: str, weight: Tensor) -> int:
        # An error in the token table goes straight into the logits, so it keeps 8 bits.
        return INT4 if bits == 4 and not name.endswith(".tokens") else INT8

    return _packed(model, format_of, consume, notify)


def for_generation(model: Model, new_tokens: int, notify: Notify = ignore) -> Model:
    """Ready a model that was loaded in its stored number type: pack it, or make it float32."""
    weights = list(model.network.parameters())
    narrow = any(weight.dtype != torch.float32 for weight in weights)
    worthwhile = (
        is_worth_compiling(model.config, new_tokens) or sum(w.numel() for w in weights) >= LARGE
    )
    if narrow and worthwhile and kernels_enabled() and model.network.device.type == "cpu":
        return pack(model, consume=True, notify=notify)
    model.network.float()
    return model


@torch.no_grad()
def _packed(
    model: Model, format_of: Callable[[str, Tensor], int], consume: bool, notify: Notify
) -> Model:
    from tfm.model.kernels.compiled.launch import announcing

    network = model.network if consume else readable_copy(model.network)
    with announcing(notify):
        for count, name in enumerate([name for name, _ in network.named_modules()]):
            module = network.get_submodule(name)
            is_table = name == "embedding.tokens" and is_plain(module, nn.Embedding)
            if is_table or is_plain(module, nn.Linear):
                format = format_of(name, module.weight)
                if format != FLOAT32:
                    packed = (
                        PackedEmbedding(module.weight, format)
                        if is_table
                        else PackedLinear(module, format)
                    )
                    if kernels_enabled():
                        network.set_submodule(name, packed)
                    else:  # the same rounded weights, in the readable module
                        module.weight = nn.Parameter(packed.weight.contiguous())
            if consume and count % 32 == 0:
                _return_freed_memory()
        for module in network.modules():
            for name, weight in module.named_parameters(recurse=False):
                module._parameters[name] = nn.Parameter(weight.float().cpu(), requires_grad=False)
        # One product now, so that any compiling is announced.
        for module in [m for m in network.modules() if isinstance(m, PackedLinear)][:1]:
            module(torch.zeros(module.in_features))
    _return_freed_memory()
    return dataclasses.replace(model, network=with_kernels(network))


def _lossless_format(weight: Tensor) -> int:
    from tfm.model.kernels.compiled.launch import reads_float16

    def fits(dtype: torch.dtype) -> bool:
        return weight.dtype == dtype or all(
            torch.equal(rows.to(dtype).to(rows.dtype), rows) for rows in weight.split(256)
        )

    if fits(torch.bfloat16):
        return BF16
    return FLOAT16 if reads_float16() and fits(torch.float16) else FLOAT32


def _return_freed_memory() -> None:
    """glibc would keep the old matrices' memory, in holes that the new ones do not fit."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
