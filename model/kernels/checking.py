"""The rule for kernels: one runs only where it gives the readable code's results.

The two are compared when kernels are put in, with the settings of the model at hand. So an edit
to the readable code needs no flag: the kernel no longer agrees with it, and is set aside.
"""

import contextlib
import copy
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tfm.model.config import ModelConfig

TOLERANCE = 1e-4  # of a row's largest value; rounding in float32 stays well below it
# A gradient is a sum of terms that nearly cancel, so its rounding error is far larger. An edit
# that changes the gradient alone, such as a detach, changes it by much more than this.
GRADIENT_TOLERANCE = 0.01
NOISE = 65_521  # numbers drawn for a trial weight, then repeated; a prime, so that rows differ

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Kernel:
    """A faster way to compute one method of one readable module."""

    name: str
    equals: str  # the readable code, as a notice names it
    owner: type[nn.Module]
    method: str
    run: Callable[..., Tensor]  # takes the module, then the method's own arguments
    trials: Callable[[Any, ModelConfig], Iterable[Arguments]]  # arguments to compare the two on
    covers: Callable[[Any, ModelConfig], bool] = lambda module, config: True
    smaller: Callable[[Any], nn.Module] | None = None  # to check in place of a huge module

    def agrees(self, module: nn.Module, config: ModelConfig) -> bool:
        """Whether `run` gives the method's results and, in training, its gradients too."""
        with trial(gradients=module.training):
            module = self.smaller(module) if self.smaller else with_random_weights(module)
            readable = getattr(self.owner, self.method)
            return all(
                same_results(readable, self.run, (module, *arguments), module.parameters())
                for arguments in self.trials(module, config)
            )
        return False


def remembered_checks() -> dict[Hashable, bool]:
    """The results of this process's checks so far. They are forgotten if the model's code changes.

    The checks take longer than a short text does, and a program may generate many times.
    """
    code = []
    for name in [name for name in list(sys.modules) if re.fullmatch(r"tfm\.model\.\w+", name)]:
        values = list(vars(sys.modules[name]).values())
        classes = [value for value in values if isinstance(value, type)]
        for value in [*values, *(member for kind in classes for member in vars(kind).values())]:
            function = value.func if isinstance(value, functools.cached_property) else value
            if inspect.isfunction(function):
                code.append(getattr(inspect.unwrap(function), "__code__", function))
    return _checks_of(tuple(code))


@functools.lru_cache(maxsize=1)
def _checks_of(code: tuple[object, ...]) -> dict[Hashable, bool]:
    return {}


def install(module: nn.Module, method: str, run: Any) -> None:
    """Make `run` this one module's method.

    It is bound like any method, so that torch.compile builds one graph for all the blocks.
    """
    run.is_kernel = True
    vars(module)[method] = types.MethodType(run, module)


def has_kernel(module: nn.Module, method: str) -> bool:
    return getattr(vars(module).get(method), "is_kernel", False)


@contextlib.contextmanager
def trial(gradients: bool) -> Iterator[None]:
    """Compute in float32, and leave the caller's random numbers alone.

    An error ends the trial, since an edit may change a signature or a shape. If the edit itself is
    at fault, the real forward pass will raise the error again.
    """
    with (
        contextlib.suppress(Exception),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        yield


def set_aside(name: str, equals: str) -> str:
    return f"The {name} kernel is set aside: it differs from {equals}, which runs instead."


def require(condition: bool) -> None:
    """Fail the trial."""
    if not condition:
        raise ArithmeticError("The kernel differs from the readable code.")


def same_results(
    readable: Callable[..., Tensor],
    kernel: Callable[..., Tensor],
    arguments: Arguments,
    weights: Iterable[Tensor] = (),
) -> bool:
    """If the last of the arguments is a dict, it holds the keyword arguments."""
    *given, options = arguments if isinstance(arguments[-1], dict) else (*arguments, {})
    floats = [
        x for x in [*given, *options.values()] if isinstance(x, Tensor) and x.is_floating_point()
    ]
    inputs = [x.requires_grad_() for x in [*floats, *weights]] if torch.is_grad_enabled() else []
    found, expected = kernel(*given, **options), readable(*given, **options)
    if not inputs or not close(found, expected):
        return close(found, expected)
    upstream = torch.randn_like(expected)
    gradients = (
        torch.autograd.grad((result * upstream).sum(), inputs, materialize_grads=True)
        for result in (found, expected)
    )
    pairs = zip(*gradients, strict=True)
    return all(close(a.flatten(), b.flatten(), GRADIENT_TOLERANCE) for a, b in pairs)


def close(found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = torch.atleast_1d(found.detach(), expected.detach())
    largest = expected.abs().amax(dim=-1, keepdim=True)
    return bool(((found - expected).abs() <= tolerance * largest + 1e-7).all())


def trial_vectors(width: int) -> Tensor:
    """(2, 4, width): tiny, ordinary and huge vectors, since an edit may show only at one size."""
    return (torch.randn(2, 4, width) + 0.3) * torch.tensor([0.003, 1, 3, 300])[:, None]


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a kernel may skip calling this module: no subclass, torch hook or replaced method."""
    replaced = any(
        callable(value) and hasattr(kind, name) and not has_kernel(module, name)
        for name, value in vars(module).items()
    )
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) is kind and not hooked and not replaced


def readable_copy(module: Any) -> Any:
    """The same tree of modules over the same weights, without kernels."""
    copied = copy.copy(module)
    for name, value in vars(module).items():
        if type(value) is types.MethodType and has_kernel(module, name):
            del vars(copied)[name]
    vars(copied)["_parameters"] = dict(module._parameters)
    vars(copied)["_buffers"] = dict(module._buffers)
    vars(copied)["_modules"] = {
        name: None if part is None else readable_copy(part)
        for name, part in module._modules.items()
    }
    return copied


def with_random_weights(module: Any) -> Any:
    """A copy on the CPU. Its own weights would not do: the zeros of a new model hide any edit."""
    module, noise = readable_copy(module), torch.randn(NOISE)
    for part in module.modules():
        for name, weight in part._parameters.items():
            if weight is not None:
                noise = noise.roll(1009)
                repeated = noise.repeat(weight.numel() // NOISE + 1)[: weight.numel()]
                fan_in = weight.size(-1) if weight.dim() > 1 else 1
                part._parameters[name] = nn.Parameter(repeated.view(weight.shape) / fan_in**0.5)
    return module
