"""The seam between generation and its speed tricks. Each gives the plain network's results.

`quickened`    any network on a CPU: the same modules, with the fastest matrix products
`solo`         one text from a decoder on a CPU: each token in a few dozen calls a layer

Both use the weights where they lie. `packing` and `int8` go further, and lay them out anew.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tfm.model.embeddings import Head
from tfm.model.inference.decoding import Decoding
from tfm.model.inference.packing import PackedLinear
from tfm.model.inference.products import SMALL, multiply
from tfm.model.inference.solo import SoloDecoding
from tfm.model.inference.twins import SwappedHead, twin
from tfm.model.layers import FeedForward
from tfm.model.transformer import Transformer

_plain = contextvars.ContextVar("plain", default=False)


@contextlib.contextmanager
def plain_path() -> Iterator[None]:
    """Generate with the network exactly as it is written, to check the tricks against."""
    before = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(before)


class QuickLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, peers: list[Tensor]) -> None:
        super().__init__()
        self.weight, self.peers = weight.detach(), peers
        self.bias = None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        out = multiply(x, self.weight, self.peers)
        return out if self.bias is None else out.add_(self.bias)


def quickened(network: Transformer) -> Transformer:
    """A twin to generate with. It has no dropout, even while the network itself is training."""
    if _plain.get() or network.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        return twin(network)

    ups = [part.up for part in network.modules() if isinstance(part, FeedForward)]
    peers = [up.weight.detach() for up in ups if type(up) is nn.Linear and _is_ordinary(up)]
    peers = [weight for weight in peers if weight.numel() >= SMALL]

    def swap(part: nn.Module) -> nn.Module | None:
        if type(part) is nn.Linear and _is_ordinary(part):
            return QuickLinear(part.weight, part.bias, peers)
        if type(part) is Head:
            table = network.embedding.tokens if part.config.tie_embeddings else part.tokens
            if _is_ordinary(table):
                return SwappedHead(part, QuickLinear(table.weight, None, peers))
        return None

    return twin(network, swap)


def solo(decoding: Decoding) -> Decoding | SoloDecoding:
    """The quicker way to go on after the prompt, if there is one for this batch and network."""
    network, config = decoding.network, decoding.network.config
    applies = (
        not _plain.get()
        and len(decoding.windows) == 1
        and config.architecture == "decoder"
        and not config.prediction_layer
        and isinstance(network.head, SwappedHead)
        and all(map(_is_known, network.decoder.modules()))
    )
    return SoloDecoding(decoding) if applies else decoding


def _is_ordinary(part: nn.Linear | nn.Embedding) -> bool:
    hooked = part._forward_hooks or part._forward_pre_hooks
    return type(part.weight) is nn.Parameter and part.weight.dtype == torch.float32 and not hooked


def _is_known(part: nn.Module) -> bool:
    """False for what `solo` would overlook: a hook, or a module such as a LoRA adapter."""
    home = type(part).__module__
    ours = home in ("tfm.model.transformer", "tfm.model.layers", "tfm.model.attention")
    known = (QuickLinear, PackedLinear, nn.RMSNorm, nn.LayerNorm, nn.Identity, nn.Dropout)
    hooked = part._forward_hooks or part._forward_pre_hooks
    return (ours or type(part) in (*known, nn.ModuleList)) and not hooked
