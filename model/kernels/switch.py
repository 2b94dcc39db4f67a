"""Puts kernels into a network, each in place of the method that it equals."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tfm.model.embeddings import Embedding
from tfm.model.kernels.attention import ATTENTION
from tfm.model.kernels.checking import (
    Kernel,
    install,
    is_plain,
    readable_copy,
    remembered_checks,
    set_aside,
)
from tfm.model.kernels.decode_step import add_decode_step, is_worth_compiling
from tfm.model.kernels.feed_forward import FEED_FORWARD, FEED_FORWARD_IN_PLACE
from tfm.model.kernels.matmul import LINEAR, UNEMBED, computing_dtype
from tfm.model.kernels.norms import LAYER_NORM, RMS_NORM
from tfm.model.kernels.packed import PackedLinear
from tfm.model.kernels.rope import ROPE
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.common.replaceable import replaced

# The replaceable functions that no kernel computes
OUTSIDE_THE_NETWORK = {
    *("count_pairs", "merge_pair", "adamw_step"),
    *("apply_temperature", "keep_top_k", "keep_top_p"),
}

_enabled = contextvars.ContextVar("kernels", default=True)


@contextlib.contextmanager
def no_kernels() -> Iterator[None]:
    """Run the readable code alone, as `--no-kernels` does."""
    before = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(before)


def kernels_enabled() -> bool:
    """False under `--no-kernels`, and while `--with` replaces a part of the network."""
    return _enabled.get() and replaced().keys() <= OUTSIDE_THE_NETWORK


def with_kernels(network: Transformer, notify: Notify = ignore, new_tokens: int = 0) -> Transformer:
    """A copy for inference that shares the network's weights. `notify` hears what was set aside.

    `new_tokens` is the most that a text will be decoded for. It decides whether the compiled decode
    step is worth loading.
    """
    network = readable_copy(network).eval()
    if kernels_enabled():
        on_cpu = [FEED_FORWARD_IN_PLACE, LINEAR, UNEMBED] if network.device.type == "cpu" else []
        _install(network, [ATTENTION, ROPE, RMS_NORM, LAYER_NORM, *on_cpu], notify)
        # Packed weights have loaded the compiled code already, so one token repays the step.
        is_packed = any(isinstance(module, PackedLinear) for module in network.modules())
        if on_cpu and is_worth_compiling(network.config, new_tokens, is_packed):
            add_decode_step(network, notify)
    return network


def add_training_kernels(
    network: Transformer, device: torch.device, dtype: torch.dtype, compiled: bool, notify: Notify
) -> None:
    """Change the network itself. Its weights and their names stay as they are."""
    if not kernels_enabled():
        return
    kernels = [ATTENTION, ROPE, RMS_NORM, LAYER_NORM]
    if device.type == "cpu":
        kernels += [FEED_FORWARD] if dtype == torch.float32 else [FEED_FORWARD, LINEAR]
    if compiled:
        from tfm.model.kernels import attention_layer, row_passes
        from tfm.model.kernels.compiled.launch import announcing

        # Of two kernels for one method, the first that covers a module is tried on it.
        first = [row_passes.RMS_NORM, row_passes.FEED_FORWARD]
        with announcing(notify):
            _install(network.train(), [*first, *kernels, attention_layer.ATTENTION_LAYER], notify)
    else:
        _install(network.train(), kernels, notify)
    # Other layouts keep a float32 residual stream: pretrained models have a few huge values in it.
    if device.type == "cpu" and dtype == torch.bfloat16 and network.config.activation == "relu2":
        install(network.embedding, "forward", _narrow_residual)


def _install(network: Transformer, kernels: Sequence[Kernel], notify: Notify) -> None:
    config, modules, checks = network.config, list(network.modules()), remembered_checks()
    tried: set[tuple[nn.Module, str]] = set()
    for kernel in kernels:
        differs = False
        for module in modules:
            is_owner = type(module) is kernel.owner and kernel.method not in vars(module)
            if is_owner and (module, kernel.method) not in tried and kernel.covers(module, config):
                tried.add((module, kernel.method))
                key = (kernel, config, _settings(module))  # modules set up alike are checked once
                if key not in checks:
                    checks[key] = kernel.agrees(module, config)
                if checks[key]:
                    install(module, kernel.method, kernel.run)
                else:
                    differs = True
        if differs:
            notify(set_aside(kernel.name, kernel.equals))


def _settings(module: nn.Module) -> str:
    """All that can tell two modules of a class apart, other than their weights' values."""
    if type(module) is nn.Linear:
        return str([module.training, module.bias is None])
    attributes = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    parts = [(type(part), is_plain(part, type(part))) for part in module.children()]
    return str([attributes, parts, [weight.shape for weight in module.parameters(recurse=False)]])


def _narrow_residual(module: Embedding, *arguments: Any, **options: Any) -> Tensor:
    """The readable embedding in 16 bits, which halves the bytes that every later step moves."""
    residual = Embedding.forward(module, *arguments, **options)
    return residual.to(computing_dtype(residual))
