"""Decides when new tokens may go through `compiled/step.py`, in place of `Stack.forward`."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tfm.model.attention import MultiHeadAttention
from tfm.model.cache import KVCache
from tfm.model.config import ModelConfig
from tfm.model.dropout import Dropout
from tfm.model.embeddings import LMHead
from tfm.model.kernels.checking import (
    has_kernel,
    install,
    is_plain,
    remembered_checks,
    require,
    set_aside,
    trial,
)
from tfm.model.kernels.formats import INT8
from tfm.model.kernels.matmul import unembed
from tfm.model.kernels.packed import PackedLinear, beats_torch, compiled_product, describe
from tfm.model.layers import Block, BlockInputs, FeedForward
from tfm.model.norms import LayerNorm, RMSNorm
from tfm.model.positions import RoPE
from tfm.model.transformer import Stack, Transformer
from tfm.tokenizer.common.notices import Notify

# The settings that the step follows, or that act outside the blocks. Any other setting must have
# its default, so a setting that is added later sends a model to the readable code.
KNOWN_SETTINGS = {
    *("vocab_size", "context", "width", "layers", "heads", "kv_heads", "head_width", "ff_width"),
    *("activation", "gated", "norm", "norm_eps", "parallel_blocks", "qk_norm", "qkv_bias", "bias"),
    *("positions", "rotary_base", "rotary_scaling", "rotary_share", "dropout"),
    *("tie_embeddings", "embedding_scale", "embedding_norm", "output_scale"),
}
KNOWN_POSITIONS = ("rotary", "learned", "sinusoidal", "none")
KNOWN_NORMS = ("rms", "layer")
# These must have passed their own checks, which try inputs that one real step would not meet.
CHECKED = {
    MultiHeadAttention: "attend_heads",
    FeedForward: "forward",
    RMSNorm: "forward",
    LayerNorm: "forward",
}
OTHER_MODULES = (Stack, nn.ModuleList, Block, RoPE, Dropout, nn.Identity, nn.Linear, PackedLinear)
# Loading the compiled code takes half a second, and it saves about a millisecond a layer and token.
WORTHWHILE_LAYER_STEPS = 384
MOST_PROMPT_KEYS = 1024  # beyond, attention is much of the work, and torch's uses caches better
TRIAL_TOKENS = 4
NO_ANGLES = np.empty((1, 0), np.float32)


def is_worth_compiling(config: ModelConfig, new_tokens: int, is_loaded: bool = False) -> bool:
    writes = config.architecture == "decoder" and config.output_head == "language"
    return writes and new_tokens * config.layers >= (1 if is_loaded else WORTHWHILE_LAYER_STEPS)


def add_decode_step(network: Transformer, notify: Notify) -> None:
    """Put the step in, if it knows every part of the decoder and gives the same result."""
    if not _knows(network):
        return
    from tfm.model.kernels.compiled.launch import announcing

    with trial(gradients=False), announcing(notify):
        step = DecodeStep(network)
        checks, key = remembered_checks(), (network.config, step.formats)
        checks[key] = checks.get(key) or _agrees(step, network)
        require(checks[key])
        if has_kernel(network.head, "unembed"):
            compiled_product(torch.zeros(network.config.width), tuple(step.decoder.matrices[0, 0]))
            install(network.head, "unembed", _unembed_compiled)
        install(network.decoder, "forward", step)
        return
    notify(set_aside("decode step", "`Block` in model/layers.py and the modules in it"))


class DecodeStep:
    """Holds the addresses of a decoder's weights, so it is valid only while they stay in place."""

    def __init__(self, network: Transformer) -> None:
        from tfm.model.kernels.compiled import launch, step

        config = self.config = network.config
        layout = step.Layout(
            *(config.width, config.heads, config.kv_heads, config.head_width, config.ff_width),
            step.ACTIVATIONS.index(config.activation),
            *(config.gated, config.parallel_blocks, float(config.norm_eps)),
        )
        matrices, norms = [], []
        for block in network.decoder.blocks:
            parts = {name.rpartition(".")[2]: part for name, part in block.named_modules()}
            matrices.append([_matrix(parts.get(name)) for name in step.MATRICES])
            norms.append([_norm(parts[name]) for name in step.NORMS])
        self.decoder = step.Decoder(layout, matrices, norms, _norm(network.decoder.norm))
        self.formats = frozenset(matrix[0] for block in matrices for matrix in block if matrix[1])
        self.weights = [weight.data for weight in network.decoder.parameters()]  # kept alive
        self.threads = launch.threads

    def __call__(self, stack: Stack, residual: Tensor, inputs: BlockInputs) -> Tensor:
        """It works in numpy, whose calls cost less than torch's when the caches are cold."""
        cache, (texts, tokens, width) = inputs.cache, residual.shape
        padding = None if cache is None else self._padding(texts, inputs)
        if cache is None or padding is None:
            return Stack.forward(stack, residual, inputs)

        position, layers = cache.length, cache.self_attention
        if position:
            buffers = [layer.reserve(tokens) for layer in layers]
        else:  # numpy gives a large block huge pages, which are quicker to fill
            shape = (len(layers), 2, texts, self.config.kv_heads, tokens, self.config.head_width)
            room = torch.from_numpy(np.empty(shape, np.float32))
            buffers = [list(layer.extend(*own)) for layer, own in zip(layers, room, strict=True)]
        caches = np.array([(k.data_ptr(), v.data_ptr(), k.size(2)) for k, v in buffers], np.int64)
        cos, sin = map(_as_rows, inputs.angles) if inputs.angles else (NO_ANGLES, NO_ANGLES)
        rows = residual.numpy(force=True).copy().reshape(-1, width)
        last = min(inputs.last or tokens, tokens)
        with self.threads() as threads:
            self.decoder.run(rows, caches, padding, position, last, cos, sin, threads)
        return torch.from_numpy(rows[: texts * last].reshape(texts, last, width))

    def _padding(self, texts: int, inputs: BlockInputs) -> np.ndarray | None:
        """How many tokens of padding each text starts with. None if the modules should run."""
        mask = inputs.mask
        if inputs.hook or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return None
        if not mask.causal or mask.documents is not None or mask.bias is not None:
            return None
        if mask.queries > 1 and mask.keys > MOST_PROMPT_KEYS:
            return None
        if min(self.formats) < INT8 and not beats_torch(texts * mask.queries):
            return None
        if mask.attention_mask is None:
            return np.zeros(texts, np.int64)
        is_token = mask.attention_mask.expand(texts, mask.keys).numpy()
        only_on_the_left = (is_token[:, 1:] >= is_token[:, :-1]).all()
        return (~is_token).sum(axis=1, dtype=np.int64) if only_on_the_left else None


def _knows(network: Transformer) -> bool:
    config = network.config
    unknown = [field for field in dataclasses.fields(config) if field.name not in KNOWN_SETTINGS]
    if any(getattr(config, field.name) != field.default for field in unknown):
        return False
    checked = CHECKED | ({RoPE: "forward"} if config.positions == "rotary" else {})

    def is_known(module: nn.Module) -> bool:
        kind = type(module)
        known = has_kernel(module, checked[kind]) if kind in checked else kind in OTHER_MODULES
        return known and is_plain(module, kind)

    weights = network.decoder.parameters()
    return (
        config.positions in KNOWN_POSITIONS
        and config.norm in KNOWN_NORMS
        and all(map(is_known, network.decoder.modules()))
        and all(w.is_cpu and w.dtype == torch.float32 and w.is_contiguous() for w in weights)
    )


def _agrees(step: DecodeStep, network: Transformer) -> bool:
    """Both ways, with the model's own weights: two short prompts, one padded, then a new token."""
    config, results = network.config, []
    ids = torch.randint(config.vocab_size, (2, min(TRIAL_TOKENS, config.context)))
    is_token = torch.arange(ids.size(1)) >= torch.tensor([[0], [ids.size(1) // 2]])
    for run in (step, Stack.forward):
        cache, hidden = KVCache(config.layers), []
        for part in filter(Tensor.numel, (ids[:, :-1], ids[:, -1:])):
            mask = is_token[:, : cache.length + part.size(1)]
            hidden.append(run(network.decoder, *network.embed("decoder", part, mask, cache=cache)))
        results.append([*hidden, *cache.self_attention[-1].read()])
    # Integer products round their inputs, which magnifies the last bits' differences.
    tolerance = 0.02 if max(step.formats) >= INT8 else 0.001
    return all(
        ((found - expected).abs() <= tolerance * (expected.abs() + expected.abs().median())).all()
        for found, expected in zip(*results, strict=True)
    )


def _as_rows(angles: Tensor) -> np.ndarray:
    return np.ascontiguousarray(angles.numpy()).reshape(-1, angles.size(-1))


def _matrix(linear: Any) -> tuple[int, ...]:
    return (0,) * 5 if linear is None else describe(linear, linear.bias)


def _norm(norm: nn.Module) -> list[int]:
    weights = dict(norm.named_parameters())
    return [weights[name].data_ptr() if name in weights else 0 for name in ("weight", "bias")]


def _unembed_compiled(head: LMHead, x: Tensor, table: Any) -> Tensor:
    """Once the compiled code is loaded, it is the faster way to compute the logits too."""
    weight = table._parameters.get("weight")
    is_readable = weight is not None and weight.is_contiguous() and weight.dtype == torch.float32
    if is_readable and not torch.is_grad_enabled() and beats_torch(x.shape[:-1].numel()):
        return compiled_product(x, describe(table))
    return unembed(head, x, table)
