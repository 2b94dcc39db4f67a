"""The rule for kernels: one runs only where it gives the readable code's results.

The comparison is made on the model at hand, each time that kernels are put in. So an edit to the
readable code needs no flag: the kernel no longer agrees with it, and is set aside.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Relative to the largest value in a row. Rounding in float32 stays some twenty times below this.
TOLERANCE = 1e-4

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Kernel:
    """A faster way to compute one method of one readable module."""

    name: str
    equals: str  # the readable code, as a notice names it
    owner: type[nn.Module]
    method: str
    run: Callable[..., Tensor]  # takes the module, then the method's own arguments
    trials: Callable[[Any, Any], Iterable[Arguments]]  # (module, config) → arguments to compare on
    covers: Callable[[Any], bool] = lambda module: True  # False for settings that it does not know

    def agrees(self, module: nn.Module, config: Any) -> bool:
        """Whether `run` gives the method's results and, in training, its gradients too."""
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.set_grad_enabled(module.training),
            torch.autocast("cpu", enabled=False),
        ):
            torch.default_generator.manual_seed(0)
            module = _with_random_weights(module)
            readable = getattr(type(module), self.method)
            try:
                return all(
                    same_results(readable, self.run, (module, *arguments), module.parameters())
                    for arguments in self.trials(module, config)
                )
            except Exception:  # an edit may change a signature or a shape; the real pass will tell
                return False


def same_results(
    readable: Callable[..., Tensor],
    kernel: Callable[..., Tensor],
    arguments: Arguments,
    weights: Iterable[Tensor] = (),
) -> bool:
    floats = [x for x in arguments if isinstance(x, Tensor) and x.is_floating_point()]
    inputs = [x.requires_grad_() for x in floats + list(weights)] if torch.is_grad_enabled() else []
    expected, found = readable(*arguments), kernel(*arguments)
    if not close(found, expected):
        return False
    if not inputs:
        return True
    upstream = torch.randn_like(expected)
    gradients = (
        torch.autograd.grad(result, inputs, upstream, materialize_grads=True)
        for result in (found, expected)
    )
    return all(close(a.flatten(), b.flatten()) for a, b in zip(*gradients, strict=True))


def close(found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = torch.atleast_1d(found.detach(), expected.detach())
    largest = expected.abs().amax(dim=-1, keepdim=True)
    return bool(((found - expected).abs() <= tolerance * largest).all())


def trial_vectors(width: int) -> Tensor:
    """(2, 4, width): tiny, ordinary and huge vectors, since an edit may show only at one size."""
    return (torch.randn(2, 4, width) + 0.3) * torch.tensor([0.003, 1, 3, 300])[:, None]


def shallow_copy(module: Any) -> Any:
    """The same tree of modules over the same weights. Its parts can be replaced on their own."""
    copied = copy.copy(module)
    vars(copied)["_parameters"] = dict(module._parameters)
    vars(copied)["_modules"] = {
        name: None if part is None else shallow_copy(part) for name, part in module._modules.items()
    }
    return copied


def _with_random_weights(module: nn.Module) -> nn.Module:
    """A copy on the CPU. Its own weights would not do: zeros and ones at the start hide edits."""
    module = shallow_copy(module)
    for part in module.modules():
        for name, weight in part._parameters.items():
            if weight is not None:
                fan_in = weight.size(-1) if weight.dim() > 1 else 1
                noise = torch.randn(min(weight.numel(), _NOISE)) / fan_in**0.5
                tiled = noise.repeat(-(-weight.numel() // len(noise)))[: weight.numel()]
                part._parameters[name] = nn.Parameter(tiled.view(weight.shape))
    return module


_NOISE = 65_521  # numbers drawn for a weight, then repeated; a prime, so that no two rows match
