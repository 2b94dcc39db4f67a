"""A whole model with its matrices packed, for inference on a CPU. It cannot be trained or saved."""

import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tfm.model.config import ModelConfig
from tfm.model.embeddings import EmbeddingTable
from tfm.model.kernels.checking import is_plain
from tfm.model.kernels.decode_step import is_worth_compiling
from tfm.model.kernels.formats import BF16, FLOAT16, FLOAT32, INT4, INT8
from tfm.model.kernels.packed import PackedEmbedding, PackedLinear
from tfm.model.kernels.switch import kernels_enabled
from tfm.model.shapes import count_parameters
from tfm.model.storage.weights import empty_network
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import Notify, ignore

LARGE = 400_000_000  # weights; from here, halving the memory matters even for a short answer


def is_worth_packing(config: ModelConfig, new_tokens: int) -> bool:
    """Whether to keep 16-bit weights in 16 bits, which takes compiled code to multiply by."""
    return is_worth_compiling(config, new_tokens) or count_parameters(config) >= LARGE


@torch.no_grad()
def build_packed(
    config: ModelConfig, weights: Iterator[tuple[str, Tensor]], bits: int, notify: Notify = ignore
) -> Transformer:
    """A network with its matrices in 16, 8 or 4 bits, and all else in float32.

    Each weight is packed as it is read, so the float32 network is never in memory. With 16 bits,
    a matrix is packed only if that changes no value.
    """
    from tfm.model.kernels.compiled.launch import announcing

    network = empty_network(config)
    with announcing(notify):
        for count, (name, weight) in enumerate(weights):
            path, _, kind = name.rpartition(".")
            module: Any = network.get_submodule(path)
            is_table = path == "embedding.tokens" and is_plain(module, EmbeddingTable)
            is_matrix = kind == "weight" and (is_table or is_plain(module, nn.Linear))
            if is_matrix and (format := _format(path, weight, bits)) != FLOAT32:
                packed = (
                    PackedEmbedding(weight, format)
                    if is_table
                    else PackedLinear(weight, format, module.bias)
                )
                if kernels_enabled():
                    network.set_submodule(path, packed)
                else:  # the same rounded weights, in the readable module
                    module.weight = nn.Parameter(packed.weight.contiguous(), requires_grad=False)
            else:
                setattr(module, kind, nn.Parameter(weight.float().cpu(), requires_grad=False))
            if count % 32 == 0:
                _return_freed_memory()
        # One product now, so that any compiling is announced.
        if first := next((m for m in network.modules() if isinstance(m, PackedLinear)), None):
            first(torch.zeros(first.in_features))
    _return_freed_memory()
    return network.eval()


def _format(path: str, weight: Tensor, bits: int) -> int:
    from tfm.model.kernels.compiled.launch import reads_float16

    def fits(dtype: torch.dtype) -> bool:
        parts = weight.split(256)
        return weight.dtype == dtype or all(torch.equal(x.to(dtype).to(x.dtype), x) for x in parts)

    if bits < 16:  # An error in the token table goes straight into the logits, so it keeps 8 bits.
        return INT4 if bits == 4 and not path.endswith(".tokens") else INT8
    if fits(torch.bfloat16):
        return BF16
    return FLOAT16 if reads_float16() and fits(torch.float16) else FLOAT32


def _return_freed_memory() -> None:
    """glibc would keep the old matrices' memory, in holes that the new ones do not fit."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
