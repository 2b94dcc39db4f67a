"""One text, one token at a time: `Block.forward` again, for a single vector.

At this size a torch call costs more than its arithmetic. So the small steps are done in numpy,
whose calls are several times cheaper, and whatever can be prepared is prepared once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.config import ModelConfig
from tfm.model.inference.decoding import Decoding
from tfm.model.inference.packing import PackedLinear
from tfm.model.inference.products import row_product
from tfm.model.layers import ACTIVATIONS
from tfm.model.positions import rotary_frequencies
from tfm.model.probe import untapped

Vector = np.ndarray
Function = Callable[[Vector], Vector]
Scratch = dict[Any, Tensor]


class SoloDecoding:
    """Takes over from a `Decoding` of one text, once that has read the prompt."""

    def __init__(self, decoding: Decoding) -> None:
        self.network, self.config = decoding.network, decoding.network.config
        self.window = decoding.windows[0]
        self._logits = decoding.logits()
        self._prefilled: Decoding | None = decoding
        self._blocks: list[SoloBlock] = []

    def logits(self) -> Tensor:
        return self._logits

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        if not self._blocks:  # not before, so that the first token does not wait for it
            self._build()
        if len(self.window) >= self.config.context:  # the same sliding window as `Decoding`'s
            self.window = self.window[len(self.window) - self.config.context // 2 :]
            self._prefilled = Decoding(self.network, [self.window]) if self.window else None
        self._prepare_cache()
        position = len(self.window)
        self.window.append(tokens[0])
        x = self.network.embedding(torch.tensor(tokens), torch.tensor([position]), untapped)
        self._logits = torch.from_numpy(self._run(x[0].numpy(), position))[None]

    def _run(self, x: Vector, position: int) -> Vector:
        rotation = self._rotation(position) if self.config.positions == "rotary" else None
        slots = self._cache.numpy()[:, :, 0, :, position]  # (layers, 2, kv_heads, head_width)
        seen = self._cache[..., : position + 1, :].flatten(0, 1).unbind()  # keys, values, keys, …
        with np.errstate(all="ignore"):  # SiLU's exp may overflow, to the right result
            for layer, block in enumerate(self._blocks):
                x = block(x, rotation, slots[layer], seen[2 * layer], seen[2 * layer + 1])
        return self._head(self._norm(x))

    def _build(self) -> None:
        config, scratch = self.config, Scratch()
        self._blocks = [SoloBlock(block, config, scratch) for block in self.network.decoder.blocks]
        self._norm = _norm(self.network.decoder.norm)
        self._head = _linear([self.network.head.scores], scratch)
        self._frequencies = rotary_frequencies(config).numpy()
        self._cache = torch.empty(config.layers, 2, 1, config.kv_heads, 0, config.head_width)

    def _prepare_cache(self) -> None:
        """Make room for one more token, and take over the keys and values of a prefill."""
        old, length = self._cache, len(self.window)
        if length >= old.size(-2):
            room = min(2 * length + 128, self.config.context)
            self._cache = old.new_empty(*old.shape[:-2], room, old.size(-1))
            self._cache[..., : old.size(-2), :] = old
        if self._prefilled is not None:
            for layer, cache in enumerate(self._prefilled.cache.own):
                self._cache[layer, ..., :length, :] = torch.stack(cache.read())
            self._prefilled = None

    def _rotation(self, position: int) -> np.ndarray:
        """`Rotation` as a matrix, which turns all the heads in one call."""
        angles = np.float32(position) * self._frequencies
        first, second = np.arange(self.config.head_width).reshape(2, -1)
        matrix = np.zeros((self.config.head_width,) * 2, dtype=np.float32)
        matrix[first, first] = matrix[second, second] = np.cos(angles)
        matrix[first, second], matrix[second, first] = np.sin(angles), -np.sin(angles)
        return matrix


class SoloBlock:
    def __init__(self, block: Any, config: ModelConfig, scratch: Scratch) -> None:
        attention, feed_forward = block.attention, block.feed_forward
        self.config = config
        self.attention_norm = _norm(block.attention_norm)
        self.project = _linear([attention.query, attention.key, attention.value], scratch)
        self.query_norm, self.key_norm = attention.query_norm, attention.key_norm
        self.output = _linear([attention.output], scratch)
        self.feed_forward_norm = _norm(block.feed_forward_norm)
        ups = [feed_forward.gate, feed_forward.up] if config.gated else [feed_forward.up]
        self.up, self.down = _linear(ups, scratch), _linear([feed_forward.down], scratch)
        self.activation = _activation(config)
        # The query heads that share a key head are passed off as several queries of one head.
        shape = (config.heads + config.kv_heads, config.head_width)
        turned = scratch.setdefault("queries and keys", torch.empty(shape))
        self.queries = turned[: config.heads].view(1, config.kv_heads, -1, config.head_width)
        self.turned, self.new_keys = turned.numpy(), turned[config.heads :].numpy()

    def __call__(
        self, x: Vector, rotation: np.ndarray | None, slot: np.ndarray, keys: Tensor, values: Tensor
    ) -> Vector:
        if self.config.norm_position == "pre":
            x += self.attend(self.attention_norm(x), rotation, slot, keys, values)
            x += self.feed_forward(self.feed_forward_norm(x))
            return x
        x = self.attention_norm(x + self.attend(x, rotation, slot, keys, values))
        return self.feed_forward_norm(x + self.feed_forward(x))

    def attend(
        self, x: Vector, rotation: np.ndarray | None, slot: np.ndarray, keys: Tensor, values: Tensor
    ) -> Vector:
        """`slot` is this token's place in `keys` and `values`."""
        config, turned = self.config, self.turned
        heads = self.project(x).reshape(-1, config.head_width)  # queries, then keys, then values
        unturned = heads[: len(turned)]
        if config.qk_norm:
            unturned = self._normalise_heads(unturned)
        if rotation is None:
            turned[:] = unturned
        else:
            unturned.dot(rotation, out=turned)
        slot[0] = self.new_keys
        slot[1] = heads[len(turned) :]
        mixed = F.scaled_dot_product_attention(self.queries, keys, values)
        return self.output(mixed.numpy().ravel())

    def feed_forward(self, x: Vector) -> Vector:
        inner = self.up(x)
        if not self.config.gated:
            return self.down(self.activation(inner))
        width = self.config.ff_width
        return self.down(self.activation(inner[:width]) * inner[width:])

    def _normalise_heads(self, heads: np.ndarray) -> np.ndarray:
        squares = np.einsum("hd,hd->h", heads, heads)[:, None]
        heads /= np.sqrt(squares / self.config.head_width + self.config.norm_eps)
        heads[: self.config.heads] *= self.query_norm.weight.numpy()
        heads[self.config.heads :] *= self.key_norm.weight.numpy()
        return heads


def _linear(parts: list[Any], scratch: Scratch) -> Function:
    """The outputs of projections that read the same input, end to end."""
    if isinstance(parts[0], PackedLinear):
        product = parts[0].matrix.row_product(scratch)
    else:
        product = row_product([part.weight for part in parts], parts[0].peers)
    if parts[0].bias is None:
        return product
    bias = torch.cat([part.bias for part in parts]).numpy()
    return lambda x: product(x) + bias


def _norm(norm: Any) -> Function:
    if isinstance(norm, nn.Identity):
        return lambda x: x
    weight, eps = norm.weight.numpy(), norm.eps

    def rms(x: Vector) -> Vector:
        scaled = x * weight
        scaled *= 1 / math.sqrt(float(x.dot(x)) / len(x) + eps)
        return scaled

    if isinstance(norm, nn.RMSNorm):
        return rms
    bias, mean = norm.bias.numpy(), np.full_like(weight, 1 / len(weight))
    return lambda x: rms(x - x.dot(mean)) + bias


def _activation(config: ModelConfig) -> Function:
    in_torch = ACTIVATIONS[config.activation]
    in_numpy: dict[str, Function] = {
        "silu": lambda x: x / (np.exp(-x) + 1),
        "relu2": lambda x: np.square(np.maximum(x, 0)),
        # The constants are √(2/π) × 0.044715 and √(2/π).
        "gelu-tanh": lambda x: (np.tanh((x * x * 0.035677408 + 0.79788456) * x) + 1) * x * 0.5,
    }
    return in_numpy.get(config.activation, lambda x: in_torch(torch.from_numpy(x)).numpy())
