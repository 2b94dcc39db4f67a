"""LoRA (Hu et al. 2021): freeze a matrix, and learn a thin correction to it instead."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.transformer import Transformer


class Adapted(nn.Module):
    """A linear layer with the weight `weight + lora_up · lora_down`."""

    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        inputs, outputs = linear.in_features, linear.out_features
        # The scale makes a step move the sum about equally far whatever the rank.
        self.lora_down = nn.Parameter(torch.randn(rank, inputs) / (inputs * rank / 8) ** 0.5)
        self.lora_up = nn.Parameter(torch.zeros(outputs, rank))  # so it starts as no change

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        out = F.linear(rows, self.weight, self.bias)
        thin = F.linear(rows, self.lora_down)
        # In place, because a separate correction would be as large as the output.
        return out.addmm_(thin, self.lora_up.T.to(out.dtype)).unflatten(0, x.shape[:-1])


def add_adapters(network: Transformer, rank: int, trained: tuple[str, ...] = ()) -> None:
    """Adapt every matrix in the blocks, and freeze all weights but those named `trained`…."""
    for name, weight in network.named_parameters():
        weight.requires_grad_(name.startswith(trained))
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Linear) and ".blocks." in name:
            network.set_submodule(name, Adapted(module, rank))
