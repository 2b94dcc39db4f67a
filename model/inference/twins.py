"""A second network over the same weights, whose parts can be swapped without touching the first."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from tfm.model.embeddings import Embedding, Head
from tfm.model.layers import ACTIVATIONS

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def twin(
    module: AnyModule, swap: Callable[[nn.Module], nn.Module | None] = lambda _: None
) -> AnyModule:
    """A copy in eval mode that shares every tensor. `swap` may offer a stand-in for each part."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), training=False, _compiled_call_impl=None)
    vars(copy)["_parameters"] = {
        name: weight if weight is None else nn.Parameter(weight, requires_grad=False)
        for name, weight in module._parameters.items()
    }
    vars(copy)["_modules"] = {
        name: part if part is None else swap(part) or twin(part, swap)
        for name, part in module._modules.items()
    }
    return copy


class SwappedHead(nn.Module):
    """`Head`, with its product over the vocabulary done by `scores`."""

    def __init__(self, head: Head, scores: nn.Module) -> None:
        super().__init__()
        self.config, self.scores = head.config, scores
        if self.config.prediction_layer:
            self.transform, self.norm, self.bias = head.transform, head.norm, head.bias

    def forward(self, x: Tensor, embedding: Embedding) -> Tensor:
        if not self.config.prediction_layer:
            return self.scores(x)
        x = self.norm(ACTIVATIONS[self.config.activation](self.transform(x)))
        return self.scores(x) + self.bias
