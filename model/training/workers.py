"""Data parallelism inside one process: each CPU core takes its own rows of the batch.

torch would spread every single operation over the cores. A small model's operations are so short
that the cores then mostly wait for each other, and far worse so beside another busy program.
Workers wait for each other only twice in a step.
"""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tfm.model.config import ModelConfig
from tfm.model.data.batches import Batch
from tfm.model.dropout import Dropout
from tfm.model.objectives.objective import Sums
from tfm.model.shapes import count_parameters
from tfm.model.storage.record import Execution
from tfm.model.training.loss import Loss

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_WORKERS = 4  # more would queue for Python's lock, so further cores go to each worker
MOST_PARAMETERS = 30_000_000  # each worker holds its own gradients


def count_workers(config: ModelConfig, execution: Execution) -> int:
    special = execution.ranks > 1 or execution.compile or execution.checkpoint_activations
    if execution.device != "cpu" or special or count_parameters(config) > MOST_PARAMETERS:
        return 1
    threads = execution.threads
    return threads if threads <= MOST_WORKERS else min(MOST_WORKERS, threads // 2)


class Workers:
    """Threads that run side by side, because torch lets go of Python's lock while it computes."""

    def __init__(self, count: int, threads: int) -> None:
        """`threads` are shared out. The calling thread is one of the workers."""
        self.count, self.threads = count, threads
        self._pool = ThreadPoolExecutor(
            max(1, count - 1), initializer=torch.set_num_threads, initargs=(threads // count,)
        )

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        if self.count == 1:
            return [work(item) for item in items]
        if torch.get_num_threads() != self.threads // self.count:
            torch.set_num_threads(self.threads // self.count)
        with_gradients = torch.is_grad_enabled()  # each thread has its own setting

        def run(item: Item) -> Result:
            with torch.set_grad_enabled(with_gradients):
                return work(item)

        items = list(items)
        futures = [self._pool.submit(run, item) for item in items[1:]]
        results = {0: work(items[0])}
        for index in reversed(range(1, len(items))):  # take back whatever no worker has begun
            if futures[index - 1].cancel():
                results[index] = work(items[index])
        return [results[i] if i in results else futures[i - 1].result() for i in range(len(items))]

    def release(self) -> None:
        """Give all the threads back to the caller, until the next `map`."""
        if self.count > 1:
            torch.set_num_threads(self.threads)


class WorkerParallel(nn.Module):
    """`Loss`, computed by workers. To its caller it has the same value and the same gradient."""

    def __init__(self, loss: Loss, workers: Workers) -> None:
        super().__init__()
        self.loss, self.workers = loss, workers
        self.weights = [weight for weight in loss.parameters() if weight.requires_grad]
        # The copies share the weights. Each has its own random numbers, so a run is repeatable.
        shared = {id(part): part for part in (*loss.parameters(), loss.function)}
        self.copies = [copy.deepcopy(loss, dict(shared)) for _ in range(workers.count)]
        self.generators = [torch.Generator() for _ in self.copies]
        for own, generator in zip(self.copies, self.generators, strict=True):
            for module in own.modules():
                if isinstance(module, Dropout):
                    module.generator = generator

    def forward(self, batch: Batch, exact: bool = False) -> tuple[Tensor, Sums]:
        parts = batch.split(min(self.workers.count, batch.groups))
        for own, generator in zip(self.copies, self.generators, strict=True):
            if own.training != self.loss.training:
                own.train(self.loss.training)
            if own.training:
                generator.manual_seed(int(torch.randint(2**31, ())))

        def work(number: int) -> tuple[Sums, tuple[Tensor, ...]]:
            loss, sums = self.copies[number](parts[number], exact=exact)
            gradients = torch.autograd.grad(loss, self.weights) if loss.requires_grad else ()
            return sums | {"loss": loss}, gradients

        each, gradients = zip(*self.workers.map(work, range(len(parts))), strict=True)
        sums = {name: torch.stack([own[name].detach() for own in each]).sum() for name in each[0]}
        loss = sums.pop("loss")
        if not gradients[0]:
            return loss, sums
        for more in gradients[1:]:
            torch._foreach_add_(gradients[0], more)
        return _WithGradients.apply(loss, gradients[0], *self.weights), sums


class _WithGradients(torch.autograd.Function):
    """Hands gradients that are known already to `backward`."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: tuple[Tensor, ...], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, grad)
