"""What an exercise is made of, and the helpers that its cases are built with."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Case:
    about: str  # completes "It fails …", as in "with a mask"
    arguments: tuple[Any, ...]


def case(about: str, *arguments: Any) -> Case:
    return Case(about, arguments)


class Attempt:
    """One way through an exercise: the mistakes that it makes, and the values on its way."""

    def __init__(self, *mistakes: str) -> None:
        self.mistakes = mistakes
        self.steps: dict[str, Tensor] = {}

    def __contains__(self, mistake: str) -> bool:
        return mistake in self.mistakes

    def step(self, description: str, value: Tensor) -> Tensor:
        self.steps[description] = value
        return value


@dataclass(frozen=True)
class Exercise:
    solution: Callable[..., Any]  # the model's own function
    task: str  # the starter's docstring: the idea, the formula, the shapes and an example
    hints: tuple[str, ...]
    cases: Callable[[], Iterable[Case]]  # the smallest first
    mistakes: dict[str, str]  # for each known mistake, what the learner is told
    imitate: Callable[..., Any]  # takes an Attempt, then the arguments, and makes its mistakes
    returns: str = ""  # the result's shape, in words
    uses: tuple[Callable[..., Any], ...] = ()  # earlier exercises that the starter imports
    imports: tuple[str, ...] = ("import torch",)
    has_gradients: bool = True
    parts: tuple[str, ...] = ()  # the names of the results, if there are several
    writes_to: str = ""  # the argument that it must change; all others must stay as they are
    # What is compared, if different results are equally right: its name, and how to get it.
    meaning: tuple[str, Callable[[Tensor], Tensor]] | None = None

    @property
    def name(self) -> str:
        return self.solution.__name__

    @property
    def parameters(self) -> list[str]:
        return [name for name in inspect.signature(self.solution).parameters if name != "hook"]


@dataclass(frozen=True)
class Layer:
    """A function that a case gives as an argument, with the words that show it to the learner."""

    shown: str
    function: Callable[..., Tensor]

    def __call__(self, *arguments: Any) -> Tensor:
        return self.function(*arguments)

    def __repr__(self) -> str:
        return self.shown


def numbers(*shape: int, seed: int = 0) -> Tensor:
    """Numbers from -2 to 2 with one decimal, which are short to show, and the same every time."""
    random = torch.Generator().manual_seed(hash((seed, *shape)) % 2**32)
    return torch.randint(-20, 21, shape, generator=random) / 10


def floats(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def linear(inputs: int, outputs: int, seed: int = 0) -> Layer:
    weight, bias = numbers(inputs, outputs, seed=seed) / inputs**0.5, numbers(outputs, seed=seed)
    return Layer(f"nn.Linear({inputs}, {outputs})", lambda x: x @ weight + bias)
