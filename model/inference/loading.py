"""Open a model to generate or evaluate with, in as little memory as suits the job."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tfm.model.config import ModelConfig
from tfm.model.device import choose_device
from tfm.model.storage.loading import load_model
from tfm.tokenizer.common.notices import Notify, ignore

if TYPE_CHECKING:
    from torch import Tensor

    from tfm.model.storage.run import Model
    from tfm.model.transformer import Transformer


def load_for_inference(
    name: str | Path,
    device: str,
    quantize: str | None = None,
    notify: Notify = ignore,
    *,
    kernels: bool = True,
    new_tokens: int = 0,
) -> "Model":
    """In int8 or int4 if asked. Otherwise in float32, or in 16 bits for writing `new_tokens`."""
    rounded_bits = int(quantize.removeprefix("int")) if quantize else None

    def bytes_each(bits: int) -> float:
        return (bits + 1) / 8 if kernels and bits < 32 else 4  # a bit more, for scales and norms

    def build(config: ModelConfig, weights: Iterator[tuple[str, "Tensor"]]) -> "Transformer":
        # These import torch, so they wait until the name has been found to be a model's.
        from tfm.model.kernels.packing import build_packed, is_worth_packing
        from tfm.model.kernels.switch import kernels_enabled, no_kernels
        from tfm.model.storage.checks import check_memory
        from tfm.model.storage.weights import build_in_float32

        first = next(weights)
        weights, stored_bits = _with_first([first], weights), 8 * first[1].element_size()
        del first
        decodes = kernels and kernels_enabled() and new_tokens > 0
        decodes = decodes and choose_device(device).type == "cpu"
        bits = stored_bits if decodes and is_worth_packing(config, new_tokens) else 32
        bits = rounded_bits or bits
        check_memory(config, name, bytes_each(bits))
        if bits == 32:
            return build_in_float32(config, weights)
        with contextlib.nullcontext() if kernels else no_kernels():
            return build_packed(config, weights, bits, notify)

    fewest_bits = rounded_bits or (16 if new_tokens else 32)
    return load_model(name, device, notify, build, bytes_each(fewest_bits))


def _with_first(
    first: list[tuple[str, "Tensor"]], rest: Iterator[tuple[str, "Tensor"]]
) -> Iterator[tuple[str, "Tensor"]]:
    """Unlike itertools.chain, this lets go of the first weight, which is the largest."""
    yield first.pop()
    yield from rest
